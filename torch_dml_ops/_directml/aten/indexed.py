"""Gathers and scatters elements bit for bit, whatever their dtype and strides, and checks indices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.memory import ALIGNMENT
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import on_adapter
from .strided import Walk, constants, walk

_CHECK, _GATHER, _UNCLAIM, _CLAIM, _SCATTER_CLAIMED, _SCATTER = range(6)  # as in csrc/shaders/aten/indexed.hlsl


class Places(NamedTuple):
    """Elements of a tensor, in this shape. Each lies as far in as `strides` says, and index * step further.

    The index broadcasts to the shape, has been checked, and counts back from `size` where it is negative.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    index: Tensor  # type: ignore[assignment]
    step: int
    size: int

    def walk(self) -> Walk:
        return walk(self.tensor)._replace(shape=self.shape, strides=self.strides)


def _steps(
    adapter: Adapter, operations: Sequence[int], walks: tuple[Walk, Walk, Walk], step: int, size: int, least: int = 0
) -> list[Packed]:
    fields = {"output": 0, "input": 1, "second": 2, "third": 3, "c_low": step, "c_high": size}
    fields |= {"a_low": least % 2**32, "a_high": (least >> 32) % 2**32}
    return [
        adapter.shader("indexed", part["count"], task=operation, **fields, **part)
        for part in constants(walks[0].shape, *walks, None, in_order=True)
        for operation in operations
    ]


@on_adapter
def is_within(adapter: Adapter, index: Tensor, least: int, size: int) -> bool:
    """Whether least <= index < size everywhere. It waits for the GPU, and reads four bytes back."""
    bad, own = torch.zeros(2, dtype=torch.float32, device="cpu").to(index.device), walk(index)
    adapter.plan(_steps, (_CHECK,), (own, own, own), 0, size, least).on_views(bad._cdata, None, index._cdata, None)
    return not bad.cpu().any()


@on_adapter
def gather(adapter: Adapter, out: Tensor, places: Places) -> Tensor:
    if out.numel():
        plan = adapter.plan(
            _steps, (_GATHER,), (walk(out), places.walk(), walk(places.index)), places.step, places.size
        )
        plan.on_views(out._cdata, places.tensor._cdata, places.index._cdata, None)
    return out


@on_adapter
def scatter(adapter: Adapter, source: Tensor, places: Places, may_repeat: bool) -> None:
    """The source broadcasts to the places. Where they repeat, the last element wins."""
    if 0 in places.shape:
        return
    target, claims, operations = places.tensor, None, [_SCATTER]
    if may_repeat and places.index.numel() > 1 and source.numel() > 1:
        span = sum((size - 1) * stride for size, stride in zip(target.shape, target.stride(), strict=True))
        claims = target.new_empty(span + ALIGNMENT, dtype=torch.int32)  # only the entries of the places are touched
        operations = [_UNCLAIM, _CLAIM, _SCATTER_CLAIMED]
    walks = places.walk(), walk(source), walk(places.index)
    plan = adapter.plan(_steps, tuple(operations), walks, places.step, places.size)
    plan.on_views(target._cdata, source._cdata, places.index._cdata, None if claims is None else claims._cdata)


@probes("indexed", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    values, index = noise((9, 5), torch.float16), (noise((70, 1)) * 9).long()
    table, rows = values.to(adapter.device), index.to(adapter.device)
    places = Places(table, (70, 5), (0, 1), rows, 5, 9)
    yield torch.tensor([is_within(rows, -9, 9), is_within(rows, 0, 9)]), torch.tensor([True, False])
    yield taken(gather(table.new_empty(70, 5), places)), values[index[:, 0]]
    scatter((source := noise((70, 5), torch.float16)).to(adapter.device), places, True)
    for row, new in zip(index[:, 0], source, strict=True):
        values[row] = new
    yield taken(table), values

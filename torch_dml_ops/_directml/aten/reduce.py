"""Extremes with their places, which keep NaN, and exact sums and products of integers."""

from collections.abc import Iterator
from enum import IntEnum

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import on_adapter, output_like
from .strided import TYPES

_READS_PER_THREAD = 128


class Reduction(IntEnum):
    """As in csrc/shaders/aten/reduce.hlsl. The last two take int64."""

    MAX = 0
    MIN = 1
    SUM = 2
    PRODUCT = 3


def _steps(
    adapter: Adapter, operation: int, dtype: torch.dtype, shape: torch.Size, lanes: int, is_first: bool
) -> list[Packed]:
    outer, length, inner = shape
    count, buffers = outer * lanes * inner, {"input": 0, "earlier_places": 1, "output": 2, "places": 3}
    fields = {"operation": operation, "type": TYPES[dtype], "has_earlier_places": not is_first}
    return [adapter.shader("reduce", count, **buffers, **fields, count=count, length=length, lanes=lanes, inner=inner)]


@on_adapter
def reduce(adapter: Adapter, lines: Tensor, operation: Reduction) -> tuple[Tensor, Tensor]:
    """The values and their places, as [outer, 1, inner], of a contiguous [outer, length, inner] with elements."""
    places = None
    while places is None or lines.shape[1] > 1:
        shape = lines.shape[0], -(-lines.shape[1] // _READS_PER_THREAD), lines.shape[2]
        fewer = output_like(lines, shape, lines.dtype), output_like(lines, shape, torch.int64)
        adapter.plan(_steps, operation, lines.dtype, lines.shape, shape[1], places is None)(lines, places, *fewer)
        lines, places = fewer
    return lines, places


@probes("reduce", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    floats, integers = noise((2, 300, 3), torch.float16), (noise((2, 300, 3), torch.float64) * 2**50).long()
    found = reduce(floats.to(adapter.device), Reduction.MIN)
    yield from zip([each.cpu() for each in found], floats.min(1, keepdim=True), strict=True)
    yield reduce(integers.to(adapter.device), Reduction.SUM)[0].cpu(), integers.sum(1, keepdim=True)

"""Views, and changes of shape in place."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..._directml.runtime import memory
from .. import storage
from ..rule import CPUS, GENERIC, Rule
from ..tensors import extent
from .creation import check_dtype

aten = torch.ops.aten


def _on_meta(input: Tensor) -> Tensor:
    """A stand-in with the same geometry, on which torch's own kernels work out a view or raise."""
    whole = torch.empty(memory.capacity(input) // input.itemsize, dtype=input.dtype, device="meta")
    return whole.as_strided(input.shape, input.stride(), input.storage_offset())


def _explain_bad_view(op: OpOverload, input: Tensor, *args: Any) -> Tensor:
    """A native view comes here with bad arguments, or if it was asked for before true views had started."""
    view = op.redispatch(torch._C.DispatchKeySet(CPUS), _on_meta(input), *args)
    if extent(view)[1] <= memory.capacity(input):
        if op is aten.as_strided.default and args[2:]:  # until then, the input said that its own offset was 0
            args = *args[:2], args[2] + input.storage_offset()
        return op(input, *args)
    raise RuntimeError(
        f"sizes {list(view.shape)}, strides {list(view.stride())} and storage offset {view.storage_offset()} are "
        f"out of bounds for storage of size {memory.capacity(input)}"
    )


def retyped(input: Tensor, dtype: torch.dtype) -> Tensor:
    """All of the input's allocation, as a line of this dtype."""
    with torch._C._InferenceMode(input.is_inference()):
        line = torch.empty_strided([0], [1], dtype=dtype, device=input.device)
    memory.move_into(line, input)
    return line.as_strided([memory.capacity(input) // dtype.itemsize], [1], 0)


def _view_as_dtype(input: Tensor, dtype: torch.dtype) -> Tensor:
    check_dtype(dtype)
    view = _on_meta(input).view(dtype)
    return retyped(input, dtype).as_strided(view.shape, view.stride(), view.storage_offset())


def _as_strided_(input: Tensor, *geometry: Any) -> Tensor:
    input.data = input.as_strided(*geometry)
    return input


def _resize_(input: Tensor, size: list[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    if list(input.shape) == size and memory_format is None:
        return input
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    start, room = input.storage_offset(), memory.size(input) // input.itemsize
    if math.prod(size) and start + math.prod(size) > room:
        _grow(input, int(start) + math.prod(size))
    return _as_strided_(input, size, strides)


def _grow(input: Tensor, count: int) -> None:
    """Moves it, and all its views, into a larger allocation."""
    with torch._C._InferenceMode(input.is_inference()):
        grown = torch.empty_strided([count], [1], dtype=input.dtype, device=input.device)
        if (whole := retyped(input, input.dtype)[:count]).numel():
            grown[: len(whole)].copy_(whole)  # which also keeps both allocations for as long as the GPU needs them
    memory.exchange(input, grown)


def _resize_as_(input: Tensor, other: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format is torch.preserve_format:
        memory_format = torch._prims_common.suggest_memory_format(other)
    return _resize_(input, list(other.shape), memory_format=memory_format)


def _set_(input: Tensor, source: Tensor | None = None) -> Tensor:
    source = input.new_empty(0) if source is None else source
    if (source.dtype, source.device) != (input.dtype, input.device):
        raise RuntimeError(
            f"set_: a {input.dtype} tensor on {input.device} cannot take {source.dtype} on {source.device}"
        )
    return storage.move(input, source, source.shape, source.stride(), source.storage_offset())


def _is_set_to(a: Tensor, b: Tensor) -> bool:
    geometries = {(x.is_cpu or memory.allocation(x), x.storage_offset(), x.shape, x.stride()) for x in (a, b)}
    return len(geometries) == 1


def _native(op: OpOverload, function: str) -> Rule:
    why = "A view at an offset is a copy, which loses writes and misplaces gradients"
    return Rule(op, view=function, instead=partial(_explain_bad_view, op), takes_float64=True, why=why)


RULES = [
    _native(aten.as_strided.default, "as_strided"),
    _native(aten.view.default, "view"),
    _native(aten._unsafe_view.default, "view"),
    _native(aten._reshape_alias.default, "reshape_alias"),
    _native(aten.alias.default, "alias"),
    Rule(
        [aten.split.Tensor, aten.split_with_sizes.default, aten._unsafe_view.out],
        borrowed=GENERIC,
        why="The parts are copies",
    ),
    Rule([aten.reshape.default, aten.unfold.default], borrowed=CPUS, why="It makes torch-directml's own views"),
    Rule(aten.view.dtype, instead=_view_as_dtype, takes_float64=True, why="Raises"),
    Rule(aten.as_strided_.default, instead=_as_strided_, takes_float64=True, why="Also reshapes detached tensors"),
    Rule(aten.resize_.default, instead=_resize_, takes_float64=True, why="Raises if the tensor grows"),
    Rule(aten.resize_as_.default, instead=_resize_as_, takes_float64=True, why="Ignores the memory format"),
    Rule([aten.set_.default, aten.set_.source_Tensor], instead=_set_, takes_float64=True, why="Copies"),
    Rule(
        [aten.set_.source_Storage, aten.set_.source_Storage_storage_offset],
        instead=storage.set_,
        takes_float64=True,
        why="Its tensors have no storage",
    ),
    Rule(aten.is_set_to.default, instead=_is_set_to, takes_float64=True, why="It would compare copies"),
]

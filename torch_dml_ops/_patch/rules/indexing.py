"""Gathers, scatters, and indexing by tensors. A bad index raises, so each call waits for the GPU to check it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.indexed import Places, gather, is_within, scatter
from ..._directml.aten.scatter_add import scatter_add
from ..rule import GENERIC, Rule
from ..tensors import apart_from, axis_of, broadcast, check_writable, in_place, prepared, require
from .elementwise import apply

aten = torch.ops.aten
_MASKS, _INDICES = (torch.bool, torch.uint8), (torch.int64, torch.int32)


def _checked(index: Tensor, device: torch.device, size: int, *, from_end: bool = False) -> Tensor:
    least = -size if from_end else 0
    require(index.dtype in _INDICES and (index.is_cpu or index.device == device))
    if index.numel():
        fine = least <= index.min() and index.max() < size if index.is_cpu else is_within(index, least, size)
        require(fine, "an index is out of bounds")
    return index.to(device)


def _along(input: Tensor, axis: int, index: Tensor, shape: Sequence[int]) -> Places:
    strides = tuple(0 if each == axis else stride for each, stride in enumerate(input.stride()))
    return Places(input, tuple(shape), strides, index, input.stride(axis), input.shape[axis])


def _rows(input: Tensor, axis: int, index: Tensor) -> Places:
    """Those that a line of indices picks."""
    shape = *input.shape[:axis], index.numel(), *input.shape[axis + 1 :]
    return _along(input, axis, index.reshape(-1, *[1] * (input.dim() - axis - 1)), shape)


def _taken(places: Places, out: Tensor | None = None) -> Tensor:
    out = prepared(out, places.tensor, places.shape, places.tensor.dtype)
    if apart_from(out, places.tensor) is places.tensor and apart_from(out, places.index) is places.index:
        return gather(out, places)
    return out.copy_(_taken(places))


def _put(places: Places, source: Tensor, may_repeat: bool = True) -> None:
    target = places.tensor
    check_writable(target)
    scatter(apart_from(target, source), places._replace(index=apart_from(target, places.index)), may_repeat)


def gather_at(input: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather`, for indices that are known to be good."""
    return _taken(_along(input, axis, index, index.shape))


def select_at(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, likewise."""
    return _taken(_rows(input, dim % input.dim(), index))


def add_at(sums: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_add_`, or `scatter_add_` for an index of the source's shape. The indices are known to be good."""
    if not source.numel():
        return sums
    check_writable(sums)
    given = [apart_from(sums, each.contiguous()) for each in (index.long(), source)]
    return in_place(sums, lambda plain: plain.copy_(scatter_add(plain, dim % sums.dim(), *given)), reads=True)


def _fits_beside(index: Tensor, input: Tensor, axis: int | None) -> bool:
    sizes = enumerate(zip(index.shape, input.shape, strict=False))
    return index.dim() == input.dim() and all(each == axis or a <= b for each, (a, b) in sizes)


def _gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor) -> Tensor:
    axis, out = axis_of(input, dim), prepared(out, input, index.shape, input.dtype)
    if index.numel():
        input, index, target = torch.atleast_1d(input, index, out)
        require(index.dtype is torch.int64 and not index.is_cpu and _fits_beside(index, input, axis))
        _taken(_along(input, axis, _checked(index, input.device, input.shape[axis]), index.shape), target)
    return out


def _index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    require(input.dim() and index.dim() <= 1, "the tensor is 0-D")
    axis = axis_of(input, dim)
    return _taken(_rows(input, axis, _checked(index, input.device, input.shape[axis])), out)


def _begun(input: Tensor, out: Tensor) -> Tensor:
    """`out` with the input's values, as at least a line."""
    return torch.atleast_1d(out if out is input else prepared(out, input, input.shape, input.dtype).copy_(input))


def _scatter(input: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None, out: Tensor) -> Tensor:
    axis, (line, index) = axis_of(input, dim), torch.atleast_1d(input, index)
    require(reduce in (None, "add"), "only sums are reduced on the GPU")
    if isinstance(source, Tensor):
        source = torch.atleast_1d(source)
        require(source.dtype is input.dtype and source.device == input.device)
        require(not index.numel() or _fits_beside(index, source, None))
    else:
        source = input.new_full([1] * index.dim(), source)
    if not index.numel():
        _begun(input, out)
        return out
    require(index.dtype is torch.int64 and not index.is_cpu and _fits_beside(index, line, axis))
    covered = [slice(size) for size in index.shape]
    source, index = apart_from(out, source[tuple(covered)]), apart_from(out, index)
    _checked(index, input.device, line.shape[axis])
    if reduce:
        covered[axis] = slice(None)
        add_at(_begun(input, out)[tuple(covered)], axis, index, source.expand(index.shape))
    else:
        _put(_along(_begun(input, out), axis, index, index.shape), source)
    return out


def _scatter_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor) -> Tensor:
    return _scatter(input, dim, index, source, reduce="add", out=out)


def _check_rows(input: Tensor, axis: int, index: Tensor, source: Tensor) -> None:
    require(input.dim() and index.dim() <= 1, "the tensor is 0-D")
    require(source.shape == (*input.shape[:axis], index.numel(), *input.shape[axis + 1 :]))
    require(source.dtype is input.dtype and source.device == input.device and index.dtype in _INDICES)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1, out: Tensor) -> Tensor:
    _check_rows(input, axis := axis_of(input, dim), index, source)
    scaled = source if alpha == 1 else source * source.new_full((), alpha)
    scaled, index = apart_from(out, scaled), apart_from(out, _checked(index, input.device, input.shape[axis]).view(-1))
    add_at(_begun(input, out), axis, index, scaled)
    return out


def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor) -> Tensor:
    _check_rows(input, axis := axis_of(input, dim), index, source)
    source, index = apart_from(out, source), apart_from(out, _checked(index, input.device, input.shape[axis]))
    _put(_rows(_begun(input, out), axis, index), source)
    return out


def _index_fill_(input: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    axis, line = axis_of(input, dim), torch.atleast_1d(input)
    require(index.dim() <= 1 and index.dtype is torch.int64)
    _put(_rows(line, axis, _checked(index, input.device, line.shape[axis], from_end=True)), input.new_full((), value))
    return input


def _embedding_backward(grad: Tensor, index: Tensor, rows: int, padding: int, scale_by_frequency: bool) -> Tensor:
    require(not scale_by_frequency, "scale_grad_by_freq has no route on the GPU")
    width = grad.shape[-1]
    sums = add_at(
        grad.new_zeros(rows, width),
        0,
        _checked(index, grad.device, rows).reshape(-1),
        grad.reshape(index.numel(), width),
    )
    if 0 <= padding < rows:
        sums[padding] = 0
    return sums


def _coordinates(input: Tensor, indices: list[Tensor | None]) -> dict[int, Tensor]:
    """For each indexed axis, its checked indices. A mask stands for as many axes as it has."""
    given: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            require(index.dim() and index.shape == input.shape[axis : axis + index.dim()])
            given |= dict(enumerate(index.nonzero().to(input.device).unbind(1), axis))
            axis += index.dim() - 1
        elif index is not None:
            require(axis < input.dim())
            given[axis] = _checked(index, input.device, input.shape[axis], from_end=True)
        axis += 1
    require(given and axis <= input.dim() and broadcast(*(each.shape for each in given.values())) is not None)
    return given


def _arrangement(input: Tensor, axes: list[int]) -> tuple[list[int], list[int]]:
    """The other axes that come before and after the indexed ones. Those move to the front if they are apart."""
    others = [axis for axis in range(input.dim()) if axis not in axes]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return others[:first], others[first:]


def _combined(input: Tensor, given: dict[int, Tensor], steps: Sequence[int]) -> Tensor:
    """The sum of each coordinate, counted from the front, times its step."""
    total: Tensor | int = 0
    for (axis, index), step in zip(given.items(), steps, strict=True):
        from_front = apply("remainder", torch.int64, index, max(input.shape[axis], 1), out=None)
        total = apply("add", torch.int64, total, from_front, step, out=None)
    return torch.as_tensor(total)


def _selection(input: Tensor, given: dict[int, Tensor]) -> Places:
    before, after = _arrangement(input, axes := list(given))
    if len(axes) == 1:
        index, step, size = given[axes[0]], input.stride(axes[0]), input.shape[axes[0]]
    else:
        index, step, size = _combined(input, given, [input.stride(axis) for axis in axes]), 1, 0
    shape = *(input.shape[axis] for axis in before), *index.shape, *(input.shape[axis] for axis in after)
    strides = *(input.stride(axis) for axis in before), *[0] * index.dim(), *(input.stride(axis) for axis in after)
    return Places(input, shape, strides, index.view([*index.shape, *[1] * len(after)]), step, size)


def _index(input: Tensor, indices: list[Tensor | None], *, out: Tensor | None = None) -> Tensor:
    if input.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    return _taken(_selection(input, _coordinates(input, indices)), out)


def _accumulate(input: Tensor, given: dict[int, Tensor], values: Tensor) -> None:
    before, after = _arrangement(input, axes := list(given))
    sizes = [input.shape[axis] for axis in axes]
    rows = _combined(input, given, [math.prod(sizes[i + 1 :]) for i in range(len(axes))])
    arranged = input.permute(*before, *axes, *after)
    outer, inner = (math.prod(input.shape[axis] for axis in group) for group in (before, after))
    added = rows.reshape(-1), values.reshape(outer, -1, inner)
    in_place(arranged, lambda plain: add_at(plain.view(outer, -1, inner), 1, *added), reads=True)


def _index_put_(
    input: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    if input.is_cpu:
        return aten.index_put_(input, [None if x is None else x.cpu() for x in indices], values.cpu(), accumulate)
    masks = [index for index in indices if index is not None and index.dtype in _MASKS]
    if masks and values.numel() == 1 and not accumulate:
        if len(indices) == 1 and masks[0].shape == input.shape[: masks[0].dim()]:  # nothing to read back
            mask = masks[0].bool().view([*masks[0].shape, *[1] * (input.dim() - masks[0].dim())])
            return input.masked_fill_(mask.to(input.device), values.view(()))
        values = values.to(input.dtype)  # as torch, which fills then
    require(values.dtype is input.dtype)
    places = _selection(input, given := _coordinates(input, indices))
    require(broadcast(values.shape, places.shape) == places.shape)
    if not accumulate:
        _put(places, values.to(input.device), may_repeat=len(masks) < sum(index is not None for index in indices))
    elif 0 not in places.shape:
        _accumulate(input, given, values.to(input.device).expand(places.shape))
    return input


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype is torch.bool)
    input, mask = torch.broadcast_tensors(*torch.atleast_1d(input, mask))
    return input[mask]


def _masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(
        mask.dtype is torch.bool and source.dtype is input.dtype and broadcast(input.shape, mask.shape) == input.shape
    )
    line = torch.atleast_1d(input)
    places = _selection(line, _coordinates(line, [mask.expand(line.shape)]))
    require(places.shape[0] <= source.numel())
    _put(places, source.reshape(-1)[: places.shape[0]].to(input.device), may_repeat=False)
    return input


_UNCHECKED = "A bad index does not raise"
_SILENT = "Goes through the CPU without a word"

RULES = [
    Rule(aten.gather.out, instead=_gather, takes_float64=True, why=_UNCHECKED),
    Rule([aten.index_select.default, aten.index_select.out], instead=_index_select, takes_float64=True, why=_UNCHECKED),
    Rule([aten.embedding.default, aten.embedding.out], borrowed=GENERIC, why=_UNCHECKED),
    Rule(
        [aten.embedding_dense_backward.default, aten.embedding_dense_backward.out],
        instead=_embedding_backward,
        why=_UNCHECKED,
    ),
    Rule([aten.scatter.src_out, aten.scatter.value_out], instead=_scatter, takes_float64=True, why=_UNCHECKED),
    Rule([aten.scatter.reduce_out, aten.scatter.value_reduce_out], instead=_scatter, why="Drops repeated indices"),
    Rule(aten.scatter_add.out, instead=_scatter_add, why="Drops repeated indices"),
    Rule(aten.index_add.out, instead=_index_add, why="Has no kernel"),
    Rule(aten.index_copy.out, instead=_index_copy, takes_float64=True, why="Has no kernel"),
    Rule(aten.index_fill_.int_Scalar, instead=_index_fill_, takes_float64=True, why="Has no kernel"),
    Rule([aten.index.Tensor, aten.index.Tensor_out], instead=_index, takes_float64=True, why=_SILENT),
    Rule(aten._index_put_impl_.default, instead=_index_put_, takes_float64=True, why=_SILENT),
    Rule(
        [aten.masked_select.default, aten.masked_select.out],
        instead=_masked_select,
        takes_float64=True,
        why="Misreads strides",
    ),
    Rule(aten.masked_scatter_.default, instead=_masked_scatter_, takes_float64=True, why="Misreads strides"),
]

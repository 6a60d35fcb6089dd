"""Sorting, and the operators whose result's size depends on values."""

import torch
from torch import Tensor

from ..._directml.aten.elementwise import compute
from ..._directml.aten.indexed import Places, scatter
from ..call import Call
from ..envelope import Envelope
from ..repairs import contiguous, merge_axes
from ..rule import GENERIC, Rule
from ..tensors import axis_of, copy_of, require
from .indexing import gather_at

aten = torch.ops.aten


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """torch-directml orders integers that stand for the values."""
    axis = axis_of(input, dim)
    require(input.dtype is not torch.bool and 0 <= k <= (input.shape[axis] if input.dim() else 1))
    if not input.dim():
        return input.clone(), torch.zeros_like(input, dtype=torch.int64)
    if not k or not input.numel():
        none = input.narrow(axis, 0, k)
        return none.clone(), torch.empty_like(none, dtype=torch.int64)
    if input.dtype is torch.int64:  # by the low words, and then by the high ones: the order of ties is kept
        words = copy_of(input).unsqueeze(-1).view(torch.int32)
        by_low = torch.topk(words[..., 0] ^ -(2**31), input.shape[axis], axis, largest).indices
        order = gather_at(by_low, axis, torch.topk(gather_at(words[..., 1], axis, by_low), k, axis, largest).indices)
    else:
        operation = "rank" if input.is_floating_point() else "cast"
        ranks = compute(input.new_empty(input.shape, dtype=torch.int32), operation, input.dtype, input)
        order = torch.topk(ranks, k, axis, largest).indices
    return gather_at(input, axis, order), order


def _sort(input: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    count = input.shape[axis_of(input, dim)] if input.dim() else 1
    values, order = torch.topk(input.int() if input.dtype is torch.bool else input, count, dim, descending)
    return values.to(input.dtype), order


def _nonzero(input: Tensor) -> Tensor:
    if not input.numel():
        return input.new_empty((0, input.dim()), dtype=torch.int64)
    flags = input.bool().contiguous()
    totals = flags.view(-1).cumsum(0)
    # Each element's number goes to its place among the nonzero ones, and those of the zeros to a spare place before.
    numbers = totals.new_empty(int(totals[-1]) + 1)
    places = Places(numbers, totals.shape, (0,), totals * flags.view(-1), 1, 0)
    scatter(totals.new_ones(1).expand(totals.shape).cumsum(0), places, may_repeat=False)
    numbers = numbers[1:, None] - 1
    if input.dim() == 1:
        return numbers
    strides = [input.shape[axis + 1 :].numel() for axis in range(input.dim())]
    steps, sizes = (torch.tensor(each, dtype=torch.int64, device=input.device) for each in (strides, input.shape))
    return numbers // steps % sizes


def _unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    flat, count = input.reshape(-1), input.numel()
    require(count and not (flat.is_floating_point() and flat.isnan().any()), "only the CPU has its order of NaNs")
    values, order = flat.sort()
    is_first = torch.cat([flat.new_ones(1, dtype=torch.bool), values[1:] != values[:-1]])
    starts = is_first.nonzero().view(-1)
    inverse, counts = order.new_empty(0), order.new_empty(0)
    if return_inverse:
        inverse = order.scatter(0, order, is_first.cumsum(0) - 1).view(input.shape)
    if return_counts:
        counts = torch.cat([starts[1:], starts.new_full((1,), count)]) - starts
    return gather_at(values, 0, starts), inverse, counts


def _isin(elements: Tensor, others: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    require(elements.numel() * others.numel() <= 2**26, "it would compare over 2^26 pairs")
    require(torch.bool not in (elements.dtype, others.dtype))
    found = (elements.unsqueeze(-1) == others.reshape(-1)).any(-1)
    return ~found if invert else found


def _topk_shape(call: Call) -> tuple[int, ...] | None:
    axis, shape = axis_of(call.self, call.dim), call.self.shape
    return (*shape[:axis], call.k, *shape[axis + 1 :]) if shape and 0 < call.k <= shape[axis] else None


def _is_sorted(call: Call) -> bool:
    """a sorted result."""
    return bool(call.sorted)


_TOPK = Envelope([torch.int32], {"indices": torch.int64}, axes=range(1, 5), shape=_topk_shape, when=_is_sorted)

RULES = [
    Rule(
        aten.topk.values,
        stock=_TOPK,
        repairs=[contiguous, merge_axes],
        instead=_topk,
        why="Misplaces NaN and integers past 2^31",
    ),
    Rule(aten.sort.values_stable, instead=_sort, why="Misplaces NaN"),
    Rule([aten.nonzero.default, aten.nonzero.out], instead=_nonzero, why="Looks at 32 bits of 64"),
    Rule(aten._unique2.default, instead=_unique, why="Raises on counts and the inverse, and aborts on a matrix"),
    Rule(aten._unique2.out, borrowed=GENERIC, why="The form without `out` does the work"),
    Rule(aten.isin.Tensor_Tensor_out, instead=_isin, why="It is a comparison and a reduction"),
]

"""Sorting, and the operators whose result's size depends on values."""

import torch
from torch import Tensor

from ..._directml.aten.elementwise import compute
from ..._directml.aten.indexed import Places, scatter
from .. import stock
from ..envelope import MOST_TYPED
from ..rule import GENERIC, Rule
from ..tensors import axis_of, copy_of, lines, require
from .indexing import gather_at

aten = torch.ops.aten


def _order(ranks: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    """Where the k best of these int32 lie. torch-directml's kernel writes only the low word of each index."""
    require(ranks.numel() <= MOST_TYPED, "torch-directml's kernel may not reach over 2^27 elements")
    rows = copy_of(lines(ranks, axis)) if ranks.storage_offset() else lines(ranks, axis)
    values = rows.new_empty(len(rows), k, rows.shape[2])
    indices = torch.zeros_like(values, dtype=torch.int64)
    stock.call(aten.topk.values, rows, k, 1, largest, True, values=values, indices=indices)
    return indices.view(*ranks.shape[:axis], k, *ranks.shape[axis + 1 :])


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
        by_low = _order(words[..., 0] ^ -(2**31), input.shape[axis], axis, largest)
        order = gather_at(by_low, axis, _order(gather_at(words[..., 1], axis, by_low), k, axis, largest))
    else:
        operation = "rank" if input.is_floating_point() else "cast"
        ranks = compute(input.new_empty(input.shape, dtype=torch.int32), operation, input.dtype, input)
        order = _order(ranks, k, axis, largest)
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


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    require(input.dim() == 1 and input.numel() and not input.is_floating_point() and input.dtype is not torch.bool)
    require(weights is None or (weights.dtype, weights.shape) == (torch.float32, input.shape), "it sums in float64")
    least, most = torch.stack([input.min(), input.max()]).tolist()
    require(min(least, minlength) >= 0)
    weights = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(max(most + 1, minlength)).index_add_(0, input.long(), weights)


RULES = [
    Rule(aten.topk.values, instead=_topk, why="Misplaces NaN and integers past 2^31, and writes half of each index"),
    Rule(aten.bincount.default, instead=_bincount, why="Has no kernel"),
    Rule(aten.sort.values_stable, instead=_sort, why="Misplaces NaN"),
    Rule([aten.nonzero.default, aten.nonzero.out], instead=_nonzero, why="Looks at 32 bits of 64"),
    Rule(aten._unique2.default, instead=_unique, why="Raises on counts and the inverse, and aborts on a matrix"),
    Rule(aten._unique2.out, borrowed=GENERIC, why="The form without `out` does the work"),
    Rule(aten.isin.Tensor_Tensor_out, instead=_isin, why="It is a comparison and a reduction"),
]

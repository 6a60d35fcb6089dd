"""torch-directml's `unique` raises if asked for counts or the inverse, and aborts on more than one axis."""

import torch
from torch import Tensor

from ._shared import through_cpu, with_out


def unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    flat, count = input.reshape(-1), input.numel()
    if not count or flat.dtype is torch.float64 or (flat.is_floating_point() and len(flat.isnan().nonzero())):
        why = "DirectML cannot sort float64 or NaN" if count else None
        return through_cpu(torch.ops.aten._unique2, input, sorted, return_inverse, return_counts, why=why)
    values, order = flat.sort()
    is_first = torch.cat([flat.new_ones(1, dtype=torch.bool), values[1:] != values[:-1]])
    starts = is_first.nonzero().view(-1)
    inverse, counts = order.new_empty(0), order.new_empty(0)
    if return_inverse:
        inverse = order.scatter(0, order, is_first.long().cumsum(0) - 1).view(input.shape)
    if return_counts:
        counts = torch.cat([starts[1:], starts.new_full((1,), count)]) - starts
    return values.index_select(0, starts), inverse, counts


KERNELS = {"aten::_unique2": unique, "aten::_unique2.out": with_out(unique)}

from functools import lru_cache

import torch
from torch import Tensor

from .._layout import compute_dtype, output_format
from .._sampling import Axis, Rule, output_shape


@lru_cache(maxsize=256)
def _table(axis: Axis, rule: Rule, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    from .._cpu.resample import place_samples

    cells, fractions = map(torch.from_numpy, place_samples(axis, rule, dtype))
    return cells.to(device), (cells + 1).clamp(max=axis.cells - 1).to(device), fractions.to(dtype).to(device)


def resample(input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    if not input.numel():
        return input.new_empty(output_shape(input.shape, axes, adjoint))
    dtype = compute_dtype(input.dtype)
    values = input.to(dtype) if rule.linear or adjoint else input
    for dim, axis in enumerate(axes, -len(axes)):
        if axis.is_copy(rule):
            continue
        cells, following, fractions = _table(axis, rule, dtype, input.device)
        fractions = fractions.view(-1, *[1] * (-1 - dim))
        if adjoint:
            shape = list(values.shape)
            shape[dim] = axis.cells
            sums = values.new_zeros(shape).index_add_(dim, cells, values * (1 - fractions) if rule.linear else values)
            values = sums.index_add_(dim, following, values * fractions) if rule.linear else sums
        elif rule.linear:
            values = values.index_select(dim, cells).lerp_(values.index_select(dim, following), fractions)
        else:
            values = values.index_select(dim, cells)
    if input.dtype is torch.uint8 and rule.linear:
        values = values + 0.5
    return values.to(input.dtype, copy=values is input).contiguous(memory_format=output_format(input))

from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .._layout import compute_dtype
from .._planning.cache import cache_by_bytes
from .._planning.filters import tables_of
from .._planning.sampling import Axis, Rule, output_shape

_MOST_TAPS = 8  # in a step, each of which costs two operations


class _Plan(NamedTuple):
    steps: list[tuple[int, list[tuple[Tensor, Tensor]]]]  # a dimension, with each tap's cells and weights

    @property
    def nbytes(self) -> int:
        return sum(cells.nbytes + weights.nbytes for _, taps in self.steps for cells, weights in taps)


@cache_by_bytes
def _plan(axes: tuple[Axis, ...], rule: Rule, adjoint: bool, dtype: torch.dtype, device: torch.device) -> _Plan:
    return _Plan(
        [
            (
                dim,
                [(torch.tensor(a, device=device), torch.tensor(b, device=device)) for a, b in step.by_tap(step.inputs)],
            )
            for dim, table in tables_of(axes, rule, adjoint, dtype).items()
            for step in table.in_steps(_MOST_TAPS)
        ]
    )


def _weighted_sum(values: Tensor, dim: int, taps: list[tuple[Tensor, Tensor]]) -> Tensor:
    # Padding reads a cell of zeros, so that it brings in no NaN.
    values = torch.cat([values, torch.zeros_like(values.narrow(dim, 0, 1))], dim)
    terms = ((values.index_select(dim, cells), weights.view(-1, *[1] * (-1 - dim))) for cells, weights in taps)
    total = torch.mul(*next(terms))
    for term in terms:
        total.addcmul_(*term)
    return total


def resample(input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    layout = suggest_memory_format(input)
    if not input.numel():
        shape = output_shape(input.shape, axes, adjoint)
        return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)
    dtype, picks = compute_dtype(input.dtype), rule.mode == "nearest" and not adjoint
    values = input if picks else input.to(dtype)
    for dim, taps in _plan(axes, rule, adjoint, dtype, input.device).steps:
        values = values.index_select(dim, taps[0][0]) if picks else _weighted_sum(values, dim, taps)
    if input.dtype is torch.uint8 and not picks:
        values = (values + 0.5).clamp_(0, 255)
    return torch.empty_like(values, dtype=input.dtype, memory_format=layout).copy_(values)

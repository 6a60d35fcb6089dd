"""torch-directml indexes by tensors, and assigns to what they pick, silently through the CPU.

Here only the indices are read back. They are checked, and become numbers of rows for `index_select` and `scatter`.
"""

import math

import torch
from torch import Tensor

from .._directml.scatter_add import scatter_add as add_along
from ._shared import copy_of, with_out
from .views import MOST_AXES

_MASKS = torch.bool, torch.uint8


class _Selection:
    """Sees a tensor as [before, rows, after], where `rows` runs over all the axes that are indexed."""

    def __init__(self, shape: torch.Size, indices: list[Tensor | None]) -> None:
        indices = [None if index is None else index.cpu() for index in indices]
        coordinates: list[Tensor | None] = []
        for index in indices:
            coordinates += index.nonzero().unbind(1) if index is not None and index.dtype in _MASKS else [index]
        given = {axis: values for axis, values in enumerate(coordinates) if values is not None}
        # torch's own checks and errors, on a stand-in whose other axes have one element at most.
        thin = [size if axis in given else min(size, 1) for axis, size in enumerate(shape)]
        torch.ops.aten.index(torch.zeros((), dtype=torch.bool, device="cpu").expand(thin), indices)

        picked = torch.zeros((), dtype=torch.int64, device="cpu")
        for axis, values in given.items():
            picked = picked * shape[axis] + values.long() % max(shape[axis], 1)
        axes, others = list(given), [axis for axis in range(len(shape)) if axis not in given]
        first = axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0  # axes that are apart move to the front
        before, after = [shape[axis] for axis in others[:first]], [shape[axis] for axis in others[first:]]
        self.rows = picked.reshape(-1)
        self.shape = *before, *picked.shape, *after
        self._order = *others[:first], *axes, *others[first:]
        self._outer, self._inner = math.prod(before), math.prod(after)

    def table(self, tensor: Tensor) -> Tensor:
        return self.as_rows(tensor.permute(self._order))

    def as_rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self._outer, -1, self._inner)

    def restored(self, table: Tensor, shape: torch.Size) -> Tensor:
        inverse = [self._order.index(axis) for axis in range(len(shape))]
        return table.view([shape[axis] for axis in self._order]).permute(inverse)


def index(input: Tensor, indices: list[Tensor | None]) -> Tensor:
    if input.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    selection = _Selection(input.shape, indices)
    if 0 in selection.shape:
        return input.new_empty(selection.shape)
    return selection.table(input).index_select(1, selection.rows.to(input.device)).view(selection.shape)


def _whole_mask(input: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    mask = indices[0] if len(indices) == 1 else None
    fits = mask is not None and mask.dtype is torch.bool and mask.shape == input.shape
    return mask if fits and input.numel() and input.dim() <= MOST_AXES else None


def index_put_(
    input: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    if input.is_cpu:
        indices = [None if index is None else index.cpu() for index in indices]
        return torch.ops.aten.index_put_(input, indices, values.cpu(), accumulate)
    if values.numel() == 1 and not accumulate and any(index is not None and index.dtype in _MASKS for index in indices):
        values = values.to(input.dtype)  # as torch, which fills then
    if values.dtype != input.dtype:
        raise RuntimeError(f"Index put requires matching dtypes, got {input.dtype} and values of {values.dtype}")
    values = values.to(input.device)
    if values.numel() == 1 and not accumulate and (mask := _whole_mask(input, indices)) is not None:
        return input.copy_(torch.where(mask.to(input.device), values.view(()), input))  # nothing to read back

    selection = _Selection(input.shape, indices)
    values = values.expand(selection.shape)
    if not values.numel():
        return input
    table, values, rows = selection.table(input), selection.as_rows(values), selection.rows
    if accumulate:
        table = add_along(copy_of(table), 1, rows.to(input.device), values.contiguous())
    else:
        ordered, order = rows.sort(stable=True)
        if len(last := order[torch.cat([ordered.diff() != 0, ordered.new_ones(1, dtype=torch.bool)])]) < len(rows):
            rows, values = rows[last], values.index_select(1, last.to(input.device))  # the last wins, as on the CPU
        table = table.scatter(1, rows.view(1, -1, 1).to(input.device).expand(values.shape), values)
    return input.copy_(selection.restored(table, input.shape))


KERNELS = {"aten::index.Tensor": index, "aten::index.Tensor_out": with_out(index), "aten::_index_put_impl_": index_put_}

"""torch-directml's `scatter_add` keeps one of the values that share an index, and so spoils `gather`'s backward.

It also raises if the index is smaller than the target. `gather` and `scatter` mishandle a negative `dim`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._directml.scatter_add import scatter_add as add_along
from .._originals import original
from ._shared import copy_of, with_out

_ALONG_AN_AXIS = "aten::scatter.src_out", "aten::scatter.value_out", "aten::gather.out"


def scatter_add(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    target, index, source = torch.atleast_1d(input, index, source)
    target.size(dim)  # raises if there is no such axis
    dim %= target.dim()
    if source.dtype != input.dtype:
        raise RuntimeError(f"scatter_add: expected src to have the dtype {input.dtype}, not {source.dtype}")
    if not index.numel():
        return copy_of(input)
    if index.dtype is not torch.int64:
        raise RuntimeError(f"scatter_add: expected index to have the dtype torch.int64, not {index.dtype}")
    if not target.device == index.device == source.device:
        raise RuntimeError(f"scatter_add: self, index and src are on {input.device}, {index.device}, {source.device}")
    if not target.dim() == index.dim() == source.dim() or any(
        size > source.shape[axis] or (axis != dim and size > target.shape[axis])
        for axis, size in enumerate(index.shape)
    ):
        raise RuntimeError(
            f"scatter_add: index {index.shape} must fit in src {source.shape}, "
            f"and in self {input.shape} apart from dimension {dim}"
        )
    covered = [slice(size) for size in index.shape]
    source = source[tuple(covered)].contiguous()
    covered[dim] = slice(None)
    sums = add_along(copy_of(target[tuple(covered)]), dim, index.contiguous(), source)
    if sums.shape != target.shape:
        part, sums = sums, copy_of(target)
        sums[tuple(covered)] = part
    return sums.view(input.shape)


def _from_the_front(name: str, input: Tensor, dim: int, *args: Any, **options: Any) -> Tensor:
    return original(name)(input, dim + input.dim() if -input.dim() <= dim < 0 else dim, *args, **options)


KERNELS = {
    **{name: partial(_from_the_front, name) for name in _ALONG_AN_AXIS},
    "aten::scatter_add": scatter_add,
    "aten::scatter_add_": lambda input, *args: input.copy_(scatter_add(input, *args)),
    "aten::scatter_add.out": with_out(scatter_add),
}

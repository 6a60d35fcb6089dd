"""torch-directml has no kernel for these, and sends the features that detectors give them through the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from .._originals import original, overload
from ._shared import write


def _log_sigmoid(input: Tensor) -> tuple[Tensor, Tensor]:
    x = input.float()
    z = (-x.abs()).exp()
    series = z * (1 - z * (1 / 2 - z * (1 / 3 - z / 4)))  # the device's log1p loses a small argument
    output = x.minimum(x.new_zeros(())) - torch.where(z < 0.03, series, (z + 1).log())
    return output.to(input.dtype), input.new_empty(0)


def _log_sigmoid_backward(grad: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    return grad * (-input).sigmoid()


def _amin(input: Tensor, *axes: Any, out: Tensor) -> Tensor:
    return write(out, -torch.amax(-input, *axes))


def _lerp(start: Tensor, end: Tensor, weight: float, *, out: Tensor) -> Tensor:
    """From the nearer end, as on the CPU. Adam calls it on every parameter's gradient."""
    return write(out, start + (end - start) * weight if weight < 0.5 else end - (end - start) * (1 - weight))


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1, out: Tensor) -> Tensor:
    """The backward of `index_select`."""
    along = [-1 if axis == dim % max(input.dim(), 1) else 1 for axis in range(source.dim())]
    return write(out, input.scatter_add(dim, index.long().reshape(along).expand(source.shape), source * alpha))


def _in_floats(name: str, kernel: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The other dtypes, and tensors without elements, go as before, with torch-directml's warning."""
    fits = args[0].dtype in (torch.float32, torch.float16) and args[0].numel()
    return (kernel if fits else original(name))(*args, **options)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "aten::log_sigmoid_forward": _log_sigmoid,
    "aten::log_sigmoid_backward": _log_sigmoid_backward,
    "aten::amin.out": _amin,
    "aten::lerp.Scalar_out": _lerp,
    "aten::index_add.out": _index_add,
    "aten::mv": lambda matrix, vector: matrix.mm(vector.unsqueeze(1)).squeeze(1),
    "aten::native_group_norm_backward": decomposition_table[overload("aten::native_group_norm_backward")],
}
KERNELS = {name: partial(_in_floats, name, kernel) for name, kernel in _COMPOSED.items()}

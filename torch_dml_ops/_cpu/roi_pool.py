from ctypes import c_void_p

import torch
from torch import Tensor

from .._planning.boxes import bad_box
from .core import kernel
from .roi_structs import Features, Geometry, features, geometry

pool_into = kernel("roi_pool", geometry=Geometry, input=Features, output=c_void_p, indices=c_void_p)
_backward = kernel("roi_pool_backward", geometry=Geometry, grad=c_void_p, indices=c_void_p, output=c_void_p)


def roi_pool(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    output = input.new_empty(rois.shape[0], input.shape[1], height, width)
    indices = torch.empty_like(output, dtype=torch.int32) if with_indices else None
    if bad := pool_into(
        input.dtype,
        geometry=geometry(input, rois, scale, output),
        input=features(input),
        output=output.data_ptr(),
        indices=None if indices is None else indices.data_ptr(),
    ):
        raise bad_box("roi_pool", rois, bad - 1, input.shape[0], scale)
    return output, indices


def roi_pool_backward(grad: Tensor, rois: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    grad, indices, output = grad.contiguous(), indices.contiguous(), grad.new_empty(shape)
    if bad := _backward(
        grad.dtype,
        geometry=geometry(output, rois, 0.0, grad),
        grad=grad.data_ptr(),
        indices=indices.data_ptr(),
        output=output.data_ptr(),
    ):
        raise bad_box("roi_pool", rois, bad - 1, shape[0], 0.0)
    return output

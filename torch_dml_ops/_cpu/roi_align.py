from ctypes import c_int64, c_void_p

from torch import Tensor

from .._native import structure
from .._planning.boxes import bad_box
from .core import kernel
from .roi_structs import Features, Geometry, features, geometry

Sampling = structure("Sampling", ratio=c_int64, aligned=c_int64)
align_into = kernel("roi_align", geometry=Geometry, sampling=Sampling, input=Features, output=c_void_p)
_backward = kernel("roi_align_backward", geometry=Geometry, sampling=Sampling, grad=c_void_p, output=c_void_p)


def roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    output = input.new_empty(rois.shape[0], input.shape[1], height, width)
    if bad := align_into(
        input.dtype,
        geometry=geometry(input, rois, scale, output),
        sampling=Sampling(ratio=ratio, aligned=aligned),
        input=features(input),
        output=output.data_ptr(),
    ):
        raise bad_box("roi_align", rois, bad - 1, input.shape[0], scale)
    return output


def roi_align_backward(
    grad: Tensor, rois: Tensor, scale: float, shape: tuple[int, ...], ratio: int, aligned: bool
) -> Tensor:
    grad, output = grad.contiguous(), grad.new_empty(shape)
    if bad := _backward(
        grad.dtype,
        geometry=geometry(output, rois, scale, grad),
        sampling=Sampling(ratio=ratio, aligned=aligned),
        grad=grad.data_ptr(),
        output=output.data_ptr(),
    ):
        raise bad_box("roi_align", rois, bad - 1, shape[0], scale)
    return output

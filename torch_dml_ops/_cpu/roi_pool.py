import torch
from torch import Tensor

from .core import kernel

_forward = kernel("roi_pool", "Pd7q P4q PP")
_backward = kernel("roi_pool_backward", "Pd7q PPP")


def _bad_box(rois: Tensor, row: int, images: int, scale: float) -> ValueError:
    box = rois[row].tolist()
    if -1 < box[0] < images:
        cause = f"a coordinate is not finite, or is past ±2^30 at spatial_scale {scale}"
    else:
        cause = f"its batch index is out of range for {images} image(s)"
    return ValueError(f"dml::roi_pool: row {row} of rois is {box}: {cause}")


def check_boxes(rois: Tensor, images: int, scale: float) -> None:
    """For boxes on the CPU whose features are elsewhere."""
    if bad := _forward(rois.dtype, rois.data_ptr(), scale, rois.shape[0], images, *[0] * 12):
        raise _bad_box(rois, bad - 1, images, scale)


def roi_pool(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    shape, boxes = input.shape, rois.shape[0]
    output = input.new_empty((boxes, shape[1], height, width))
    indices = torch.empty_like(output, dtype=torch.int32) if with_indices else None
    geometry = rois.data_ptr(), scale, boxes, *shape, height, width
    results = output.data_ptr(), 0 if indices is None else indices.data_ptr()
    if bad := _forward(input.dtype, *geometry, input.data_ptr(), *input.stride(), *results):
        raise _bad_box(rois, bad - 1, shape[0], scale)
    return output, indices


def roi_pool_backward(grad: Tensor, rois: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    grad, indices, output = grad.contiguous(), indices.contiguous(), grad.new_empty(shape)
    geometry = rois.data_ptr(), 0.0, rois.shape[0], *shape, *grad.shape[2:]
    if bad := _backward(grad.dtype, *geometry, grad.data_ptr(), indices.data_ptr(), output.data_ptr()):
        raise _bad_box(rois, bad - 1, shape[0], 0.0)
    return output

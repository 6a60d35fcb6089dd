from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .._native import structure
from .._planning.boxes import bad_box
from .core import kernel

Geometry = structure(
    "Geometry",
    rois=c_void_p,
    spatial_scale=c_double,
    **dict.fromkeys(("boxes", "images", "channels", "height", "width", "pooled_height", "pooled_width"), c_int64),
)
_forward = kernel(
    "roi_pool",
    geometry=Geometry,
    input=c_void_p,
    **dict.fromkeys(("image_stride", "channel_stride", "row_stride", "column_stride"), c_int64),
    output=c_void_p,
    indices=c_void_p,
)
_backward = kernel("roi_pool_backward", geometry=Geometry, grad=c_void_p, indices=c_void_p, output=c_void_p)


def geometry(features: Tensor, rois: Tensor, scale: float, pooled: Tensor) -> Any:
    (images, channels, height, width), (boxes, _, pooled_height, pooled_width) = features.shape, pooled.shape
    return Geometry(
        rois=rois.data_ptr(),
        spatial_scale=scale,
        boxes=boxes,
        images=images,
        channels=channels,
        height=height,
        width=width,
        pooled_height=pooled_height,
        pooled_width=pooled_width,
    )


def roi_pool(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    output = input.new_empty((rois.shape[0], input.shape[1], height, width))
    indices = torch.empty_like(output, dtype=torch.int32) if with_indices else None
    image_stride, channel_stride, row_stride, column_stride = input.stride()
    if bad := _forward(
        input.dtype,
        geometry=geometry(input, rois, scale, output),
        input=input.data_ptr(),
        image_stride=image_stride,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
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

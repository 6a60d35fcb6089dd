"""What the calls of roi_pool and roi_align share."""

from ctypes import c_double, c_int64, c_void_p
from typing import Any

from torch import Tensor

from .._native import structure

Geometry = structure(
    "Geometry",
    rois=c_void_p,
    spatial_scale=c_double,
    **dict.fromkeys(("boxes", "images", "channels", "height", "width", "pooled_height", "pooled_width"), c_int64),
    rows=c_void_p,
    new_rows=c_int64,
)
Features = structure(
    "Features",
    data=c_void_p,
    **dict.fromkeys(("image_stride", "channel_stride", "row_stride", "column_stride"), c_int64),
)


def geometry(
    input: Tensor, rois: Tensor, scale: float, pooled: Tensor, rows: Tensor | None = None, is_new: bool = True
) -> Any:
    (images, channels, height, width), (boxes, _, pooled_height, pooled_width) = input.shape, pooled.shape
    return Geometry(
        rois=rois.data_ptr(),
        spatial_scale=scale,
        boxes=rois.shape[0],
        images=images,
        channels=channels,
        height=height,
        width=width,
        pooled_height=pooled_height,
        pooled_width=pooled_width,
        rows=None if rows is None else rows.data_ptr(),
        new_rows=boxes * is_new,
    )


def features(input: Tensor) -> Any:
    image, channel, row, column = input.stride()
    return Features(
        data=input.data_ptr(), image_stride=image, channel_stride=channel, row_stride=row, column_stride=column
    )

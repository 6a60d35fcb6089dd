"""The backend for torch-directml's tensors. docs/directml.md explains how it dispatches."""

from .operators.deform_conv2d import deform_conv2d, deform_conv2d_backward
from .operators.deformable_attention import deformable_attention, deformable_attention_backward
from .operators.nms import nms
from .operators.paste_masks import paste_masks
from .operators.pool_pyramid import level_boxes, pool_pyramid
from .operators.preprocess import preprocess
from .operators.resample import resample
from .operators.roi_align import roi_align, roi_align_backward
from .operators.roi_pool import roi_pool, roi_pool_backward, roi_pool_gather
from .operators.value_scale_2d import value_scale_2d
from .runtime.bridge import owns

__all__ = [
    "deform_conv2d",
    "deform_conv2d_backward",
    "deformable_attention",
    "deformable_attention_backward",
    "level_boxes",
    "nms",
    "owns",
    "paste_masks",
    "pool_pyramid",
    "preprocess",
    "resample",
    "roi_align",
    "roi_align_backward",
    "roi_pool",
    "roi_pool_backward",
    "roi_pool_gather",
    "value_scale_2d",
]

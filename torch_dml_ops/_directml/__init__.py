"""The backend for torch-directml's tensors. docs/directml.md explains how it dispatches."""

from .bridge import owns
from .deform_conv2d import deform_conv2d, deform_conv2d_backward
from .deformable_attention import deformable_attention, deformable_attention_backward
from .nms import nms
from .resample import resample
from .roi_align import roi_align, roi_align_backward
from .roi_pool import roi_pool, roi_pool_backward, roi_pool_gather
from .value_scale_2d import value_scale_2d

__all__ = [
    "deform_conv2d",
    "deform_conv2d_backward",
    "deformable_attention",
    "deformable_attention_backward",
    "nms",
    "owns",
    "resample",
    "roi_align",
    "roi_align_backward",
    "roi_pool",
    "roi_pool_backward",
    "roi_pool_gather",
    "value_scale_2d",
]

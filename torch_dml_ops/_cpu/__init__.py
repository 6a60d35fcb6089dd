"""The CPU backend: thin callers of the kernels in csrc/cpu."""

from .._portable import roi_pool_gather  # double backward and forward mode are too rare to earn a native kernel
from .deform_conv2d import deform_conv2d, deform_conv2d_backward
from .deformable_attention import deformable_attention, deformable_attention_backward
from .nms import nms
from .paste_masks import paste_masks
from .pool_pyramid import pool_pyramid
from .preprocess import preprocess
from .resample import resample
from .roi_align import roi_align, roi_align_backward
from .roi_pool import roi_pool, roi_pool_backward
from .value_scale_2d import value_scale_2d

__all__ = [
    "deform_conv2d",
    "deform_conv2d_backward",
    "deformable_attention",
    "deformable_attention_backward",
    "nms",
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

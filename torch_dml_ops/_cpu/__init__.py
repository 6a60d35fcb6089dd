"""The CPU backend: thin callers of the kernels in csrc/cpu."""

from .._portable import roi_pool_gather  # double backward and forward mode are too rare to earn a native kernel
from .nms import nms
from .resample import resample
from .roi_align import roi_align, roi_align_backward
from .roi_pool import roi_pool, roi_pool_backward
from .value_scale_2d import value_scale_2d

__all__ = [
    "nms",
    "resample",
    "roi_align",
    "roi_align_backward",
    "roi_pool",
    "roi_pool_backward",
    "roi_pool_gather",
    "value_scale_2d",
]

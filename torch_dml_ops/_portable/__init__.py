"""The backend for every other device (CUDA, MPS, XPU): torch's and torchvision's kernels, on that device."""

from .deformable_attention import deformable_attention, deformable_attention_backward
from .nms import nms
from .resample import resample
from .roi_align import roi_align, roi_align_backward
from .roi_pool import roi_pool, roi_pool_backward, roi_pool_gather
from .value_scale_2d import value_scale_2d

__all__ = [
    "deformable_attention",
    "deformable_attention_backward",
    "nms",
    "resample",
    "roi_align",
    "roi_align_backward",
    "roi_pool",
    "roi_pool_backward",
    "roi_pool_gather",
    "value_scale_2d",
]

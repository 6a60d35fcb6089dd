"""The backend for every other device (CUDA, MPS, XPU): torch's and torchvision's kernels, on that device."""

from .resample import resample
from .roi_pool import roi_pool, roi_pool_backward, roi_pool_gather
from .value_scale_2d import value_scale_2d

__all__ = ["resample", "roi_pool", "roi_pool_backward", "roi_pool_gather", "value_scale_2d"]

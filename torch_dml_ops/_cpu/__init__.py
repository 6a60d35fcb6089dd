"""The CPU backend: thin callers of the kernels in csrc/cpu."""

from .resample import resample
from .roi_pool import roi_pool, roi_pool_backward
from .value_scale_2d import value_scale_2d

__all__ = ["resample", "roi_pool", "roi_pool_backward", "value_scale_2d"]

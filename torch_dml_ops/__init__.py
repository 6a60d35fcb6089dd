"""Detection operators for PyTorch, on DirectML and the CPU. Importing this registers `torch.ops.dml`."""

from . import _onnx  # noqa: F401
from ._compare import compare
from ._ops.deformable_attention import deformable_attention
from ._ops.interpolate import interpolate
from ._ops.nms import batched_nms, nms
from ._ops.paste_masks import paste_masks
from ._ops.pool_pyramid import pool_pyramid
from ._ops.preprocess import preprocess
from ._ops.resample import Resample, resample
from ._ops.roi_align import RoIAlign, roi_align
from ._ops.roi_pool import RoIPool, roi_pool
from ._ops.value_scale_2d import ValueScale2d, normalize, value_scale_2d
from ._patch import patch

__version__ = "0.4.0"
__all__ = [
    "Resample",
    "RoIAlign",
    "RoIPool",
    "ValueScale2d",
    "batched_nms",
    "compare",
    "deformable_attention",
    "interpolate",
    "nms",
    "normalize",
    "paste_masks",
    "patch",
    "pool_pyramid",
    "preprocess",
    "resample",
    "roi_align",
    "roi_pool",
    "value_scale_2d",
]

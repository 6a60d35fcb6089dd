"""RoI pooling, resampling and value scaling for PyTorch. Importing this registers `torch.ops.dml`."""

from . import _onnx  # noqa: F401
from ._compare import compare
from ._ops.interpolate import interpolate
from ._ops.resample import Resample, resample
from ._ops.roi_pool import RoIPool, roi_pool
from ._ops.value_scale_2d import ValueScale2d, normalize, value_scale_2d
from ._patch import patch

__all__ = [
    "Resample",
    "RoIPool",
    "ValueScale2d",
    "compare",
    "interpolate",
    "normalize",
    "patch",
    "resample",
    "roi_pool",
    "value_scale_2d",
]

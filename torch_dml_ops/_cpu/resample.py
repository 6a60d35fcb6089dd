import math
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from .._layout import output_format
from .._sampling import Axis, Rule, output_shape
from .core import kernel

_AXES = 5
_resample = kernel("resample", "PPq 3q" + "qqd" * _AXES)
_place_samples = kernel("place_samples", "3q qqd PP")

# torch's Linux builds fuse the multiply and subtract that place a half-pixel sample, and its Windows
# builds do not. That moves a few nearest samples to the next cell, such as number 20 of 41 from 2.
_probe = torch.arange(2, dtype=torch.float32, device="cpu").view(1, 1, 2)
_FUSED = bool(torch.nn.functional.interpolate(_probe, 41, mode="nearest-exact")[0, 0, 20])


def place_samples(axis: Axis, rule: Rule, dtype: torch.dtype = torch.float32) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's cell, and the weight of the cell after it."""
    cells, fractions = np.empty(axis.samples, np.int32), np.empty(axis.samples, np.float64)
    _place_samples(dtype, *rule, _FUSED, *axis, cells.ctypes.data, fractions.ctypes.data)
    return cells, fractions


def resample(input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    shape, layout = input.shape, output_format(input)
    output = torch.empty(output_shape(shape, axes, adjoint), dtype=input.dtype, device="cpu", memory_format=layout)
    if not output.numel():
        return output
    input = input.contiguous(memory_format=layout)
    leading = shape[: -len(axes)]
    if layout is torch.contiguous_format:
        in_memory = [(math.prod(leading),) * 2 + (0,), *axes]
    else:
        batch, channels, *spatial = [(size, size, 0) for size in leading] + list(axes)
        in_memory = [batch, *spatial, channels]
    fields = chain((1, 1, 0) * (_AXES - len(in_memory)), *in_memory)
    _resample(input.dtype, input.data_ptr(), output.data_ptr(), adjoint, *rule, _FUSED, *fields)
    return output

import math
import struct
from functools import lru_cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from .._layout import output_format
from .._sampling import Axis, Rule, output_shape
from .core import kernel

_AXES = 5
_CPU = torch.device("cpu")
_resample = kernel("resample", "PP")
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


@lru_cache(maxsize=256)
def _plan(
    shape: torch.Size, layout: torch.memory_format, axes: tuple[Axis, ...], rule: Rule, adjoint: bool
) -> tuple[tuple[int, ...], bytes]:
    """The output's shape, and the end of the kernel's call: the rule, and the axes in memory order."""
    leading = shape[: -len(axes)]
    if layout is torch.contiguous_format:
        in_memory = [Axis(math.prod(leading), math.prod(leading)), *axes]
    else:
        batch, channels, *spatial = [Axis(size, size) for size in leading] + list(axes)
        in_memory = [batch, *spatial, channels]
    fields = chain(*[Axis(1, 1)] * (_AXES - len(in_memory)), *in_memory)
    return output_shape(shape, axes, adjoint), struct.pack("4q" + "qqd" * _AXES, adjoint, *rule, _FUSED, *fields)


def resample(input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    layout = output_format(input)
    shape, tail = _plan(input.shape, layout, axes, rule, adjoint)
    output = torch.empty(shape, dtype=input.dtype, device=_CPU, memory_format=layout)
    if 0 not in shape:
        input = input.contiguous(memory_format=layout)
        _resample(input.dtype, input.data_ptr(), output.data_ptr(), tail=tail)
    return output

import math
from ctypes import c_double, c_int64, c_void_p
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._layout import output_format
from .._native import structure
from .._sampling import Axis, Rule, output_shape
from .core import kernel

_AXES = 5
_CPU = torch.device("cpu")
_Rule = structure("Rule", linear=c_int64, coordinates=c_int64, fused=c_int64)
_AxisSpec = structure("AxisSpec", cells=c_int64, samples=c_int64, scale=c_double)
_resample = kernel("resample", input=c_void_p, output=c_void_p, adjoint=c_int64, rule=_Rule, axes=_AxisSpec * _AXES)
_place_samples = kernel("place_samples", rule=_Rule, axis=_AxisSpec, cells=c_void_p, fractions=c_void_p)

# torch's Linux builds fuse the multiply and subtract that place a half-pixel sample, and its Windows
# builds do not. That moves a few nearest samples to the next cell, such as number 20 of 41 from 2.
_probe = torch.arange(2, dtype=torch.float32, device="cpu").view(1, 1, 2)
_FUSED = bool(torch.nn.functional.interpolate(_probe, 41, mode="nearest-exact")[0, 0, 20])


def place_samples(axis: Axis, rule: Rule, dtype: torch.dtype = torch.float32) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's cell, and the weight of the cell after it."""
    cells, fractions = np.empty(axis.samples, np.int32), np.empty(axis.samples, np.float64)
    tables = {"cells": cells.ctypes.data, "fractions": fractions.ctypes.data}
    _place_samples(dtype, rule=_Rule(**rule._asdict(), fused=_FUSED), axis=_AxisSpec(**axis._asdict()), **tables)
    return cells, fractions


@lru_cache(maxsize=256)
def _plan(
    shape: torch.Size, layout: torch.memory_format, axes: tuple[Axis, ...], rule: Rule, adjoint: bool
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The output's shape, and the end of the kernel's call: the rule, and the axes in memory order."""
    leading = shape[: -len(axes)]
    if layout is torch.contiguous_format:
        in_memory = [Axis(math.prod(leading), math.prod(leading)), *axes]
    else:
        batch, channels, *spatial = [Axis(size, size) for size in leading] + list(axes)
        in_memory = [batch, *spatial, channels]
    specs = (_AxisSpec * _AXES)(*(_AxisSpec(**axis._asdict()) for axis in ([Axis(1, 1)] * _AXES + in_memory)[-_AXES:]))
    fields = {"adjoint": adjoint, "rule": _Rule(**rule._asdict(), fused=_FUSED), "axes": specs}
    return output_shape(shape, axes, adjoint), fields


def resample(input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    layout = output_format(input)
    shape, fields = _plan(input.shape, layout, axes, rule, adjoint)
    output = torch.empty(shape, dtype=input.dtype, device=_CPU, memory_format=layout)
    if 0 not in shape:
        input = input.contiguous(memory_format=layout)
        _resample(input.dtype, input=input.data_ptr(), output=output.data_ptr(), **fields)
    return output

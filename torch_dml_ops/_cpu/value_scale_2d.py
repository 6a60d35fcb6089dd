from array import array
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from .._layout import output_format, scaled_dtype
from .core import kernel

_value_scale = kernel(
    "value_scale_2d",
    **dict.fromkeys(("input", "output", "scales", "biases"), c_void_p),
    **dict.fromkeys(("outer", "channels", "inner", "inverse"), c_int64),
)


def _per_channel(values: Tensor | list[float], channels: int) -> array:
    listed = values if isinstance(values, list) else values.flatten().tolist()
    return array("d", listed * (channels // len(listed)))


def value_scale_2d(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float], inverse: bool) -> Tensor:
    layout = output_format(input)
    output = torch.empty_like(input, dtype=scaled_dtype(input.dtype), memory_format=layout)
    if not (size := output.numel()):
        return output
    input = input.contiguous(memory_format=layout)
    channels, height, width = input.shape[-3:]
    inner = height * width if layout is torch.contiguous_format else 1
    scales, biases = _per_channel(scale, channels), _per_channel(bias, channels)
    _value_scale(
        input.dtype,
        input=input.data_ptr(),
        output=output.data_ptr(),
        scales=scales.buffer_info()[0],
        biases=biases.buffer_info()[0],
        outer=size // (channels * inner),
        channels=channels,
        inner=inner,
        inverse=inverse,
    )
    return output

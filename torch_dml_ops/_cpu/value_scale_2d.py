from array import array
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from .._layout import scaled_output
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
    output = scaled_output(input, inverse)
    if not (size := output.numel()):
        return output
    if input.stride() != output.stride() and not (input.is_contiguous() and output.is_contiguous()):
        input = torch.empty_like(output, dtype=input.dtype).copy_(input)
    channels = input.shape[-3]
    inner = output.stride(-3) if channels > 1 else size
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

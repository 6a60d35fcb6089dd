from array import array

import torch
from torch import Tensor

from .._layout import output_format, scaled_dtype
from .core import kernel

_value_scale = kernel("value_scale_2d", "PP3q")


def value_scale_2d(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float]) -> Tensor:
    layout = output_format(input)
    output = torch.empty_like(input, dtype=scaled_dtype(input.dtype), memory_format=layout)
    if not output.numel():
        return output
    input = input.contiguous(memory_format=layout)
    channels, height, width = input.shape[-3:]
    inner = height * width if layout is torch.contiguous_format else 1
    numbers = array("d")
    for values in (scale, bias):
        listed = values if isinstance(values, list) else values.flatten().tolist()
        numbers.extend(listed * (channels // len(listed)))
    shape = input.numel() // (channels * inner), channels, inner
    _value_scale(input.dtype, input.data_ptr(), output.data_ptr(), *shape, tail=numbers.tobytes())
    return output

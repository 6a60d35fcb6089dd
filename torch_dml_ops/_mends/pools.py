"""torch-directml's `max_pool2d` ignores `ceil_mode`, which SSD's backbone uses, and is wrong with a dilation.

Its `avg_pool2d` counts the cells that `ceil_mode` adds as padding.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._originals import original, overload
from ._shared import through_cpu

Sizes = Sequence[int]
_WHY = "torch-directml is wrong with a dilation"


def _extended(input: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes) -> Tensor:
    """With as many more cells as make room for the last window of `ceil_mode`."""
    for axis, which in (-2, 0), (-1, -1):
        size, step, pad = input.shape[axis], (stride or kernel)[which], padding[which]
        room = size + 2 * pad - kernel[which]
        if (more := -room % step) and room + more < size + pad:  # a window must start before the padding
            shape = list(input.shape)
            shape[axis] = more
            input = torch.cat([input, input.new_full(shape, -math.inf)], axis)
    return input


def max_pool(
    input: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    ceil: bool = False,
) -> Any:
    if max(dilation) > 1:
        arguments = input, kernel, stride, padding, dilation, ceil
        return through_cpu(torch.ops.aten.max_pool2d_with_indices, *arguments, why=_WHY)
    input = _extended(input, kernel, stride, padding) if ceil and input.is_floating_point() else input
    return original("aten::max_pool2d_with_indices")(input, kernel, stride, padding, dilation)


def max_pool_backward(
    grad: Tensor, input: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool, at: Tensor
) -> Tensor:
    window = kernel, stride, padding, dilation
    if max(dilation) > 1:
        return through_cpu(torch.ops.aten.max_pool2d_with_indices_backward, grad, input, *window, ceil, at, why=_WHY)
    extended = _extended(input, kernel, stride, padding) if ceil else input
    result = original("aten::max_pool2d_with_indices_backward")(grad, extended, *window, False, at)
    return result[..., : input.shape[-2], : input.shape[-1]].contiguous()


def _averaged(
    name: str,
    tensors: Sequence[Tensor],
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0, 0),
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    count_padding = count_padding and any(padding)
    arguments = *tensors, kernel, stride, padding, ceil, count_padding, divisor
    if divisor is not None or (ceil and count_padding):
        why = "torch-directml has no divisor_override, and miscounts padding under ceil_mode"
        return through_cpu(overload(name), *arguments, why=why)
    return original(name)(*arguments)


KERNELS = {
    "aten::max_pool2d_with_indices": max_pool,
    "aten::max_pool2d_with_indices_backward": max_pool_backward,
    "aten::avg_pool2d": lambda input, *args: _averaged("aten::avg_pool2d", [input], *args),
    "aten::avg_pool2d_backward": lambda grad, input, *args: _averaged(
        "aten::avg_pool2d_backward", [grad, input], *args
    ),
}

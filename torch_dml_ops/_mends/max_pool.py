"""torch-directml's `max_pool2d` ignores `ceil_mode`, which SSD's backbone uses, and is wrong with a dilation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._originals import original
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


KERNELS = {"aten::max_pool2d_with_indices": max_pool, "aten::max_pool2d_with_indices_backward": max_pool_backward}

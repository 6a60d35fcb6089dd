"""torchvision's deform_conv2d on our kernels, for patch(). Errors are RuntimeErrors, as torchvision's are."""

from typing import Any

import torch
from torch import Tensor

from .. import _cpu, _directml
from .._ops.operator import FLOATS
from .._planning.deformable import Convolution, Side

_LONGEST_SIDE = 2**24  # float32 counts no further
_MOST_CELLS = 2**31 - 1  # in a plane: indices are int32


def _error(message: str) -> RuntimeError:
    return RuntimeError(f"torchvision::deform_conv2d: {message}")


def _side(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Side:
    for name, value, least in ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1):
        if not least <= value <= _LONGEST_SIDE:
            raise _error(f"{name} must be {least} to 2^24, not {value}")
    span = dilation * (kernel - 1) + 1
    if max(size, span) > _LONGEST_SIDE:
        raise _error(f"a side of input, or of weight with its dilation, may have 2^24 cells, not {max(size, span)}")
    output = int((size + 2 * padding - span) / stride) + 1  # rounded towards 0, as in torchvision
    if output < 1:
        raise _error(f"weight spans {span} cells, but input has only {size + 2 * padding} with its padding")
    return Side(size, output, kernel, stride, padding, dilation)


def _checked(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor, sizes: tuple[int, ...]
) -> Convolution:
    if input.dtype not in FLOATS:
        raise _error(f"input must have one of the dtypes {list(FLOATS)}, not {input.dtype}")
    for name, tensor in {"input": input, "weight": weight, "offset": offset, "mask": mask, "bias": bias}.items():
        if tensor is None:
            continue
        if tensor.device != input.device or (name != "bias" and tensor.dtype != input.dtype):
            raise _error(f"{name} is {tensor.dtype} on {tensor.device}, but input is {input.dtype} on {input.device}")
        if name != "bias" and tensor.ndim != 4:
            raise _error(f"{name} must have 4 dimensions, not shape {list(tensor.shape)}")
    (images, channels, height, width), (groups, offset_groups) = input.shape, sizes[6:]
    if groups < 1 or len(weight) % groups or weight.shape[1] * groups != channels or 0 in weight.shape[2:]:
        raise _error(f"weight has shape {list(weight.shape)}, but input has {channels} channels in {groups} groups")
    if offset_groups < 1 or channels % offset_groups:
        raise _error(f"offset has {offset_groups} groups, which do not divide the {channels} channels of input")
    if height * width > _MOST_CELLS:
        raise _error(f"a plane of input may have {_MOST_CELLS} cells, not {height} x {width}")
    if bias.numel() != len(weight):
        raise _error(f"bias must have {len(weight)} elements, not shape {list(bias.shape)}")
    y, x = _side(height, weight.shape[2], *sizes[0:6:2]), _side(width, weight.shape[3], *sizes[1:6:2])
    for name, tensor, numbers in ("offset", offset, 2), ("mask", mask, 1):
        shape = [images, offset_groups * y.kernel * x.kernel * numbers, y.output, x.output]
        if tensor is not None and list(tensor.shape) != shape:
            raise _error(f"{name} must have shape {shape}, not {list(tensor.shape)}")
    return Convolution(y, x, groups, offset_groups)


def deform_conv2d(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    """The rest are the strides, paddings and dilations for y and x, the groups, the offset groups, and use_mask."""
    tensors = input, weight, offset, mask if rest[-1] else None
    conv, bias = _checked(*tensors, bias, rest[:-1]), bias.reshape(-1)
    if not (input.numel() and weight.numel()):
        return input.new_zeros(len(input), len(weight), *offset.shape[2:]) + bias[:, None, None]
    output = (_cpu if input.is_cpu else _directml).deform_conv2d(*tensors, bias, conv)
    return output.to(torch.promote_types(input.dtype, bias.dtype))


def deform_conv2d_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    tensors = input, weight, offset, mask if rest[-1] else None
    conv = _checked(*tensors, bias, rest[:-1])
    if list(grad.shape) != (shape := [len(input), len(weight), *offset.shape[2:]]) or grad.device != input.device:
        raise _error(f"grad must have shape {shape} on {input.device}, not {list(grad.shape)} on {grad.device}")
    found: Any = [None] * 4
    if input.numel() and weight.numel():
        found = (_cpu if input.is_cpu else _directml).deform_conv2d_backward(grad, *tensors, conv)
    pairs = zip(found, (input, weight, offset, mask), strict=True)
    grads = [like.new_zeros(like.shape) if each is None else each for each, like in pairs]
    return *grads, grad.sum((0, 2, 3)).to(bias.dtype).view(bias.shape)

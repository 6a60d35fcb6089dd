"""torch-directml's convolutions misread a strided bias, and their backward a strided weight. A transposed one misplaces
its `output_padding`, so here it runs with no padding, and its output is cut to size.
"""

from typing import Any

import torch
from torch import Tensor

from .._originals import original

_FORWARD, _BACKWARD = "aten::convolution_overrideable", "aten::convolution_backward_overrideable"


def _unpadded(*geometry: Any) -> tuple[tuple[Any, ...], list[int]]:
    """The geometry without either padding, and the cells that they take from each side, as `pad` orders them."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    pairs, none = zip(padding[::-1], output_padding[::-1], strict=True), [0] * len(padding)
    return (stride, none, dilation, transposed, none, groups), [n for cut, more in pairs for n in (cut, cut - more)]


def _has_output_padding(*geometry: Any) -> bool:
    *_, transposed, output_padding, _ = geometry
    return transposed and any(output_padding)


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if not _has_output_padding(*geometry):
        return original(_FORWARD)(input, weight, None if bias is None else bias.contiguous(), *geometry)
    geometry, cut = _unpadded(*geometry)
    output = torch.constant_pad_nd(original(_FORWARD)(input, weight, None, *geometry), [-cells for cells in cut])
    return output if bias is None else output + bias.reshape(-1, *[1] * (input.dim() - 2))


def _backward(grad: Tensor, input: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    *geometry, wanted = args
    if not _has_output_padding(*geometry):
        return original(_BACKWARD)(grad, input, weight.contiguous(), *geometry, wanted)
    unpadded, cut = _unpadded(*geometry)
    of_input, of_weight, _ = _backward(torch.constant_pad_nd(grad, cut), input, weight, *unpadded, wanted)
    return of_input, of_weight, grad.sum((0, *range(2, grad.dim()))) if wanted[2] else None


KERNELS = {_FORWARD: _forward, _BACKWARD: _backward}

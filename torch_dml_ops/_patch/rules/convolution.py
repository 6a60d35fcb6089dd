"""Convolutions. torch has checked their shapes, and has given a second axis to those along one."""

from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..envelope import Envelope
from ..repairs import contiguous, in_float32
from ..rule import GENERIC, Rule
from ..tensors import require

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]


def _is_plain(call: Call) -> bool:
    """images, and no transposition."""
    return call.input.dim() == 4 and not call.transposed and not any(call.output_padding)


def _untransposed(input: Tensor, geometry: tuple[Any, ...]) -> tuple[Any, ...]:
    """The geometry of the convolution whose input's gradient a transposed one computes."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    require(input.dim() == 4, "DirectML convolves only along one or two axes")
    require(input.is_floating_point(), "DirectML convolves only floats")
    require(transposed and all(more < step for more, step in zip(output_padding, stride, strict=True)))
    return stride, padding, dilation, False, [0, 0], groups


def _transposed(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    plain = _untransposed(input, geometry)
    stride, padding, dilation, _, more, groups = geometry
    axes = zip(input.shape[2:], weight.shape[2:], stride, padding, dilation, more, strict=True)
    sizes = [(n - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1 for n, taps, step, pad, gap, extra in axes]
    like = input.new_empty(len(input), weight.shape[1] * groups, *sizes)
    output = aten.convolution_backward(input, like, weight, None, *plain, [True, False, False])[0]
    return output if bias is None else output.add_(bias.reshape(-1, 1, 1))


def _transposed_backward(grad: Tensor, input: Tensor, weight: Tensor, *args: Any) -> Gradients:
    *geometry, wanted = args
    plain = _untransposed(input, tuple(geometry))
    return (
        aten.convolution(grad, weight, None, *plain) if wanted[0] else None,
        aten.convolution_backward(input, grad, weight, None, *plain, [False, True, False])[1] if wanted[1] else None,
        grad.sum((0, 2, 3)) if wanted[2] else None,
    )


def _backward_on_cpu(grad: Tensor, input: Tensor, weight: Tensor, *args: Any) -> Gradients:
    return aten.convolution_backward(grad, input, weight, [grad.shape[1]], *args)


_PLAIN = Envelope(strided=["input", "grad_output"], when=_is_plain)
_WHY = "Misreads strides, misplaces `output_padding`, and raises on a grouped transposition or three axes"

RULES = [
    Rule(
        aten.convolution_overrideable.default,
        stock=_PLAIN,
        repairs=[contiguous, in_float32],
        instead=_transposed,
        keeps_format=True,
        on_cpu=aten.convolution,
        why=_WHY,
    ),
    Rule(
        aten.convolution_backward_overrideable.default,
        stock=_PLAIN,
        repairs=[contiguous, in_float32],
        instead=_transposed_backward,
        on_cpu=_backward_on_cpu,
        why=_WHY,
    ),
    Rule(
        [aten.convolution_overrideable.out, aten.convolution_backward_overrideable.out],
        borrowed=GENERIC,
        why="The form without `out` does the work",
    ),
]

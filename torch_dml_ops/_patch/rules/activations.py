"""The activations of torch.nn, and their derivatives."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.elementwise import Operation
from ..call import Call
from ..envelope import FLOAT32, Envelope
from ..repairs import contiguous, flatten, in_float32, merge_axes
from ..rule import GENERIC, Rule, decomposed
from ..tensors import require
from .elementwise import UNARY, apply, clamp

aten = torch.ops.aten


def _threshold(input: Tensor, threshold: float = 0, value: float = 0, *, out: Tensor | None = None) -> Tensor:
    require(input.dtype is not torch.bool and (out is None or out.dtype is input.dtype))
    return apply(Operation.THRESHOLD, input.dtype, input, threshold, value, out=out)


def _threshold_backward(grad: Tensor, input: Tensor, threshold: float, *, grad_input: Tensor) -> Tensor:
    return apply(Operation.GATE, torch.result_type(grad, input), input, threshold, grad, out=grad_input)


def _hardsigmoid(input: Tensor, *, out: Tensor) -> Tensor:
    require(input.is_floating_point() and out.dtype is input.dtype)
    return apply(Operation.HARDSIGMOID, input.dtype, input, out=out)


def _hardtanh(input: Tensor, low: float = -1, high: float = 1, *, out: Tensor | None = None) -> Tensor:
    require(input.is_floating_point() and (out is None or out.dtype is input.dtype), "it has a route only for floats")
    require(low <= high)
    return clamp(input, low, high, out=out)


def _hardswish(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    require(input.is_floating_point() and (out is None or out.dtype is input.dtype))
    return torch.mul(input, aten.hardsigmoid(input), out=out)


def _between(low: float, high: float, input: Tensor, grad: Tensor) -> Tensor:
    """The gradient where the input is strictly between the bounds, and otherwise 0."""
    require(input.is_floating_point() and grad.dtype is input.dtype)
    above = apply(Operation.GATE, input.dtype, input, low, grad, out=None)
    return apply(Operation.GATE, input.dtype, high, input, above, out=above)


def _hardtanh_backward(grad: Tensor, input: Tensor, low: float, high: float) -> Tensor:
    return _between(low, high, input, grad)


def _hardsigmoid_backward(grad: Tensor, input: Tensor) -> Tensor:
    return _between(-3, 3, input, grad).masked_fill_(input.isnan(), 0).div_(6)


def _hardswish_backward(grad: Tensor, input: Tensor) -> Tensor:
    require(input.is_floating_point())
    x = input.float()
    return (grad * torch.where(x >= 3, 1, x / 3 + 0.5)).masked_fill_(x < -3, 0).to(input.dtype)


def _leaky_relu_backward(grad: Tensor, input: Tensor, slope: float, is_result: bool) -> Tensor:
    require(input.is_floating_point() and (slope >= 0 or not is_result))
    return torch.where(input > 0, grad, grad * slope)


def _shrink_backward(grad: Tensor, input: Tensor, limit: float) -> Tensor:
    return grad.masked_fill(input.abs() <= limit, 0)


def _rrelu(
    input: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    require(not training, "the CPU's generator needs to know which inputs are negative")
    return aten.leaky_relu(input, (low + high) / 2)


def _logit_backward(grad: Tensor, input: Tensor, eps: float | None = None) -> Tensor:
    x, is_clamped = input.float(), eps is not None and eps >= 0
    low = eps if eps is not None and is_clamped else 0
    return (grad / (x * (1 - x))).masked_fill_((x < low) | (x > 1 - low), 0 if is_clamped else math.nan).to(input.dtype)


def _log_softmax(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    require(input.is_floating_point() and input.numel() and not half_to_float)
    shifted = input.float() - input.amax(dim, True)
    return (shifted - shifted.exp().sum(dim, True).log()).to(input.dtype)


def _log_sigmoid(input: Tensor) -> tuple[Tensor, Tensor]:
    require(input.is_floating_point())
    x = input.float()
    tail = (-x.abs()).exp()
    return (x.clamp(max=0) - tail.log1p()).to(input.dtype), tail.to(input.dtype)


def _log_sigmoid_backward(grad: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    return grad * (-input).sigmoid()


def _same_shapes(call: Call) -> tuple[int, ...] | None:
    shapes = {each.shape for each in call.inputs().values()}
    return shapes.pop() if len(shapes) == 1 else None


def _is_along_an_axis(call: Call) -> bool:
    """a `dim` that exists."""
    return -call.self.dim() <= call.dim < call.self.dim() and not call.half_to_float


def _has_plain_options(call: Call) -> bool:
    """finite options that torch accepts."""
    options = [value for value in call.arguments.values() if isinstance(value, (int, float))]
    return all(abs(value) <= 1e4 for value in options) and call.arguments.get("approximate", "none") in ("none", "tanh")


_POINTWISE = Envelope(in_place=True, shape=_same_shapes, when=_has_plain_options)
_IN_FLOAT32 = Envelope(FLOAT32, shape=_same_shapes, when=_has_plain_options)
_SOFTMAX = Envelope(axes=range(1, 6), strided=["self"], shape=_same_shapes, when=_is_along_an_axis)
_STRIDES = "Takes a strided tensor for a contiguous one"

RULES = [
    Rule(
        [aten.relu.default, aten.relu_.default, aten.relu.out, aten.threshold.out],
        instead=_threshold,
        why="Turns NaN into 0",
    ),
    Rule(aten.threshold_backward.grad_input, instead=_threshold_backward, why=_STRIDES),
    Rule(aten.hardsigmoid.out, instead=_hardsigmoid, why="Turns NaN into 0"),
    Rule(
        [aten.hardtanh.default, aten.hardtanh_.default, aten.hardtanh.out],
        instead=_hardtanh,
        why="Takes six dispatches",
    ),
    Rule(
        [aten.hardswish.default, aten.hardswish_.default, aten.hardswish.out],
        stock=UNARY,
        instead=_hardswish,
        why="Aborts on six axes",
    ),
    Rule(aten.silu.out, stock=UNARY, repairs=[contiguous, flatten], why="Aborts on six axes"),
    Rule(aten.gelu.out, stock=replace(_POINTWISE, in_place=False), repairs=[contiguous, flatten], why=_STRIDES),
    Rule(
        aten.leaky_relu.out,
        stock=replace(_POINTWISE, may_overflow=True),
        repairs=[contiguous, in_float32, flatten],
        why=_STRIDES,
    ),
    Rule(
        [aten.gelu_backward.grad_input, aten.sigmoid_backward.grad_input, aten.tanh_backward.grad_input],
        stock=_IN_FLOAT32,
        repairs=[contiguous, in_float32, flatten],
        why=_STRIDES,
    ),
    Rule(aten.leaky_relu_backward.grad_input, instead=_leaky_relu_backward, why="Takes the other slope at 0"),
    Rule(aten.hardsigmoid_backward.grad_input, instead=_hardsigmoid_backward, why="Wrong at the corners"),
    Rule(aten.hardswish_backward.default, instead=_hardswish_backward, why=_STRIDES),
    Rule([aten.hardtanh_backward.default, aten.hardtanh_backward.grad_input], instead=_hardtanh_backward, why=_STRIDES),
    Rule([aten.softplus.out, aten.softplus_backward.grad_input], instead=decomposed, why="Ignores `threshold`"),
    Rule(aten.hardswish_backward.out, borrowed=GENERIC, why="The form without `out` does the work"),
    Rule([aten._prelu_kernel.default, aten._prelu_kernel_backward.default], instead=decomposed, why="Aborts on images"),
    Rule(aten._softmax.out, stock=_SOFTMAX, repairs=[contiguous, merge_axes], why="Ignores the strides of `out`"),
    Rule(aten._log_softmax.out, instead=_log_softmax, why="Loses NaN"),
    Rule(
        [aten._softmax_backward_data.out, aten._log_softmax_backward_data.out],
        instead=decomposed,
        why="It is a few products and a sum",
    ),
    Rule(
        [aten.log_sigmoid_forward.default, aten.log_sigmoid_forward.output], instead=_log_sigmoid, why="Has no kernel"
    ),
    Rule(
        [aten.hardshrink_backward.grad_input, aten.softshrink_backward.grad_input],
        instead=_shrink_backward,
        why="Has no kernel",
    ),
    Rule(aten.rrelu_with_noise.default, instead=_rrelu, why="Has no kernel"),
    Rule(aten.logit_backward.grad_input, instead=_logit_backward, why="Has no kernel"),
    Rule(aten.log_sigmoid_backward.default, instead=_log_sigmoid_backward, why="Has no kernel"),
    Rule(
        [
            *(aten.elu.out, aten.elu_backward.grad_input, aten.mish.out),
            *(aten.glu.out, aten.glu_backward.default, aten.hardshrink.out, aten.softshrink.out),
            aten.silu_backward.grad_input,
        ],
        instead=decomposed,
        why="Has no kernel",
    ),
]

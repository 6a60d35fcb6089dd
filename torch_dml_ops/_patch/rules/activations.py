"""The activations of torch.nn, and their derivatives."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.elementwise import Operand
from ..._directml.aten.rows import softmax
from ..call import Call
from ..envelope import FLOATS, Envelope
from ..rule import GENERIC, Repeated, Rule, decomposed
from ..tensors import apart_from, as_lines, axis_of, in_place, is_differentiated, prepared, require
from .elementwise import apply

aten = torch.ops.aten


def _threshold(input: Tensor, threshold: float = 0, value: float = 0, *, out: Tensor | None = None) -> Tensor:
    require(input.dtype is not torch.bool and (out is None or out.dtype is input.dtype))
    return apply("threshold", input.dtype, input, threshold, value, out=out)


def _of_floats(operation: str, *operands: Operand, out: Tensor | None = None) -> Tensor:
    """Its options keep their digits beside float16."""
    dtype = reduce(torch.promote_types, [each.dtype for each in operands if isinstance(each, Tensor)])
    require(dtype.is_floating_point and (out is None or out.dtype is dtype), "it has a route only for floats")
    return apply(operation, torch.float32, *operands, out=out, gives=dtype)


def _hardtanh(input: Tensor, low: float = -1, high: float = 1, *, out: Tensor | None = None) -> Tensor:
    require(low <= high)
    return _of_floats("clamp", input, low, high, out=out)


def _gelu(suffix: str, *tensors: Tensor, approximate: str = "none", out: Tensor) -> Tensor:
    require(approximate in ("none", "tanh"))
    return _of_floats(("gelu" if approximate == "none" else "gelu_tanh") + suffix, *tensors, out=out)


def _leaky_relu(input: Tensor, slope: float = 0.01, *, out: Tensor) -> Tensor:
    return _of_floats("leaky_relu", input, slope, out=out)


def _leaky_relu_backward(grad: Tensor, input: Tensor, slope: float, is_result: bool, *, out: Tensor) -> Tensor:
    require(slope >= 0 or not is_result)
    return _of_floats("leaky_relu_backward", grad, input, slope, out=out)


def _silu_backward(grad: Tensor, input: Tensor) -> Tensor:
    """Above autograd, where torch would build it from five operators."""
    if is_differentiated(grad, input) or input.dtype not in FLOATS:
        return aten.silu_backward.default.decompose(grad, input)
    return _of_floats("silu_backward", grad, input)


def _mish_backward(grad: Tensor, input: Tensor) -> Tensor:
    """Likewise, and each of those would round to float16."""
    wide = torch.promote_types(input.dtype, torch.float32)
    return aten.mish_backward.default.decompose(grad.to(wide), input.to(wide)).to(input.dtype)


def _shrink_backward(grad: Tensor, input: Tensor, limit: float) -> Tensor:
    return grad.masked_fill(input.abs() <= limit, 0)


def _rrelu(
    input: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    require(not training, "the CPU's generator needs to know which inputs are negative")
    return aten.leaky_relu(input.contiguous(), (low + high) / 2)


def _logit_backward(grad: Tensor, input: Tensor, eps: float | None = None) -> Tensor:
    x, is_clamped = input.float(), eps is not None and eps >= 0
    low = eps if eps is not None and is_clamped else 0
    return (grad / (x * (1 - x))).masked_fill_((x < low) | (x > 1 - low), 0 if is_clamped else math.nan).to(input.dtype)


def _along(task: str, dim: int, out: Tensor, *tensors: Tensor) -> Tensor:
    first = tensors[0]
    require(first.is_floating_point() and all((x.dtype, x.shape) == (first.dtype, first.shape) for x in tensors))
    out, axis = prepared(out, first, first.shape, first.dtype), axis_of(first, dim)
    if not out.numel():
        return out
    plain = [apart_from(out, each.contiguous()) for each in tensors]
    return in_place(out, lambda target: softmax(target, as_lines(plain[0], axis)[1], task, *plain))


def _softmax(task: str, input: Tensor, dim: int, half_to_float: bool, *, out: Tensor) -> Tensor:
    require(not half_to_float)
    return _along(task, dim, out, input)


def _softmax_backward(task: str, grad: Tensor, result: Tensor, dim: int, dtype: Any, *, out: Tensor) -> Tensor:
    return _along(task, dim, out, grad, result)


def _log_sigmoid(input: Tensor) -> tuple[Tensor, Tensor]:
    require(input.is_floating_point())
    x = input.float().contiguous()
    tail = (-x.abs()).exp()
    return (x.clamp(max=0) - tail.log1p()).to(input.dtype), tail.to(input.dtype)


def _log_sigmoid_backward(grad: Tensor, input: Tensor, buffer: Tensor) -> Tensor:
    return grad * (-input).sigmoid()


def _same_shapes(call: Call) -> tuple[int, ...] | None:
    shapes = {each.shape for each in call.inputs().values()}
    return shapes.pop() if len(shapes) == 1 else None


def _is_exact(call: Call) -> bool:
    """no approximation."""
    return call.approximate == "none"


_ONE_DISPATCH = "Takes several dispatches"
_STRIDES = "Takes a strided tensor for a contiguous one"


def _function(ops: Any, operation: str, why: str, **fields: Any) -> Rule:
    return Repeated(ops, instead=partial(_of_floats, operation), why=why, **fields)


RULES = [
    Repeated(
        [aten.relu.default, aten.relu_.default, aten.relu.out, aten.threshold.out],
        instead=_threshold,
        why="Turns NaN into 0",
    ),
    Repeated([aten.hardtanh.default, aten.hardtanh_.default, aten.hardtanh.out], instead=_hardtanh, why=_ONE_DISPATCH),
    Repeated(aten.leaky_relu.out, instead=_leaky_relu, why=f"Compiles a kernel for each slope. {_STRIDES}"),
    Repeated(
        aten.gelu.out,
        stock=Envelope(strided=["self"], shape=_same_shapes, when=_is_exact),
        instead=partial(_gelu, ""),
        why=_STRIDES,
    ),
    _function(aten.hardsigmoid.out, "hardsigmoid", "Turns NaN into 0"),
    _function(
        [aten.hardswish.default, aten.hardswish_.default, aten.hardswish.out],
        "hardswish",
        "Aborts on six axes, and costs the software device three times as much",
    ),
    _function(aten.silu.out, "silu", _ONE_DISPATCH),
    _function(aten.threshold_backward.grad_input, "threshold_backward", _STRIDES),
    _function([aten.hardtanh_backward.default, aten.hardtanh_backward.grad_input], "hardtanh_backward", _STRIDES),
    _function(aten.hardsigmoid_backward.grad_input, "hardsigmoid_backward", "Wrong at the corners"),
    _function(aten.hardswish_backward.default, "hardswish_backward", _STRIDES),
    _function(aten.sigmoid_backward.grad_input, "sigmoid_backward", _ONE_DISPATCH),
    _function(aten.tanh_backward.grad_input, "tanh_backward", _ONE_DISPATCH),
    _function(aten.silu_backward.grad_input, "silu_backward", "Has no kernel"),
    Repeated(aten.silu_backward.default, instead=_silu_backward, takes_float64=True, why=_ONE_DISPATCH),
    Rule(aten.mish_backward.default, instead=_mish_backward, takes_float64=True, why="Rounds each step to float16"),
    Repeated(aten.gelu_backward.grad_input, instead=partial(_gelu, "_backward"), why=_ONE_DISPATCH),
    Repeated(aten.leaky_relu_backward.grad_input, instead=_leaky_relu_backward, why="Takes the other slope at 0"),
    Rule([aten.softplus.out, aten.softplus_backward.grad_input], instead=decomposed, why="Ignores `threshold`"),
    Rule(aten.hardswish_backward.out, borrowed=GENERIC, why="The form without `out` does the work"),
    Rule([aten._prelu_kernel.default, aten._prelu_kernel_backward.default], instead=decomposed, why="Aborts on images"),
    Repeated(aten._softmax.out, instead=partial(_softmax, "softmax"), why=f"{_ONE_DISPATCH}, and sums in float16"),
    Repeated(aten._log_softmax.out, instead=partial(_softmax, "log_softmax"), why="Loses NaN"),
    *(
        Repeated(op, instead=partial(_softmax_backward, task), why=_ONE_DISPATCH)
        for op, task in (
            (aten._softmax_backward_data.out, "softmax_backward"),
            (aten._log_softmax_backward_data.out, "log_softmax_backward"),
        )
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
        ],
        instead=decomposed,
        why="Has no kernel",
    ),
]

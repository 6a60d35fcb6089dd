"""What each elementwise operation gives, as torch's CPU kernels have it. The probes hold the shaders against this."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Operation(NamedTuple):
    operands: int  # the first arguments, which may be tensors
    on_cpu: Callable[..., Tensor]
    options: tuple[Any, ...] = ()  # the numbers that follow them, as a probe gives them


def _rank(a: Tensor) -> Tensor:
    """An int32 that is ordered as the float is, with NaN last."""
    return torch.where(a.isnan(), 0x7FC00000, a.abs().view(torch.int32) * a.sign().int())


def _smooth_l1_backward(a: Tensor, b: Tensor, grad: Tensor, beta: float, share: float) -> Tensor:
    return ((a - b) / beta).clamp(-1, 1) * share * grad


def _standardised(a: Tensor, b: Tensor | None, record: Tensor) -> Tensor:
    mean, scale, shift, slope = record.as_strided([4], [1])
    return (a - mean) * scale + shift if b is None else a * scale + shift + (b - mean) * slope


_UNARY = "abs rsqrt log1p expm1 sinh tanh asinh atanh erf erfc sin cos tan asin acos acosh"
_BINARY = "maximum minimum multiply divide atan2 floor_divide fmod remainder less"
OPERATIONS = {
    **{name: Operation(1, getattr(torch, name)) for name in _UNARY.split()},
    **{name: Operation(2, getattr(torch, name)) for name in _BINARY.split()},
    **{name: Operation(1, getattr(aten, name)) for name in ("sigmoid", "hardsigmoid", "hardswish", "silu", "gelu")},
    **{
        f"{name}_backward": Operation(2, getattr(aten, f"{name}_backward"))
        for name in ("hardsigmoid", "hardswish", "silu", "gelu", "sigmoid", "tanh")
    },
    "move": Operation(1, torch.clone),  # bit for bit
    "cast": Operation(1, torch.clone),
    "rank": Operation(1, _rank),
    "signum": Operation(1, torch.sign),
    "where": Operation(3, lambda a, b, c: a.where(c.bool(), b)),
    "and": Operation(2, torch.bitwise_and),
    "or": Operation(2, torch.bitwise_or),
    "xor": Operation(2, torch.bitwise_xor),
    "equal": Operation(2, torch.eq),
    "unequal": Operation(2, torch.ne),
    "at_most": Operation(2, torch.le),
    "add": Operation(2, lambda a, b, alpha: a + alpha * b, (3,)),
    "subtract": Operation(2, lambda a, b, alpha: a - alpha * b, (3,)),
    "trunc_divide": Operation(2, partial(torch.div, rounding_mode="trunc")),
    "power": Operation(2, torch.pow),
    "add_product": Operation(3, lambda a, b, c, value: a + value * b * c, (0.5,)),
    "add_quotient": Operation(3, lambda a, b, c, value: a + value * b / c, (0.5,)),
    "lerp": Operation(3, torch.lerp),
    "clamp": Operation(1, torch.clamp, (0, 1)),
    "hardtanh_backward": Operation(2, aten.hardtanh_backward, (0, 1)),
    "threshold": Operation(1, torch.threshold, (0, 2)),
    "threshold_backward": Operation(2, aten.threshold_backward, (0.25,)),
    "leaky_relu": Operation(1, F.leaky_relu, (0.25,)),
    "leaky_relu_backward": Operation(2, lambda *args: aten.leaky_relu_backward(*args, False), (0.25,)),
    "gelu_tanh": Operation(1, partial(F.gelu, approximate="tanh")),
    "gelu_tanh_backward": Operation(2, partial(aten.gelu_backward, approximate="tanh")),
    "dropout": Operation(3, lambda a, _, kept, scale: a * kept * scale, (1.5,)),
    "smooth_l1": Operation(2, lambda a, b, beta: aten.smooth_l1_loss(a, b, 0, beta), (0.5,)),
    "smooth_l1_backward": Operation(3, _smooth_l1_backward, (0.5, 0.25)),
    "logit_loss": Operation(3, lambda a, b, gain: aten.binary_cross_entropy_with_logits(a, b, None, gain, 0)),
    "standardise": Operation(3, lambda a, _, record: _standardised(a, None, record)),
    "standardise_backward": Operation(3, _standardised),
}

"""Pooling by windows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.max_pool import Window, max_pool, max_pool_backward
from ..call import Call
from ..envelope import FLOATS, Envelope
from ..repairs import contiguous, in_float32
from ..rule import Repeated, Rule, without_out
from ..tensors import is_differentiated, require, required

aten = torch.ops.aten
Sizes = Sequence[int]


def _window(
    input: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil: bool = False
) -> tuple[Window, tuple[int, ...]] | None:
    """The window and the output's shape, if torch accepts the arguments."""
    options = kernel, stride or kernel, padding, dilation
    if input.dim() not in (3, 4) or not input.numel() or any(len(each) not in (1, 2) for each in options):
        return None
    shape = list(input.shape)
    for axis, which in (-2, 0), (-1, -1):
        taps, step, pad, gap = (each[which] for each in options)
        if min(taps, step, gap) < 1 or not 0 <= pad <= taps // 2:
            return None
        count = (shape[axis] + 2 * pad - gap * (taps - 1) - 1 + (step - 1) * ceil) // step + 1
        shape[axis] = count - (ceil and (count - 1) * step >= shape[axis] + pad)  # it must start before the padding
    return (tuple(each[which] for each in options for which in (0, -1)), tuple(shape)) if min(shape) > 0 else None


def _max_pool(input: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    window, pooled = required(_window(input, *options))
    require(input.dtype is not torch.bool)
    return max_pool(input, pooled, window)


def _max_pool_values(input: Tensor, *options: Any) -> Tensor:
    """Above autograd, where torch would always make the indices."""
    if is_differentiated(input) or input.dtype not in FLOATS or not (plan := _window(input, *options)):
        return aten.max_pool2d_with_indices(input, *options)[0]
    return max_pool(input, plan[1], plan[0], False)[0]


def _max_pool_backward(grad: Tensor, input: Tensor, *args: Any) -> Tensor:
    *options, indices = args
    window, pooled = required(_window(input, *options))
    require(grad.shape == indices.shape == pooled and grad.is_floating_point() and indices.dtype is torch.int64)
    return max_pool_backward(grad, indices, input.shape, window)


def _adaptive_max_pool(input: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    even = len(size) == 2 <= input.dim() and all(
        n > 0 and not old % n for old, n in zip(input.shape[-2:], size, strict=True)
    )
    require(even, "its windows differ in size")
    return _max_pool(input, [old // new for old, new in zip(input.shape[-2:], size, strict=True)])


def _adaptive_max_pool_backward(grad: Tensor, input: Tensor, indices: Tensor) -> Tensor:
    require(grad.shape == indices.shape and grad.dim() == input.dim() >= 3)
    sums = torch.zeros_like(input, memory_format=torch.contiguous_format).flatten(-2)
    return sums.scatter_add_(-1, indices.flatten(-2), grad.flatten(-2)).view(input.shape)


def _has_plain_windows(call: Call) -> bool:
    """a batch, two numbers for each given option, no `divisor_override`, and no counted padding under `ceil_mode`."""
    plan = _window(call.self, call.kernel_size, call.stride, call.padding, ceil=call.ceil_mode)
    return (
        plan is not None
        and all(len(each) == 2 for each in (call.kernel_size, call.stride or call.kernel_size, call.padding))
        and call.divisor_override is None
        and not (call.ceil_mode and call.count_include_pad)
        and ("grad_output" not in call.arguments or call.grad_output.shape == plan[1])
    )


def _plain_windows(call: Call) -> Call:
    """Spells out the options, and counts no padding where there is none."""
    options = {"kernel_size": call.kernel_size, "stride": call.stride or call.kernel_size, "padding": call.padding}
    pairs = {name: each * 2 if len(each) == 1 else each for name, each in options.items()}
    return call.replace(pairs | {"count_include_pad": call.count_include_pad and any(call.padding)})


def _unbatched_average(*args: Any) -> Tensor:
    require(args[0].dim() == 3, "torch-directml has no divisor_override, and miscounts padding under ceil_mode")
    op = aten.avg_pool2d_backward if isinstance(args[1], Tensor) else aten.avg_pool2d
    return op(*(each[None] if isinstance(each, Tensor) else each for each in args))[0]


RULES = [
    Repeated(
        aten.max_pool2d.default,
        instead=_max_pool_values,
        takes_float64=True,
        keeps_format=True,
        why="Always makes the indices",
    ),
    Rule(
        [aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices.out],
        instead=_max_pool,
        keeps_format=True,
        why="Ignores NaN and `ceil_mode`, and gives wrong indices",
    ),
    Repeated(
        [aten.max_pool2d_with_indices_backward.default, aten.max_pool2d_with_indices_backward.grad_input],
        instead=_max_pool_backward,
        keeps_format=True,
        why="Ignores `ceil_mode`, and is wrong with a dilation",
    ),
    Rule(aten.adaptive_max_pool2d.out, instead=_adaptive_max_pool, why="Has no kernel"),
    Rule(aten.adaptive_max_pool2d_backward.grad_input, instead=_adaptive_max_pool_backward, why="Has no kernel"),
    Rule(
        [aten.avg_pool2d.default, aten.avg_pool2d_backward.default],
        stock=Envelope(axes=range(4, 5), when=_has_plain_windows),
        repairs=[_plain_windows, contiguous, in_float32],
        instead=_unbatched_average,
        keeps_format=True,
        why="Counts the cells that `ceil_mode` adds as padding",
    ),
    Rule(aten.avg_pool2d.out, instead=without_out(aten.avg_pool2d), why="The form without `out` does the work"),
    Rule(
        aten.avg_pool2d_backward.grad_input,
        instead=without_out(aten.avg_pool2d_backward),
        why="The form without `out` does the work",
    ),
    Rule(
        [
            *(aten.avg_pool3d.default, aten.avg_pool3d.out),
            *(aten.avg_pool3d_backward.default, aten.avg_pool3d_backward.grad_input),
        ],
        why="torch-directml's pooling along three axes has not been tried",
    ),
]

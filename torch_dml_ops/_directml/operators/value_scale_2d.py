"""VALUE_SCALE_2D where the values can be compiled in, and otherwise a shader."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _cpu
from ..._layout import scaled_dtype
from ..._portable.value_scale_2d import beside
from ..runtime import descriptors
from ..runtime.adapter import SHADER_DTYPES, Adapter, words_of
from ..runtime.bridge import Packed
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import or_through, output_like

Values = Tensor | list[float]
_INPUT, _OUTPUT, _SCALES, _BIASES = range(4)  # the tensors of a plan


def _describe(shape: tuple[int, ...], scale: float, *bias: float) -> Any:
    # The descriptor takes 1 or 3 channels. With one bias, any number of them can pass for images.
    *leading, height, width = shape
    planes = math.prod(leading)
    values = descriptors.tensor(torch.float32, (planes // len(bias), len(bias), height, width))
    return descriptors.ValueScale2d(
        InputTensor=values, OutputTensor=values, Scale=scale, ChannelCount=len(bias), Bias=descriptors.floats(bias)
    )


def _shader_steps(
    adapter: Adapter, shape: torch.Size, dtypes: tuple[torch.dtype, ...], scales: int, biases: int, inverse: bool
) -> list[Packed]:
    step = adapter.shader(
        "value_scale_2d",
        words_of(shape, dtypes[1]),
        input=_INPUT,
        output=_OUTPUT,
        scales=_SCALES,
        biases=_BIASES,
        count=shape.numel(),
        input_dtype=SHADER_DTYPES[dtypes[0]],
        output_dtype=SHADER_DTYPES[dtypes[1]],
        plane_size=shape[-2] * shape[-1],
        scale_count=scales,
        bias_count=biases,
        inverse=inverse,
    )
    return [step]


def _descriptor_steps(adapter: Adapter, *args: Any) -> list[Packed]:
    step = adapter.operator(_describe, args, [_INPUT], [_OUTPUT])
    return [step] if step else []


def by_shader(adapter: Adapter, input: Tensor, scale: Values, bias: Values, inverse: bool, output: Tensor) -> Tensor:
    scales, biases = beside(input, scale).contiguous(), beside(input, bias).contiguous()
    plan = adapter.plan(
        _shader_steps, input.shape, (input.dtype, output.dtype), scales.numel(), biases.numel(), inverse
    )
    plan(input, output, scales, biases)
    return output


@or_through(_cpu.value_scale_2d)
def value_scale_2d(adapter: Adapter, input: Tensor, scale: Values, bias: Values, inverse: bool) -> Tensor:
    shape, dtype = input.shape, input.dtype
    output = output_like(input, shape, scaled_dtype(dtype))
    if 0 in shape:
        return output
    input = input.contiguous()
    # In float16 the descriptor stops at the largest finite value, where the CPU overflows.
    if (
        isinstance(scale, list)
        and isinstance(bias, list)
        and len(bias) in (1, 3)
        and dtype is torch.float32
        and (plan := adapter.plan(_descriptor_steps, shape, *scale, *bias)).steps
    ):
        plan(input, output)
        return output
    return by_shader(adapter, input, scale, bias, inverse, output)


@probes("VALUE_SCALE_2D")
def _(adapter: Adapter) -> Iterator[Pair]:
    yield from value_scale_2d.both_ways(adapter, noise((2, 3, 5, 7)), [0.3], [1.0, -2.0, 0.5], False)


@probes("value_scale_2d")
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype, inverse in zip(SHADER_DTYPES, (True, False, False), strict=True):
        yield from value_scale_2d.both_ways(
            adapter, noise((2, 5, 3, 7), dtype), noise([5]) / 8 + 0.25, noise([1]), inverse
        )

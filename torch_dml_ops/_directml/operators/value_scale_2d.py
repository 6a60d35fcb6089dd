"""VALUE_SCALE_2D where the values can be compiled in, and otherwise a shader."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _cpu
from ..._layout import scaled_dtype, scaled_output
from ..._portable.value_scale_2d import beside
from ..runtime import descriptors, memory
from ..runtime.adapter import LANES, Adapter
from ..runtime.bridge import Packed
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import or_through, output_like

Values = Tensor | list[float]
_INPUT, _OUTPUT, _SCALES, _BIASES = range(4)  # the tensors of a plan
_WORDS, _FEW = 16, 4  # as in value_scale_2d.hlsl
_MOST_COMPILED = 16


class Planes(NamedTuple):
    """The output lies as [..., channels, size]. An `interleaved` input lies as [..., size, channels]."""

    channels: int
    size: int
    interleaved: bool = False


def _describe(shape: tuple[int, ...], scale: float, *bias: float) -> Any:
    # The descriptor takes 1 or 3 channels. With one bias, any number of them can pass for images.
    *leading, height, width = shape
    planes = math.prod(leading)
    values = descriptors.tensor(torch.float32, (planes // len(bias), len(bias), height, width))
    return descriptors.ValueScale2d(
        InputTensor=values, OutputTensor=values, Scale=scale, ChannelCount=len(bias), Bias=descriptors.floats(bias)
    )


def _shader_steps(
    adapter: Adapter, count: int, dtypes: tuple[torch.dtype, ...], planes: Planes, inverse: bool, *values: Any
) -> list[Packed]:
    """`values` are the scales and the biases: how many there are, and whether they are a plan's numbers."""
    fields: dict[str, Any] = {"count": count, "channels": planes.channels, "plane_size": planes.size}
    for name, plural, (length, are_few) in zip(("scale", "bias"), ("scales", "biases"), values, strict=True):
        fields |= {f"few_{plural}": [0] * _FEW, f"{plural}_are_few": are_few, f"{name}_step": length > 1}
    per_word = 4 // dtypes[1].itemsize
    per_group = LANES * _WORDS * per_word
    if planes.interleaved or planes.size >= per_group:
        groups = -(-(planes.size + planes.size % per_word) // per_group)
        threads = count // planes.size * groups * LANES
        strides = (1, planes.channels) if planes.interleaved else (planes.size, 1)
        fields |= {"WALK": "planes", "groups": groups, "channel_stride": strides[0], "pixel_stride": strides[1]}
    else:
        cycle = planes.channels * planes.size
        stride = math.lcm(cycle, per_word * (LANES if cycle < LANES else 1)) // per_word
        threads = -(-count // (stride * _WORDS * per_word)) * stride
        fields |= {"WALK": "cycles", "stride": stride}
    buffers = {"input": _INPUT, "output": _OUTPUT, "scales": _SCALES, "biases": _BIASES}
    variant = {"INPUT": dtypes[0], "OUTPUT": dtypes[1], "INVERSE": inverse}
    return [adapter.shader("value_scale_2d", threads, takes_numbers=True, **variant | buffers | fields)]


def _descriptor_steps(adapter: Adapter, *args: Any) -> list[Packed]:
    step = adapter.operator(_describe, args, [_INPUT], [_OUTPUT])
    return [step] if step else []


def _for_shader(input: Tensor, values: Values) -> tuple[tuple[int, bool], list[float], Tensor | None]:
    if isinstance(values, Tensor) and values.is_cpu:
        values = values.flatten().tolist()
    if isinstance(values, list) and len(values) <= _FEW:
        return (len(values), True), (values + [0] * _FEW)[:_FEW], None
    tensor = beside(input, values).contiguous()
    return (tensor.numel(), False), [0] * _FEW, tensor


def by_shader(
    adapter: Adapter, input: Tensor, scale: Values, bias: Values, inverse: bool, output: Tensor, planes: Planes
) -> Tensor:
    (scales, few_scales, scale_tensor), (biases, few_biases, bias_tensor) = (
        _for_shader(input, x) for x in (scale, bias)
    )
    plan = adapter.plan(_shader_steps, input.numel(), (input.dtype, output.dtype), planes, inverse, scales, biases)
    plan(input, output, scale_tensor, bias_tensor, numbers=few_scales + few_biases)
    return output


def _may_compile(adapter: Adapter, *numbers: float) -> bool:
    """A program has a few fixed sets of numbers. If it has many, they change as it runs, and the shader takes them."""
    if len(adapter.compiled_numbers) < _MOST_COMPILED:
        adapter.compiled_numbers.add(numbers)
    return numbers in adapter.compiled_numbers


@lru_cache(maxsize=256)
def _layout(
    shape: torch.Size, strides: tuple[int, ...], inverse: bool, keeps_format: bool
) -> tuple[tuple[int, ...], Planes, bool]:
    """The output's strides, its planes, and whether the input can be read where it lies."""
    like = torch.empty_strided(shape, strides, device="meta")
    output = scaled_output(like, inverse) if keeps_format else like.new_empty(shape)
    planes = Planes(shape[-3], output.stride(-3) if shape[-3] > 1 else 1)
    if all(size == 1 or a == b for size, a, b in zip(shape, strides, output.stride(), strict=True)):
        return output.stride(), planes, True
    interleaved = output.is_contiguous() and like.movedim(-3, -1).is_contiguous()
    return output.stride(), planes._replace(interleaved=interleaved), interleaved


@or_through(_cpu.value_scale_2d)
def value_scale_2d(adapter: Adapter, input: Tensor, scale: Values, bias: Values, inverse: bool) -> Tensor:
    shape, dtype = input.shape, input.dtype
    strides, planes, is_readable = _layout(shape, input.stride(), inverse, memory.has_true_views)
    output = output_like(input, shape, scaled_dtype(dtype), strides)
    if 0 in shape:
        return output
    if not is_readable:
        input = input.contiguous() if output.is_contiguous() else torch.empty_like(output, dtype=dtype).copy_(input)
    # In float16 the descriptor stops at the largest finite value, where the CPU overflows.
    if (
        isinstance(scale, list)
        and isinstance(bias, list)
        and len(bias) in (1, 3)
        and dtype is torch.float32
        and input.is_contiguous()
        and _may_compile(adapter, *scale, *bias)
        and (plan := adapter.plan(_descriptor_steps, shape, *scale, *bias)).steps
    ):
        plan(input, output)
        return output
    return by_shader(adapter, input, scale, bias, inverse, output, planes)


@probes("VALUE_SCALE_2D")
def _(adapter: Adapter) -> Iterator[Pair]:
    adapter.compiled_numbers.add((0.3, 1.0, -2.0, 0.5))
    yield from value_scale_2d.both_ways(adapter, noise((2, 3, 5, 7)), [0.3], [1.0, -2.0, 0.5], False)


@probes("value_scale_2d")
def _(adapter: Adapter, input: torch.dtype, output: torch.dtype, walk: str, inverse: bool) -> Iterator[Pair]:
    shape = (2, 5, 3, 7) if walk == "cycles" else (1, 5, 3, 701)
    x, scale, bias = noise(shape, input), noise([5]) / 8 + 0.25, noise([1])
    result, planes = torch.empty(shape, dtype=output, device=adapter.device), Planes(5, shape[2] * shape[3])
    by_shader(adapter, x.to(adapter.device), scale, bias, inverse, result, planes)
    yield taken(result), _cpu.value_scale_2d(x.float(), scale, bias, inverse).to(output)

"""RESAMPLE where it gives the CPU's result, else RESAMPLE1 or RESAMPLE_GRAD, else the shader's passes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ... import _cpu
from ..._planning.filters import table_of
from ..._planning.sampling import Axis, Rule, output_shape
from ..runtime import descriptors, memory
from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.probes import HALF_AND_SINGLE, Pair, noise, probes
from ..runtime.route import dense, or_through, output_like, packed_strides
from .resample_passes import MOST_TAPS, passes

_INPUT, _OUTPUT = range(2)  # the tensors of a plan
_RANK = 4
_LONGEST_AXIS = 2**20  # for the descriptors, which place samples in float32 even on a copied axis
# Their positions round otherwise than the CPU's, which moves a weight by about 1e-7 times the length of the axis.
_LONGEST_WEIGHTED_AXIS = 2**11


class _Mapping(NamedTuple):
    """How a descriptor places samples: source = (sample - output_offset) / scale - input_offset."""

    scale: float
    input_offset: float = 0.5
    output_offset: float = -0.5

    def surely_picks(self, cells: np.ndarray, size: int) -> bool:
        """Whether these cells are the nearest by a margin that no GPU's rounding can cross."""
        source = (np.arange(len(cells)) - self.output_offset) / self.scale - self.input_offset
        return bool(np.abs(source.clip(0, size - 1) - cells).max() < 0.5 - size * 2**-21)


def _mapping(axis: Axis, rule: Rule) -> _Mapping | None:
    if axis.is_copy(rule):
        return _Mapping(1.0)
    scale = axis.scale or axis.samples / axis.cells
    if rule.coordinates == "align_corners":
        scale = (axis.samples - 1) / (axis.cells - 1) if min(axis.cells, axis.samples) > 1 else 1.0
    if not 1 / _LONGEST_AXIS <= scale <= _LONGEST_AXIS:
        return None
    if rule.mode == "linear":
        if axis.cells > _LONGEST_WEIGHTED_AXIS:
            return None
        return _Mapping(scale) if rule.coordinates == "half_pixel" else _Mapping(scale, 0.0, 0.0)
    cells = table_of(axis, rule, False, torch.float32).first
    drift = np.arange(axis.samples) / scale - cells
    centred = _Mapping(scale, (drift.min() + drift.max()) / 2, 0.0)
    return next((each for each in (_Mapping(scale), centred) if each.surely_picks(cells, axis.cells)), None)


def _gradient_is_exact(axis: Axis, rule: Rule) -> bool:
    """RESAMPLE_GRAD misses the samples of a repeated edge, and rounds nearest ones its own way."""
    if axis.scale not in (0, axis.samples / axis.cells):
        return False
    if axis.samples > _LONGEST_WEIGHTED_AXIS and not axis.is_copy(rule):
        return False
    return rule.mode == "linear" or (
        axis.samples % axis.cells == 0 and _mapping(axis, rule) == _Mapping(axis.samples / axis.cells)
    )


def _describe(dtype: torch.dtype, shape: tuple[int, ...], axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Any:
    leading = math.prod(shape[: -len(axes)])
    if len(axes) == _RANK and leading > 1:
        if not axes[0].is_copy(rule):
            return None
        leading, axes = leading * axes[0].cells, axes[1:]
    axes = (*[Axis(1, 1)] * _RANK, Axis(leading, leading), *axes)[-_RANK:]
    cells, samples, _ = zip(*axes, strict=True)
    if max(*cells, *samples) > _LONGEST_AXIS or not all(mappings := [_mapping(axis, rule) for axis in axes]):
        return None
    scales, input_offsets, output_offsets = np.array(mappings, np.float32).T
    source, sampled = descriptors.tensor(dtype, cells), descriptors.tensor(dtype, samples)
    linear, nearest = descriptors.DML_INTERPOLATION_MODE_LINEAR, descriptors.DML_INTERPOLATION_MODE_NEAREST_NEIGHBOR
    mode = linear if rule.mode == "linear" else nearest
    fields = {"InterpolationMode": mode, "Scales": descriptors.floats(scales)}

    def placement(sign: int) -> dict[str, Any]:
        return {
            "DimensionCount": _RANK,
            "InputPixelOffsets": descriptors.floats(sign * input_offsets),
            "OutputPixelOffsets": descriptors.floats(sign * output_offsets),
        }

    if adjoint:
        # In float16 it would keep partial sums in float16. Its offsets have the opposite sign to the forward's.
        if dtype is not torch.float32 or not all(_gradient_is_exact(axis, rule) for axis in axes):
            return None
        if math.prod(-(-axis.samples // axis.cells) for axis in axes) > MOST_TAPS:
            return None
        return descriptors.ResampleGrad(
            InputGradientTensor=sampled, OutputGradientTensor=source, **fields, **placement(-1)
        )
    if output_offsets.all():  # half-pixel on every axis
        return descriptors.Resample(InputTensor=source, OutputTensor=sampled, ScaleCount=_RANK, **fields)
    return descriptors.Resample1(InputTensor=source, OutputTensor=sampled, **fields, **placement(1))


def _descriptor_steps(adapter: Adapter, *args: Any) -> list[Packed]:
    step = adapter.operator(_describe, args, [_INPUT], [_OUTPUT])
    return [step] if step else []


@lru_cache(maxsize=256)
def _layout(
    shape: torch.Size, strides: tuple[int, ...], axes: tuple[Axis, ...], adjoint: bool, keeps_format: bool
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], bool]:
    """The output's shape and strides, its axes in their order in memory, and whether the input needs no copy."""
    like, order = torch.empty_strided(shape, strides, device="meta"), tuple(range(-len(shape), 0))
    layout = suggest_memory_format(like) if keeps_format else torch.contiguous_format
    if layout is not torch.contiguous_format:
        order = order[0], *order[2:], order[1]
    output = torch.empty(output_shape(shape, axes, adjoint), device="meta", memory_format=layout)
    is_image = len(shape) <= _RANK and all(axis.cells == axis.samples and not axis.scale for axis in axes[:-2])
    is_dense = like.permute(sorted(order, key=like.stride, reverse=True)).is_contiguous()
    is_readable = like.permute(order).is_contiguous() or (is_image and is_dense)
    return output.shape, output.stride(), order, is_readable


def _picked(adapter: Adapter, input: Tensor, axes: tuple[Axis, ...], rule: Rule) -> Tensor:
    """Nearest samples of integers, as those of their bytes."""
    output = output_like(input, output_shape(input.shape, axes, False), input.dtype)
    shape, bytewise = (*input.shape, input.itemsize), (*axes, Axis(input.itemsize, input.itemsize))
    if output.numel():
        layout = shape, tuple(packed_strides(shape)), range(-len(shape), 0)
        adapter.plan(passes, torch.uint8, *layout, bytewise, rule, False)(dense(input), output)
    return output.contiguous(memory_format=suggest_memory_format(input)) if memory.has_true_views else output


@or_through(_cpu.resample)
def resample(adapter: Adapter, input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    shape, dtype = input.shape, input.dtype
    if not (dtype.is_floating_point or dtype is torch.uint8):
        return _picked(adapter, input, axes, rule)
    new_shape, strides, order, is_readable = _layout(shape, input.stride(), axes, adjoint, memory.has_true_views)
    output = output_like(input, new_shape, dtype, strides)
    if not output.numel():
        return output
    if not is_readable:
        input = input.contiguous() if output.is_contiguous() else input.movedim(1, -1).contiguous().movedim(-1, 1)
    if (
        rule.mode in ("nearest", "linear")
        and dtype.is_floating_point
        and input.is_contiguous()
        and output.is_contiguous()
        and (plan := adapter.plan(_descriptor_steps, dtype, shape, axes, rule, adjoint)).steps
    ):
        plan(input, output)
    else:
        adapter.plan(passes, dtype, shape, input.stride(), order, axes, rule, adjoint)(input, output)
    return output


_PROBED_AXES = Axis(5, 10), Axis(6, 18)


@probes("RESAMPLE")
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype, mode in product(HALF_AND_SINGLE, ("linear", "nearest")):
        yield from resample.both_ways(
            adapter, noise((2, 3, 5, 6), dtype), _PROBED_AXES, Rule(mode, "half_pixel"), False
        )


@probes("RESAMPLE1")
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype in HALF_AND_SINGLE:
        input = noise((2, 3, 5, 6), dtype)
        yield from resample.both_ways(adapter, input, _PROBED_AXES, Rule("linear", "align_corners"), False)
        yield from resample.both_ways(adapter, input, (Axis(6, 3),), Rule("nearest", "asymmetric"), False)


@probes("RESAMPLE_GRAD")
def _(adapter: Adapter) -> Iterator[Pair]:
    for mode in ("linear", "nearest"):
        yield from resample.both_ways(adapter, noise((2, 3, 10, 18)), _PROBED_AXES, Rule(mode, "half_pixel"), True)

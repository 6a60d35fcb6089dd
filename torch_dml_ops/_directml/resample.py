"""RESAMPLE where it gives the CPU's result, else RESAMPLE1 or RESAMPLE_GRAD, else a shader on the CPU's tables."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _cpu
from .._cpu.resample import place_samples
from .._sampling import Axis, Coordinates, Rule, output_shape
from . import descriptors
from .adapter import SHADER_DTYPES, Adapter, words
from .fallback import Unsupported
from .probes import HALF_AND_SINGLE, Pair, noise, probes
from .route import MOST_READS, or_through, output_like

_RANK = 4
_LONGEST_AXIS = 2**20  # for the descriptors, which place samples in float32 even on a copied axis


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
    if rule.coordinates is Coordinates.align_corners:
        scale = (axis.samples - 1) / (axis.cells - 1) if min(axis.cells, axis.samples) > 1 else 1.0
    if not 1 / _LONGEST_AXIS <= scale <= _LONGEST_AXIS:
        return None
    if rule.linear:
        return _Mapping(scale) if rule.coordinates is Coordinates.half_pixel else _Mapping(scale, 0.0, 0.0)
    cells = place_samples(axis, rule)[0]
    drift = np.arange(axis.samples) / scale - cells
    centred = _Mapping(scale, (drift.min() + drift.max()) / 2, 0.0)
    return next((each for each in (_Mapping(scale), centred) if each.surely_picks(cells, axis.cells)), None)


def _gradient_is_exact(axis: Axis, rule: Rule) -> bool:
    """RESAMPLE_GRAD misses the samples of a repeated edge, and rounds nearest ones its own way."""
    if axis.scale not in (0, axis.samples / axis.cells):
        return False
    return rule.linear or (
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
    fields = linear if rule.linear else nearest, _RANK, descriptors.floats(scales)
    if adjoint:
        # In float16 it would keep partial sums in float16. Its offsets have the opposite sign to the forward's.
        if dtype is not torch.float32 or not all(_gradient_is_exact(axis, rule) for axis in axes):
            return None
        offsets = descriptors.floats(-input_offsets), descriptors.floats(-output_offsets)
        return descriptors.ResampleGrad(sampled, source, *fields, *offsets)
    if output_offsets.all():  # half-pixel on every axis
        return descriptors.Resample(source, sampled, *fields)
    offsets = descriptors.floats(input_offsets), descriptors.floats(output_offsets)
    return descriptors.Resample1(source, sampled, *fields, *offsets)


@lru_cache(maxsize=256)
def _tables(axes: tuple[Axis, ...], rule: Rule, device: torch.device) -> tuple[Tensor, list[int]]:
    """What csrc/shaders/resample.hlsl reads: one buffer of tables, and four constants for each axis."""
    tables, constants = [np.zeros(1, np.int32)], []
    for axis in (*[Axis(1, 1)] * _RANK, *axes)[-_RANK:]:
        constants += [axis.cells, axis.samples, sum(map(len, tables)), axis.is_copy(rule)]
        if not axis.is_copy(rule):
            cells, fractions = place_samples(axis, rule)
            first_samples = np.searchsorted(cells, np.arange(axis.cells + 1)).astype(np.int32)
            tables += [cells, fractions.astype(np.float32).view(np.int32), first_samples]
    return torch.from_numpy(np.concatenate(tables)).to(device), constants


@lru_cache(maxsize=256)
def _reads_per_cell(axes: tuple[Axis, ...], rule: Rule) -> int:
    """At most how many samples the adjoint adds into one cell."""
    resampled = [axis for axis in axes if not axis.is_copy(rule)]
    most = [int(np.bincount(place_samples(axis, rule)[0]).max()) for axis in resampled]
    return math.prod(min(count * (1 + rule.linear), axis.samples) for count, axis in zip(most, resampled, strict=True))


@or_through(_cpu.resample)
def resample(adapter: Adapter, input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    output = output_like(input, output_shape(input.shape, axes, adjoint), input.dtype)
    if not output.numel():
        return output
    if adjoint and input.numel() > MOST_READS and _reads_per_cell(axes, rule) > MOST_READS:
        raise Unsupported("the gradient of one cell sums more than 2^22 samples")
    input, step = input.contiguous(), None
    if input.is_floating_point():
        step = adapter.operator(_describe, (input.dtype, input.shape, axes, rule, adjoint), [input], [output])
    if not step:
        tables, per_axis = _tables(axes, rule, input.device)
        names = [f"{name}{i}" for i in range(_RANK) for name in ("cells", "samples", "start", "copy")]
        fields: dict[str, Any] = dict(zip(names, per_axis, strict=True))
        fields.update(count=output.numel(), dtype=SHADER_DTYPES[input.dtype], is_linear=rule.linear, adjoint=adjoint)
        step = adapter.shader("resample", words(output), input=input, output=output, tables=tables, **fields)
    adapter.run(step)
    return output


_PROBED_AXES = Axis(5, 10), Axis(6, 18)


@probes("RESAMPLE")
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype in HALF_AND_SINGLE:
        rule = Rule(True, Coordinates.half_pixel)
        yield from resample.both_ways(adapter, noise((2, 3, 5, 6), dtype), _PROBED_AXES, rule, False)


@probes("RESAMPLE1")
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype in HALF_AND_SINGLE:
        rule = Rule(True, Coordinates.align_corners)
        yield from resample.both_ways(adapter, noise((2, 3, 5, 6), dtype), _PROBED_AXES, rule, False)


@probes("RESAMPLE_GRAD")
def _(adapter: Adapter) -> Iterator[Pair]:
    yield from resample.both_ways(
        adapter, noise((2, 3, 10, 18)), _PROBED_AXES, Rule(True, Coordinates.half_pixel), True
    )


@probes("resample")
def _(adapter: Adapter) -> Iterator[Pair]:
    rule = Rule(True, Coordinates.half_pixel)
    yield from resample.both_ways(adapter, noise((2, 3, 5, 6), torch.uint8), _PROBED_AXES, rule, False)
    yield from resample.both_ways(adapter, noise((2, 3, 10, 18), torch.float16), _PROBED_AXES, rule, True)

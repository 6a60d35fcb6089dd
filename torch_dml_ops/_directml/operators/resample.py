"""RESAMPLE where it gives the CPU's result, else RESAMPLE1 or RESAMPLE_GRAD, else a shader on the shared tables."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _cpu
from ..._planning.cache import cache_by_bytes
from ..._planning.filters import table_of, tables_of
from ..._planning.sampling import Axis, Rule, output_shape
from ..._planning.tables import Table
from ..runtime import descriptors
from ..runtime.adapter import SHADER_DTYPES, Adapter, words_of
from ..runtime.bridge import Packed
from ..runtime.probes import HALF_AND_SINGLE, Pair, noise, probes
from ..runtime.route import or_through, output_like

_INPUT, _OUTPUT, _TABLES = range(3)  # the tensors of a plan
_RANK = 4
_LONGEST_AXIS = 2**20  # for the descriptors, which place samples in float32 even on a copied axis
# Their positions round otherwise than the CPU's, which moves a weight by about 1e-7 times the length of the axis.
_LONGEST_WEIGHTED_AXIS = 2**11
_MOST_FUSED_TAPS = 32  # past it, each axis has its own pass
_MOST_TAPS = 1024  # for one output, which bounds a GPU thread's work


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
        if math.prod(-(-axis.samples // axis.cells) for axis in axes) > _MOST_TAPS:
            return None
        return descriptors.ResampleGrad(
            InputGradientTensor=sampled, OutputGradientTensor=source, **fields, **placement(-1)
        )
    if output_offsets.all():  # half-pixel on every axis
        return descriptors.Resample(InputTensor=source, OutputTensor=sampled, ScaleCount=_RANK, **fields)
    return descriptors.Resample1(InputTensor=source, OutputTensor=sampled, **fields, **placement(1))


_Constants = frozenset[tuple[str, int]]


class _Pass(NamedTuple):
    sizes: tuple[int, ...]  # of its output's last axes
    tables: Tensor
    constants: _Constants


class _Passes(list[_Pass]):
    @property
    def nbytes(self) -> int:
        return sum(each.tables.nbytes for each in self)


def _pass(sizes: tuple[int, ...], tables: dict[int, Table], device: torch.device) -> _Pass:
    """What resample.hlsl reads, to apply these tables to an input whose last axes have these sizes."""
    parts, new_sizes = [np.ones(1, np.float32).view(np.int32)], []
    constants: dict[str, int] = {}
    for i, size in enumerate((*[1] * _RANK, *sizes)[-_RANK:]):
        table = tables.get(i - _RANK)
        new_sizes.append(table.outputs if table else size)
        start = sum(map(len, parts)) if table else 0
        constants |= {f"inputs{i}": size, f"outputs{i}": new_sizes[i], f"table{i}": start}
        parts += [table.first, table.starts, table.weights.view(np.int32)] if table else []
    uploaded = torch.from_numpy(np.concatenate(parts)).to(device)
    return _Pass(tuple(new_sizes[-len(sizes) :]), uploaded, frozenset(constants.items()))


@cache_by_bytes
def _passes(axes: tuple[Axis, ...], rule: Rule, adjoint: bool, device: torch.device) -> _Passes:
    tables = tables_of(axes, rule, adjoint, torch.float32)
    steps = [tables]
    if math.prod(table.most_taps for table in tables.values()) > _MOST_FUSED_TAPS:
        steps = [{dim: step} for dim, table in tables.items() for step in table.in_steps(_MOST_TAPS)]
    passes, sizes = _Passes(), tuple(axis.samples if adjoint else axis.cells for axis in axes)
    for step in steps:
        passes.append(_pass(sizes, step, device))
        sizes = passes[-1].sizes
    return passes


def _shader_steps(
    adapter: Adapter, count: int, input_dtype: torch.dtype, output_dtype: torch.dtype, constants: _Constants
) -> list[Packed]:
    step = adapter.shader(
        "resample",
        words_of([count], output_dtype),
        input=_INPUT,
        output=_OUTPUT,
        tables=_TABLES,
        count=count,
        input_dtype=SHADER_DTYPES[input_dtype],
        output_dtype=SHADER_DTYPES[output_dtype],
        **dict(constants),
    )
    return [step]


def _descriptor_steps(adapter: Adapter, *args: Any) -> list[Packed]:
    step = adapter.operator(_describe, args, [_INPUT], [_OUTPUT])
    return [step] if step else []


def _by_shader(adapter: Adapter, input: Tensor, passes: _Passes, result: Tensor) -> None:
    for each in passes:
        last = each is passes[-1]
        output = result if last else output_like(input, (*input.shape[: -len(each.sizes)], *each.sizes), torch.float32)
        plan = adapter.plan(_shader_steps, output.numel(), input.dtype, output.dtype, each.constants)
        plan(input, output, each.tables)
        input = output


@or_through(_cpu.resample)
def resample(adapter: Adapter, input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    shape, dtype = input.shape, input.dtype
    output = output_like(input, output_shape(shape, axes, adjoint), dtype)
    if not output.numel():
        return output
    input = input.contiguous()
    if (
        rule.mode in ("nearest", "linear")
        and dtype.is_floating_point
        and (plan := adapter.plan(_descriptor_steps, dtype, shape, axes, rule, adjoint)).steps
    ):
        plan(input, output)
    else:
        _by_shader(adapter, input, _passes(axes, rule, adjoint, input.device), output)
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


@probes("resample")
def _(adapter: Adapter) -> Iterator[Pair]:
    rule = Rule("cubic", "half_pixel")  # forward in one pass, and backward in two
    yield from resample.both_ways(adapter, noise((2, 3, 5, 6), torch.uint8), _PROBED_AXES, rule, False)
    yield from resample.both_ways(adapter, noise((2, 3, 10, 18), torch.float16), _PROBED_AXES, rule, True)

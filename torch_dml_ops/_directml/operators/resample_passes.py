"""Splits a resample into the passes of resample.hlsl that are least work, and uploads their tables."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _cpu
from ..._planning.cache import cache_by_bytes
from ..._planning.filters import table_of
from ..._planning.sampling import Axis, Rule
from ..._planning.tables import Table, running_total, weights_in_blocks
from ..runtime.adapter import Adapter
from ..runtime.bridge import Operand, Packed, Scratch
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import check_size, packed_strides

MOST_TAPS = 1024  # for one output, which bounds a GPU thread's work
COPIES = 8  # as in resample.hlsli
_TRIP = 4  # what it costs to store a value and read it again, in reads from the cache

_Dim = tuple[int, int]  # a size and a stride


class Filter(NamedTuple):
    """A table on the GPU."""

    words: Tensor
    outputs: int
    taps: float  # of an output, on average


class _Filters(list[Filter]):
    @property
    def nbytes(self) -> int:
        return sum(each.words.nbytes for each in self)


Pass = dict[int, Filter]  # by dimension, from the end


def _uploaded(table: Table, device: torch.device) -> Filter:
    """In the form that resample.hlsli describes."""
    first, counts = (np.pad(x, (0, -table.outputs % COPIES)).reshape(-1, COPIES) for x in (table.first, table.counts))
    bounds = running_total(counts.max(1) * COPIES) + len(first) * (2 + COPIES)
    words = np.full(bounds[-1], -1, np.int32)
    words[: bounds[0]] = np.column_stack([bounds[:-1], bounds[1:], first.clip(max=table.inputs - 1)]).ravel()
    for block, own, taps, cells in weights_in_blocks(table.first, table.starts):
        outputs = np.arange(own.start, own.stop).repeat(taps)
        places = bounds[outputs // COPIES] + (cells - table.first[outputs]) * COPIES + outputs % COPIES
        words[places] = table.weights[block].view(np.int32)
    return Filter(torch.from_numpy(words).to(device), table.outputs, len(table.weights) / table.outputs)


@cache_by_bytes
def filters_of(axis: Axis, rule: Rule, adjoint: bool, device: torch.device) -> _Filters:
    """One, unless an output has too many taps for a thread."""
    table = table_of(axis, rule, adjoint, torch.float32)
    return _Filters(_uploaded(each, device) for each in table.in_steps(MOST_TAPS))


def _work(sizes: dict[int, int], passes: Sequence[Pass]) -> float:
    """In reads. Along any axis but the last, each tap also reads its weight."""
    total = 0.0
    for each in passes:
        sizes = sizes | {dim: filter.outputs for dim, filter in each.items()}
        down = math.prod(filter.taps for dim, filter in each.items() if dim != -1)
        reads = down * (each[-1].taps if -1 in each else 1) + (down if each.keys() != {-1} else 0)
        total += math.prod(sizes.values()) * (reads + _TRIP)
    return total


def cheapest(sizes: dict[int, int], filters: dict[int, _Filters]) -> list[Pass]:
    """The axes that shrink most come first, which keeps the values between fewest."""

    def in_turn(dims: Sequence[int]) -> list[Pass]:
        return [{dim: each} for dim in dims for each in filters[dim]]

    order = sorted(filters, key=lambda dim: filters[dim][-1].outputs / sizes[dim])
    choices = [in_turn(order), in_turn(order[::-1])]
    if all(len(filters.get(dim, ())) == 1 for dim in (-1, -2)):
        both, others = {dim: filters[dim][0] for dim in (-1, -2)}, in_turn([dim for dim in order if dim < -2])
        if max(each.taps for each in both.values()) ** 2 <= MOST_TAPS:
            choices += [[*others, both], [both, *others]]
    return min(choices, key=lambda passes: _work(sizes, passes))


def _merged(dims: Sequence[_Dim], count: int) -> list[_Dim]:
    """So many, of which the last are single elements if fewer will do."""
    merged: list[_Dim] = []
    for size, stride in (dim for dim in dims if dim[0] > 1):
        outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
        merged.append((outer * size, stride))
    return merged + [(1, 0)] * (count - len(merged))


def _rows_per_thread(output: torch.dtype) -> int:
    """As in resample.hlsl."""
    return COPIES if output is torch.float32 else 2 * COPIES


def _step(
    adapter: Adapter, dims: dict[int, _Dim], filters: Pass, ends: tuple[Operand, Operand], *dtypes: torch.dtype
) -> Packed:
    """`dims` are the input's, in the order in which the output lies in memory."""
    resized = [(filters[dim].outputs if dim in filters else size, stride) for dim, (size, stride) in dims.items()]
    at, down = list(dims).index(min(filters)), next((filters[dim] for dim in filters if dim != -1), None)
    if down:
        planes, y = _merged(resized[:at], 2), resized[at]
    else:  # the rows that share their taps are the last of the outer axes
        *planes, y = _merged(resized[:at], 0) or [(1, 0)]
        planes, at = _merged(planes, 2), at - 1
    x, depth = [resized[at + 1], *_merged(resized[at + 2 :], 1)] if -1 in filters else _merged(resized[at + 1 :], 2)
    (images, image_stride), (channels, channel_stride) = planes
    return adapter.shader(
        "resample",
        images * channels * -(-y[0] // _rows_per_thread(dtypes[1])) * x[0] * depth[0],
        INPUT=dtypes[0],
        OUTPUT=dtypes[1],
        AXES="both" if len(filters) == 2 else "down" if down else "across",
        input=ends[0],
        output=ends[1],
        x_table=filters[-1].words if -1 in filters else None,
        y_table=down and down.words,
        channels=channels,
        rows=y[0],
        columns=x[0] * depth[0],
        depth=depth[0],
        image_stride=image_stride,
        channel_stride=channel_stride,
        y_stride=y[1],
        x_stride=x[1],
        depth_stride=depth[1],
    )


def passes(
    adapter: Adapter,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    order: Sequence[int],
    axes: Sequence[Axis],
    rule: Rule,
    adjoint: bool,
) -> list[Packed]:
    """From a plan's first tensor to its second, whose dimensions lie in this order."""
    changed = {dim: axis for dim, axis in enumerate(axes, -len(axes)) if not axis.is_copy(rule)}
    if not changed:
        changed, rule = {-1: Axis(shape[-1], shape[-1])}, Rule("nearest", "asymmetric")
    filters = {dim: filters_of(axis, rule, adjoint, adapter.device) for dim, axis in changed.items()}
    dims = {dim: (shape[dim], strides[dim]) for dim in order}
    return steps_of(adapter, cheapest({dim: shape[dim] for dim in order}, filters), dims, dtype, 1)[0]


def steps_of(
    adapter: Adapter, chosen: Sequence[Pass], dims: dict[int, _Dim], dtype: torch.dtype, last: Operand = None
) -> tuple[list[Packed], Operand, dict[int, _Dim]]:
    """From a plan's first tensor to `last`, or else to scratch memory. It also gives that, and how it lies."""
    source: Operand = 0
    steps = []
    for each in chosen:
        sizes = {dim: each[dim].outputs if dim in each else size for dim, (size, _) in dims.items()}
        check_size(4 * (count := math.prod(sizes.values())))
        target = last if last and each is chosen[-1] else Scratch(count)
        dtypes = (torch.float32 if isinstance(end, Scratch) else dtype for end in (source, target))
        steps.append(_step(adapter, dims, each, (source, target), *dtypes))
        packed = packed_strides([*sizes.values()])
        source, dims = target, {dim: (sizes[dim], packed[i]) for i, dim in enumerate(dims)}
    return steps, source, dims


@probes("resample")
def _(adapter: Adapter, input: torch.dtype, output: torch.dtype, axes: str) -> Iterator[Pair]:
    # Small values, which a sum's rounding moves little, but some of which overshoot the range of a byte.
    x = noise((3, 5, 6), torch.uint8).div(32, rounding_mode="floor").to(input)
    rule = Rule("cubic", "half_pixel")
    y_axis, x_axis = Axis(5, 5 if axes == "across" else 11), Axis(6, 6 if axes == "down" else 13)
    expected = _cpu.resample(x.float(), (y_axis, x_axis), rule, False)
    result = torch.empty(expected.shape, dtype=output, device=adapter.device)
    filters = {
        dim: filters_of(axis, rule, False, adapter.device)[0]
        for dim, axis in ((-2, y_axis), (-1, x_axis))
        if not axis.is_copy(rule)
    }
    dims = {dim: (x.shape[dim], x.stride(dim)) for dim in range(-3, 0)}
    adapter.run(_step(adapter, dims, filters, (x.to(adapter.device), result), input, output))
    yield taken(result), (expected.round().clamp(0, 255) if output is torch.uint8 else expected).to(output)

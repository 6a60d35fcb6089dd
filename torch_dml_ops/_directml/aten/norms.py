"""Batch and group norm: sums over each plane, four floats for each from those, and one pass that applies them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed, Scratch
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import check_size, on_adapter
from .elementwise import compute
from .lines import Lines, type_of
from .reduce import totalling

_NAMES = "output", "weights", "biases", "means", "factors", "running_means", "running_variances"
_INPUT, _GRAD, _OF_WEIGHT, _OF_BIAS = range(len(_NAMES), len(_NAMES) + 4)  # the other tensors of a plan


class Planes(NamedTuple):
    """A dense [images, channels, cells]. Each mean is that of a group of an image, or without groups of a channel."""

    images: int
    channels: int
    cells: int
    groups: int
    channels_last: bool

    @property
    def means(self) -> int:
        return self.images * self.groups or self.channels

    def lines(self) -> Lines:
        if self.channels_last:
            return Lines(self.images, self.cells, self.channels).cut()
        return Lines(self.images * self.channels, self.cells).cut()


def _step(adapter: Adapter, planes: Planes, task: str, parts: int, dtype: torch.dtype, **given: Any) -> Packed:
    """`given` are the buffers, and whether it `is_frozen`."""
    per_mean = planes.channels // planes.groups if planes.groups else 1
    if planes.groups and task != "parameters":
        lines, strides = Lines(planes.means, per_mean * parts), {"line_stride": per_mean, "plane_stride": 1}
    else:
        lines = Lines(planes.channels, planes.images * parts)
        strides = {"line_stride": 1, "plane_stride": planes.channels}
    fields = dict.fromkeys(_NAMES) | {"is_frozen": False, "eps": 0, "momentum": 0} | given | strides
    fields |= {f"has_{name}": fields[name] is not None for name in _NAMES}
    fields |= {"channels": planes.channels, "cells": planes.cells, "mean_count": planes.means, "TASK": task}
    fields |= {"plane_parts": parts, "plane_span": -(-planes.cells // parts), "planes_per_mean": per_mean}
    return lines.step(adapter, "norms", **fields, parameter_type=type_of(dtype), takes_numbers=True)


def parameters_step(adapter: Adapter, planes: Planes, parts: int, dtype: torch.dtype, **given: Any) -> Packed:
    return _step(adapter, planes, "parameters", parts, dtype, **given)


def _steps(
    adapter: Adapter, planes: Planes, task: str, dtypes: Any, is_frozen: bool, present: tuple[bool, ...]
) -> list[Packed]:
    lines, buffers = planes.lines(), {name: i if present[i] else None for i, name in enumerate(_NAMES)}
    pairs, steps = Scratch(2 * lines.slots), []
    has_parameters = task == "backward" and present[_OF_WEIGHT]
    if task == "backward" and (has_parameters or not is_frozen):
        fields = {"means": buffers["means"], "has_means": True, "mean_type": type_of(dtypes[1])}
        fields |= {"mean_count": planes.means, "lines_per_mean": planes.channels // (planes.groups or planes.channels)}
        steps.append(totalling(adapter, lines, "slopes", dtypes[0], input=_GRAD, second=_INPUT, output=pairs, **fields))
    elif not is_frozen:
        steps.append(totalling(adapter, lines, "moments", dtypes[0], input=_INPUT, output=pairs))
    shared = {"input": pairs if steps else None, "is_frozen": is_frozen}
    steps.append(_step(adapter, planes, task, lines.parts, dtypes[1], **shared, **buffers))
    if has_parameters:
        sums = {"weights": _OF_WEIGHT, "biases": _OF_BIAS, "factors": buffers["factors"]}
        steps.append(parameters_step(adapter, planes, lines.parts, dtypes[1], **shared, **sums))
    return steps


def _records(adapter: Adapter, planes: Planes, task: str, is_frozen: bool, numbers: Any, *tensors: Any) -> Tensor:
    """Each plane's mean, shaped to broadcast over the input. Its other floats lie behind it."""
    input, means = tensors[_INPUT - 1], tensors[_NAMES.index("means") - 1]
    check_size(input.nbytes, 16 * planes.images * planes.channels)
    records = input.new_empty(4 * planes.images * planes.channels, dtype=torch.float32)
    present = True, *(each is not None for each in tensors)
    plan = adapter.plan(_steps, planes, task, (input.dtype, means.dtype), is_frozen, present)
    plan(records, *tensors, numbers=numbers)
    ones = [1] * (input.dim() - 2)
    return records.as_strided([planes.images, planes.channels, *ones], [4 * planes.channels, 4, *ones])


@on_adapter
def standardise(
    adapter: Adapter, input: Tensor, planes: Planes, numbers: Any, frozen: bool, *parameters: Any
) -> Tensor:
    """`numbers` are eps and the momentum. `parameters` are weights, biases, means, factors and the two running ones.

    The last four are written, unless it is `frozen`: then the factors are given, as variances.
    """
    records = _records(adapter, planes, "forward", frozen, numbers, *parameters, input)
    return compute(torch.empty_like(input), "standardise", input.dtype, input, 0, records)


@on_adapter
def standardise_backward(
    adapter: Adapter, grad: Tensor, input: Tensor, planes: Planes, eps: float, frozen: bool, both: bool, *given: Any
) -> tuple[Tensor | None, ...]:
    """The input's gradient, and if `both` are wanted the parameters'. `given` are weights, means and factors."""
    weights, means, factors = given
    of_parameters = [means.new_empty(planes.channels) if both else None for _ in range(2)]
    tensors = weights, None, means, factors, None, None, input, grad, *of_parameters
    records = _records(adapter, planes, "backward", frozen, [eps], *tensors)
    operation, other = ("standardise", 0) if frozen else ("standardise_backward", input)
    return compute(torch.empty_like(input), operation, input.dtype, grad, other, records), *of_parameters


@probes("norms")
def _(adapter: Adapter, task: str) -> Iterator[Pair]:
    (x, grad), (weight, bias), planes = noise((2, 2, 90, 5)), noise((2, 90)), Planes(2, 90, 5, 45, False)
    output, *statistics = torch.native_group_norm(x, weight, bias, 2, 90, 5, 45, 0.1)
    grads = torch.ops.aten.native_group_norm_backward(grad, x, *statistics, weight, 2, 90, 5, 45, [True] * 3)
    x, grad, weight, bias, *statistics = (t.clone().to(adapter.device) for t in (x, grad, weight, bias, *statistics))
    if task == "forward":
        yield taken(standardise(x, planes, [0.1], False, weight, bias, *statistics, None, None)), output
    else:
        found = standardise_backward(grad, x, planes, 0.1, False, task == "parameters", weight, *statistics)
        yield from ((taken(ours), right) for ours, right in zip(found, grads, strict=True) if ours is not None)

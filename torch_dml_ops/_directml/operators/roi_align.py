"""Shaders alone: docs/directml.md says why ROI_ALIGN1 and ROI_ALIGN_GRAD are not used."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _cpu
from ..runtime.adapter import LANES, Adapter
from ..runtime.bridge import Packed, Scratch
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import MOST_READS, or_through, output_like
from .roi_pool import PROBED_SHAPE, geometry, probed_boxes, threads_per_box
from .sums import cleared, narrowed

_INPUT, _ROIS, _OUTPUT = range(3)  # the tensors of a plan
_FIRST_BIN, _BIN_WORDS, _TILE = 7, 3, 8  # as in the shaders
_MOST_PLAN_WORDS = 2**24  # at a time


def _copies(channels: int) -> int:
    return 1 if channels == 1 else 4 if channels <= 12 else 16


def _plan_words(shape: Sequence[int], pooled: Sequence[int], ratio: int, dense: bool) -> int:
    """Neighbouring bins share two cells, or more where a huge box's samples round out of order."""
    words = _FIRST_BIN
    for cells, bins in zip(shape[2:], pooled[2:], strict=True):
        taps = min(bins * cells, 3 * (cells + bins))
        words += _BIN_WORDS * bins + (taps if dense else 2 * min(taps, 2 * ratio * bins))
    return words


def align_steps(
    adapter: Adapter,
    backward: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
    pooled: Sequence[int],
    scale: float,
    ratio: int,
    aligned: bool,
    skips_bad: bool = False,
) -> list[Packed]:
    images, channels, height, width = shape
    if not ratio and height * width > MOST_READS:
        raise Unsupported("sampling_ratio is adaptive, and a plane of the input has more than 2^22 cells")
    if backward and max(height, width, pooled[2] * pooled[3]) > MOST_READS:
        raise Unsupported("a side of the input has more than 2^22 cells, or a box as many bins")
    dense, copies = backward or not ratio, _copies(channels)
    words = _plan_words(shape, pooled, ratio, dense)
    # A cell under many small boxes gathers from all of their bins.
    span = max(min(_MOST_PLAN_WORDS // words, MOST_READS // (pooled[2] * pooled[3]) if backward else pooled[0]), 1)
    plan, steps = Scratch(min(span, pooled[0]) * words), []
    fields = geometry(shape, pooled) | {"spatial_scale": scale, "ratio": ratio, "aligned": aligned, "zero": 0}
    for first in range(0, pooled[0], span):
        boxes = min(span, pooled[0] - first)
        fields |= {"first_box": first, "boxes": boxes, "plan_words": words, "plan": plan, "skips_bad": skips_bad}
        steps.append(adapter.shader("roi_align_plan", boxes * LANES, DENSE=dense, input=_ROIS, output=plan, **fields))
        tensors = {"input": _INPUT, "output": _OUTPUT, "COPIES": copies}
        if backward:
            threads = images * -(-channels // copies) * -(-height // _TILE) * -(-width // _TILE) * LANES
            steps.append(adapter.shader("roi_align_backward", threads, INPUT=dtype, **tensors, **fields))
        else:
            threads = boxes * threads_per_box(pooled, copies)
            steps.append(adapter.shader("roi_align", threads, OUTPUT=dtype, DENSE=dense, **tensors, **fields))
    return steps


@or_through(_cpu.roi_align)
def roi_align(
    adapter: Adapter, input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    shape = input.shape
    pooled = rois.shape[0], shape[1], height, width
    output = output_like(input, pooled, input.dtype)
    if 0 not in pooled:
        plan = adapter.plan(align_steps, False, shape, input.dtype, pooled, scale, ratio, aligned)
        plan(None if 0 in shape else input.contiguous(), rois.to(adapter.device) if rois.is_cpu else rois, output)
    return output


def _sums(adapter: Adapter, grad: Tensor, rois: Tensor, scale: float, shape: Any, ratio: int, aligned: bool) -> Tensor:
    sums = output_like(grad, shape, torch.float32)
    if not (sums.numel() and grad.numel()):
        return cleared(adapter, sums)
    plan = adapter.plan(align_steps, True, shape, grad.dtype, grad.shape, scale, ratio, aligned)
    plan(grad.contiguous(), rois.to(grad.device), sums)
    return sums


@or_through(_cpu.roi_align_backward)
def roi_align_backward(
    adapter: Adapter, grad: Tensor, rois: Tensor, scale: float, shape: tuple[int, ...], ratio: int, aligned: bool
) -> Tensor:
    return narrowed(adapter, _sums(adapter, grad, rois, scale, shape, ratio, aligned), grad.dtype)


@probes("roi_align_plan")
def _(adapter: Adapter, dense: bool) -> Iterator[Pair]:
    """One bin, whose samples lie at 1.25 and 3.75 on both axes."""
    known, words = noise([0]).new_tensor, _plan_words(PROBED_SHAPE, (1, 1, 1, 1), 2, dense)
    rois, plan = known([1, 0, 0, 10, 10]).to(adapter.device), torch.empty(words, device=adapter.device)
    fields = geometry(PROBED_SHAPE, (1, 1, 1, 1)) | {"spatial_scale": 0.5, "ratio": 2, "aligned": 0, "zero": 0}
    fields |= {"first_box": 0, "plan_words": words, "DENSE": dense}
    adapter.run(adapter.shader("roi_align_plan", LANES, input=rois, output=plan, **fields))
    planned, pitch = taken(plan), 1 if dense else 2
    yield planned.view(torch.int32)[[0, _FIRST_BIN + 1, _FIRST_BIN + 2]], known([1, 4 * pitch, 1])
    yield planned[_FIRST_BIN + 2 * _BIN_WORDS + pitch - 1 :: pitch][:8], known([3, 1, 1, 3] * 2) / 8


@probes("roi_align")
def _(adapter: Adapter, output: torch.dtype, dense: bool, copies: int) -> Iterator[Pair]:
    x, sampling = noise((2, copies * 2 - 1, 9, 60), output), (0, True) if dense else (2, False)
    yield from roi_align.both_ways(adapter, x, probed_boxes(), 0.5, 2, 7, *sampling)


@probes("roi_align_backward")
def _(adapter: Adapter, input: torch.dtype, copies: int) -> Iterator[Pair]:
    channels = copies * 2 - 1
    grad, args = noise((4, channels, 2, 7), input), (probed_boxes(), 0.5, (2, channels, 9, 60), 2, False)
    yield taken(_sums(adapter, grad.to(adapter.device), *args)), _cpu.roi_align_backward(grad.float(), *args)

"""Shaders alone: docs/directml.md says why ROI_ALIGN1 and ROI_ALIGN_GRAD are not used."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _cpu
from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.fallback import Unsupported
from ..runtime.probes import HALF_AND_SINGLE, Pair, noise, probes
from ..runtime.route import MOST_READS, or_through, output_like
from .roi_pool import PROBED_SHAPE, geometry, probed_boxes
from .sums import cleared, narrowed

_INPUT, _ROIS, _OUTPUT = range(3)  # the tensors of a plan
_GROUP = 8  # as in csrc/shaders/operators/roi_align.hlsl
_SAMPLES_PER_DISPATCH = 2**16  # by one thread of the ordered backward


def _constants(
    shape: Sequence[int], dtype: torch.dtype, pooled: Sequence[int], scale: float, ratio: int, aligned: bool
) -> dict[str, Any]:
    if not ratio and shape[2] * shape[3] > MOST_READS:
        raise Unsupported("sampling_ratio is adaptive, and a plane of the input has more than 2^22 cells")
    return geometry(shape, pooled, dtype) | {"spatial_scale": scale, "ratio": ratio, "aligned": aligned, "zero": 0}


def _steps(adapter: Adapter, shape: torch.Size, dtype: torch.dtype, pooled: Any, *sampling: Any) -> list[Packed]:
    boxes, channels, height, width = pooled
    threads = boxes * -(-channels // _GROUP) * height * width
    fields = _constants(shape, dtype, pooled, *sampling) | {"input": _INPUT, "rois": _ROIS, "output": _OUTPUT}
    return [adapter.shader("roi_align", threads, threads=threads, **fields)]


def _averages(
    adapter: Adapter, input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    shape = input.shape
    pooled = rois.shape[0], shape[1], height, width
    output = output_like(input, pooled, torch.float32)
    if 0 not in pooled:
        plan = adapter.plan(_steps, shape, input.dtype, pooled, scale, ratio, aligned)
        plan(None if 0 in shape else input.contiguous(), rois.to(adapter.device) if rois.is_cpu else rois, output)
    return output


@or_through(_cpu.roi_align)
def roi_align(
    adapter: Adapter, input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    return narrowed(adapter, _averages(adapter, input, rois, scale, height, width, ratio, aligned), input.dtype)


def _sums(adapter: Adapter, grad: Tensor, rois: Tensor, scale: float, shape: Any, ratio: int, aligned: bool) -> Tensor:
    sums = cleared(adapter, output_like(grad, shape, torch.float32))
    if not (sums.numel() and grad.numel()):
        return sums
    fields = _constants(shape, grad.dtype, grad.shape, scale, ratio, aligned)
    fields.update(input=grad.contiguous(), rois=rois.to(grad.device), output=sums)
    if not torch.are_deterministic_algorithms_enabled():
        adapter.run(
            adapter.shader("roi_align_backward", grad.numel(), threads=grad.numel(), first_bin=0, bin_count=1, **fields)
        )
        return sums
    # One thread for each channel takes the bins in order. An adaptive box has at most two samples a cell on a side.
    bins = grad.shape[2] * grad.shape[3]
    per_box = ratio**2 * bins or (2 * shape[2] + grad.shape[2]) * (2 * shape[3] + grad.shape[3])
    span, total = max(_SAMPLES_PER_DISPATCH * bins // per_box, 1), len(grad) * bins
    for first in range(0, total, span):
        run = {"threads": shape[1], "first_bin": first, "bin_count": min(span, total - first)}
        adapter.run(adapter.shader("roi_align_backward", shape[1], **run, **fields))
    return sums


@or_through(_cpu.roi_align_backward)
def roi_align_backward(
    adapter: Adapter, grad: Tensor, rois: Tensor, scale: float, shape: tuple[int, ...], ratio: int, aligned: bool
) -> Tensor:
    return narrowed(adapter, _sums(adapter, grad, rois, scale, shape, ratio, aligned), grad.dtype)


@probes("roi_align")
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype, sampling in zip(HALF_AND_SINGLE, [(2, False), (0, True)], strict=True):
        x, args = noise((2, _GROUP + 1, 9, 60), dtype), (probed_boxes(), 0.5, 2, 7, *sampling)
        yield _averages(adapter, x.to(adapter.device), *args).cpu(), _cpu.roi_align(x.float(), *args)


@probes("roi_align_backward")
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype, sampling in zip(HALF_AND_SINGLE, [(2, False), (0, True)], strict=True):
        grad, args = noise((4, 3, 2, 7), dtype), (probed_boxes(), 0.5, PROBED_SHAPE, *sampling)
        yield _sums(adapter, grad.to(adapter.device), *args).cpu(), _cpu.roi_align_backward(grad.float(), *args)

"""ROI_POOLING does the pooling. One shader prepares its boxes, and another redoes those that it would get wrong."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ... import _cpu
from ..runtime import descriptors
from ..runtime.adapter import SHADER_DTYPES, Adapter, words, words_of
from ..runtime.bridge import Packed
from ..runtime.fallback import Unsupported
from ..runtime.probes import HALF_AND_SINGLE, Pair, noise, probes
from ..runtime.route import MOST_READS, or_through, output_like
from .sums import cleared, narrowed

_INPUT, _ROIS, _OUTPUT, _INDICES = range(4)  # the tensors of a plan
_PLAN_WORDS, _BOX_PITCH = 6, 6  # as in csrc/shaders/operators/roi_pool.hlsli
_MOST_BOXES = 2**22
_ADDS_PER_DISPATCH = 2**16  # by one thread of the ordered backward


def geometry(features: Sequence[int], pooled: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
    """The constants that all shaders on boxes have."""
    (images, channels, height, width), (boxes, _, pooled_height, pooled_width) = features, pooled
    return {
        "images": images,
        "channels": channels,
        "height": height,
        "width": width,
        "boxes": boxes,
        "pooled_height": pooled_height,
        "pooled_width": pooled_width,
        "dtype": SHADER_DTYPES[dtype],
    }


def _describe(dtype: torch.dtype, shape: tuple[int, ...], boxes: int, height: int, width: int) -> Any:
    return descriptors.RoiPooling(
        InputTensor=descriptors.tensor(dtype, shape),
        ROITensor=descriptors.tensor(dtype, (1, 1, boxes, 5), _BOX_PITCH),
        OutputTensor=descriptors.tensor(dtype, (boxes, shape[1], height, width)),
        SpatialScale=1.0,
        PooledSize=descriptors.Size2d(Width=width, Height=height),
    )


def _compiled_count(boxes: int) -> int:
    """Rounded down to four significant bits, so that few counts need compiling. The shader pools the rest."""
    dropped = max(boxes.bit_length() - 4, 0)
    return boxes >> dropped << dropped


@lru_cache(maxsize=8)
def _scratch(device: torch.device, boxes: int) -> tuple[Tensor, ...]:
    """For the boxes' plans, and the boxes as the descriptor takes them. Calls can share it: they run in order."""
    return tuple(torch.empty((boxes, width), dtype=torch.int32, device=device) for width in (_PLAN_WORDS, _BOX_PITCH))


def _steps(
    adapter: Adapter, shape: torch.Size, dtype: torch.dtype, pooled: tuple[int, ...], scale: float, with_indices: bool
) -> list[Packed]:
    boxes, _, height, width = pooled
    box_plans, rounded = _scratch(adapter.device, 1 << boxes.bit_length())
    pooling, described = None, _compiled_count(boxes)
    if 0 not in shape and not with_indices:
        pooling = adapter.operator(_describe, (dtype, shape, described, height, width), [_INPUT, rounded], [_OUTPUT])
    sizes = geometry(shape, pooled, dtype)
    planning = adapter.shader(
        "roi_pool_plan",
        boxes,
        input=_ROIS,
        output=box_plans,
        rounded=rounded,
        spatial_scale=scale,
        described_boxes=described if pooling else 0,
        **sizes,
    )
    finishing = adapter.shader(
        "roi_pool",
        words_of(pooled, dtype),
        input=_INPUT,
        output=_OUTPUT,
        plan=box_plans,
        indices=_INDICES,
        with_indices=with_indices,
        **sizes,
    )
    return [planning, pooling, finishing] if pooling else [planning, finishing]


@or_through(_cpu.roi_pool)
def roi_pool(
    adapter: Adapter, input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    shape, dtype, boxes = input.shape, input.dtype, rois.shape[0]
    if shape[2] * shape[3] > MOST_READS:
        raise Unsupported("a plane of the input has more than 2^22 cells")
    if boxes > _MOST_BOXES:
        raise Unsupported("there are more than 2^22 boxes")
    pooled = boxes, shape[1], height, width
    output = output_like(input, pooled, dtype)
    indices = output_like(input, pooled, torch.int32) if with_indices else None
    if 0 not in pooled:
        features = None if 0 in shape else input.contiguous()  # no bin of an empty map is read
        rois = rois.to(adapter.device) if rois.is_cpu else rois
        adapter.plan(_steps, shape, dtype, pooled, scale, with_indices)(features, rois, output, indices)
    return output, indices


def _sums(adapter: Adapter, grad: Tensor, rois: Tensor, indices: Tensor, shape: Sequence[int], ordered: bool) -> Tensor:
    sums = cleared(adapter, output_like(grad, tuple(shape), torch.float32))
    if not (sums.numel() and grad.numel()):
        return sums
    fields = geometry(shape, grad.shape, grad.dtype)
    fields.update(input=grad.contiguous(), output=sums, rois=rois.to(grad.device), indices=indices.contiguous())
    if not ordered:
        adapter.run(adapter.shader("roi_pool_backward", grad.numel(), **fields))
        return sums
    adds = grad.numel() // shape[1]
    for first in range(0, adds, _ADDS_PER_DISPATCH):
        span = {"first_add": first, "last_add": min(first + _ADDS_PER_DISPATCH, adds)}
        adapter.run(adapter.shader("roi_pool_backward_ordered", shape[1], **fields, **span))
    return sums


@or_through(_cpu.roi_pool_backward)
def roi_pool_backward(adapter: Adapter, grad: Tensor, rois: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    sums = _sums(adapter, grad, rois, indices, shape, torch.are_deterministic_algorithms_enabled())
    return narrowed(adapter, sums, grad.dtype)


@or_through(_cpu.roi_pool_gather)
def roi_pool_gather(adapter: Adapter, input: Tensor, rois: Tensor, indices: Tensor) -> Tensor:
    output = output_like(input, indices.shape, input.dtype)
    if not (input.numel() and output.numel()):
        return cleared(adapter, output)
    buffers = {"input": input.contiguous(), "rois": rois.to(input.device), "indices": indices.contiguous()}
    sizes = geometry(input.shape, output.shape, output.dtype)
    adapter.run(adapter.shader("roi_pool_gather", words(output), output=output, **buffers, **sizes))
    return output


PROBED_SHAPE = 2, 3, 9, 60


def probed_boxes() -> Tensor:
    """At a scale of 0.5: a plain box, one with float bin edges, one with corners on halves, one partly outside."""
    rows = [0, 2, 4, 30, 16], [1, 0, 0, 112, 9], [0, 1, 5, 21, 13], [1, -9, 10, 40, 60]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


@probes("roi_pool_plan", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    rois = probed_boxes()[1:3].to(adapter.device)
    plan, rounded = (torch.empty((2, 6), dtype=dtype, device=adapter.device) for dtype in (torch.int32, torch.float32))
    sizes = geometry(PROBED_SHAPE, (2, 3, 2, 7), torch.float32) | {"spatial_scale": 0.5, "described_boxes": 2}
    adapter.run(adapter.shader("roi_pool_plan", 2, input=rois, output=plan, rounded=rounded, **sizes))
    planned, known = plan.cpu(), noise([0]).new_tensor
    yield planned[:, [0, 1, 2, 4]], known([[1, 1, 0, 0], [2, 0, 1, 3]])
    yield planned[:, [3, 5]].view(torch.float32), known([[57, 6], [11, 5]]) / known([7, 2])
    yield rounded.cpu()[1, :5], known([0, 1, 3, 11, 7])


def _probe_forward(adapter: Adapter, with_indices: bool) -> Iterator[Pair]:
    for dtype in HALF_AND_SINGLE:
        yield from roi_pool.both_ways(adapter, noise(PROBED_SHAPE, dtype), probed_boxes(), 0.5, 2, 7, with_indices)


probes("roi_pool", exact=True)(lambda adapter: _probe_forward(adapter, True))
probes("ROI_POOLING", exact=True)(lambda adapter: _probe_forward(adapter, False))


def _probed_indices() -> Tensor:
    return noise((4, 3, 2, 7), torch.uint8).int() // 16 - 1  # many meet in one cell, and some name none


def _probe_backward(adapter: Adapter, ordered: bool) -> Iterator[Pair]:
    for dtype in HALF_AND_SINGLE:
        grad, rois, indices = noise((4, 3, 2, 7), dtype), probed_boxes(), _probed_indices()
        sums = _sums(adapter, grad.to(adapter.device), rois, indices.to(adapter.device), PROBED_SHAPE, ordered)
        yield sums.cpu(), _cpu.roi_pool_backward(grad.float(), rois, indices, PROBED_SHAPE)


probes("roi_pool_backward")(lambda adapter: _probe_backward(adapter, False))
probes("roi_pool_backward_ordered", exact=True)(lambda adapter: _probe_backward(adapter, True))


@probes("roi_pool_gather", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    for dtype in HALF_AND_SINGLE:
        yield from roi_pool_gather.both_ways(adapter, noise(PROBED_SHAPE, dtype), probed_boxes(), _probed_indices())

"""ROI_POOLING does the pooling. One shader prepares its boxes, and another redoes those that it would get wrong."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _cpu
from ..runtime import descriptors
from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed, Scratch
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import MOST_READS, or_through, output_like
from .sums import cleared, clearing, narrowed

_INPUT, _ROIS, _OUTPUT, _INDICES = range(4)  # the tensors of a plan
_PLAN_WORDS, _COPIES, _GATHERED = 5, 8, 4  # as in the shaders
_MOST_BOXES = 2**22
_REDOING_THREADS = 2**17  # enough to fill a GPU, and few enough to cost nothing when no box needs them
_ADDS_PER_DISPATCH = 2**16  # by one thread of the backward
_MOST_RIVALS = 256  # threads of the backward that can add to one cell


def geometry(features: Sequence[int], pooled: Sequence[int]) -> dict[str, Any]:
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
        "skips_bad": False,
    }


def threads_per_box(pooled: Sequence[int], copies: int) -> int:
    """Where a thread has one bin in so many channels."""
    return -(-pooled[1] // copies) * pooled[2] * pooled[3]


def _describe(shape: tuple[int, ...], boxes: int, height: int, width: int) -> Any:
    return descriptors.RoiPooling(
        InputTensor=descriptors.tensor(torch.float32, shape),
        ROITensor=descriptors.tensor(torch.float32, (1, 1, boxes, 5)),
        OutputTensor=descriptors.tensor(torch.float32, (boxes, shape[1], height, width)),
        SpatialScale=1.0,
        PooledSize=descriptors.Size2d(Width=width, Height=height),
    )


def _compiled_count(boxes: int) -> int:
    """Rounded down to four significant bits, so that few counts need compiling. The shader pools the rest."""
    dropped = max(boxes.bit_length() - 4, 0)
    return boxes >> dropped << dropped


def pool_steps(
    adapter: Adapter,
    shape: torch.Size,
    dtype: torch.dtype,
    pooled: tuple[int, ...],
    scale: float,
    with_indices: bool,
    skips_bad: bool = False,
) -> list[Packed]:
    boxes, _, height, width = pooled
    if shape[2] * shape[3] > MOST_READS:
        raise Unsupported("a plane of the input has more than 2^22 cells")
    if boxes > _MOST_BOXES:
        raise Unsupported("there are more than 2^22 boxes")
    plan, rounded, redone = Scratch(boxes * _PLAN_WORDS), Scratch(boxes * 5), Scratch(1 + boxes)
    pooling, described = None, _compiled_count(boxes)
    if 0 not in shape and not (with_indices or skips_bad) and dtype is torch.float32:
        pooling = adapter.operator(_describe, (shape, described, height, width), [_INPUT, rounded], [_OUTPUT])
    per_box = threads_per_box(pooled, _COPIES)
    slots = min(-(-boxes // 8), -(-_REDOING_THREADS // per_box)) if pooling else boxes
    fields = geometry(shape, pooled) | {"spatial_scale": scale, "described_boxes": described, "slots": slots}
    fields |= {"plan": plan, "rounded": rounded, "redone": redone, "indices": _INDICES, "skips_bad": skips_bad}
    planning = adapter.shader("roi_pool_plan", boxes, DESCRIBED=bool(pooling), input=_ROIS, output=plan, **fields)
    task = "list" if pooling else "indices" if with_indices else "all"
    finishing = adapter.shader(
        "roi_pool", slots * per_box, OUTPUT=dtype, TASK=task, input=_INPUT, output=_OUTPUT, **fields
    )
    return [clearing(adapter, redone, 1), planning, pooling, finishing] if pooling else [planning, finishing]


@or_through(_cpu.roi_pool)
def roi_pool(
    adapter: Adapter, input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    shape, dtype = input.shape, input.dtype
    pooled = rois.shape[0], shape[1], height, width
    output = output_like(input, pooled, dtype)
    indices = output_like(input, pooled, torch.int32) if with_indices else None
    if 0 not in pooled:
        features = None if 0 in shape else input.contiguous()  # no bin of an empty map is read
        rois = rois.to(adapter.device) if rois.is_cpu else rois
        adapter.plan(pool_steps, shape, dtype, pooled, scale, with_indices)(features, rois, output, indices)
    return output, indices


def _backward_steps(
    adapter: Adapter, shape: tuple[int, ...], dtype: torch.dtype, pooled: torch.Size, ordered: bool
) -> list[Packed]:
    boxes, channels, height, width = pooled
    bins = height * width
    run = bins if ordered else width * -(-height // _MOST_RIVALS)
    runs = -(-bins // run)
    slots = 1 if ordered else min(boxes, _MOST_RIVALS // runs)
    fields = geometry(shape, pooled) | {"INPUT": dtype, "ORDERED": ordered, "run": run, "slots": slots}
    fields |= {"input": _INPUT, "rois": _ROIS, "output": _OUTPUT, "indices": _INDICES}
    steps, span = [clearing(adapter, _OUTPUT, math.prod(shape))], slots * max(_ADDS_PER_DISPATCH // run, 1)
    for first in range(0, boxes, span):
        part = {"first_box": first, "boxes": min(first + span, boxes)}
        steps.append(adapter.shader("roi_pool_backward", slots * channels * runs, **fields | part))
    return steps


def _sums(adapter: Adapter, grad: Tensor, rois: Tensor, indices: Tensor, shape: Sequence[int], ordered: bool) -> Tensor:
    if ordered and grad.shape[2] * grad.shape[3] > MOST_READS:
        raise Unsupported("a box has more than 2^22 bins to add in order")
    sums = output_like(grad, shape, torch.float32)
    if not (sums.numel() and grad.numel()):
        return cleared(adapter, sums)
    plan = adapter.plan(_backward_steps, shape, grad.dtype, grad.shape, ordered)
    plan(grad.contiguous(), rois.to(grad.device), sums, indices.contiguous())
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
    threads, sizes = len(output) * threads_per_box(output.shape, _GATHERED), geometry(input.shape, output.shape)
    adapter.run(adapter.shader("roi_pool_gather", threads, OUTPUT=input.dtype, output=output, **buffers, **sizes))
    return output


PROBED_SHAPE = 2, 3, 9, 60


def probed_boxes() -> Tensor:
    """At a scale of 0.5: a plain box, one with float bin edges, one with corners on halves, one partly outside."""
    rows = [0, 2, 4, 30, 16], [1, 0, 0, 112, 9], [0, 1, 5, 21, 13], [1, -9, 10, 40, 60]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


@probes("roi_pool_plan", exact=True)
def _(adapter: Adapter, described: bool) -> Iterator[Pair]:
    known = noise([0]).new_tensor
    tensors = probed_boxes()[1:3], noise((2, 5)), noise((2, 5)), known([0, 0, 0])
    rois, plan, rounded, redone = (each.to(adapter.device) for each in tensors)
    fields = geometry(PROBED_SHAPE, (2, 3, 2, 7)) | {"spatial_scale": 0.5, "described_boxes": 2, "DESCRIBED": described}
    adapter.run(adapter.shader("roi_pool_plan", 2, input=rois, output=plan, rounded=rounded, redone=redone, **fields))
    planned = taken(plan)
    yield planned.view(torch.int32)[:, [0, 1, 3]], known([[1, 0, 0], [0, 1, 3]])
    yield planned[:, [2, 4]], known([[57, 6], [11, 5]]) / known([7, 2])
    if described:
        yield taken(rounded), known([[0] * 5, [0, 1, 3, 11, 7]])
        yield taken(redone).view(torch.int32), known([1, 0, 0])


@probes("roi_pool", exact=True)
def _(adapter: Adapter, output: torch.dtype, task: str) -> Iterator[Pair]:
    x, rois, pooled = noise(PROBED_SHAPE, output), probed_boxes(), (4, 3, 2, 7)
    if task == "indices":
        yield from roi_pool.both_ways(adapter, x, rois, 0.5, 2, 7, True)
        return
    plan, result = (torch.empty(shape, dtype=output, device=adapter.device) for shape in ([8 * _PLAN_WORDS], pooled))
    fields = geometry(PROBED_SHAPE, pooled) | {"spatial_scale": 0.5, "slots": 2, "plan": plan}
    fields["redone"] = rois.new_tensor([4, 3, 1, 0, 2], dtype=torch.int32).to(adapter.device)
    threads = (2 if task == "list" else 4) * threads_per_box(pooled, _COPIES)
    adapter.run(
        adapter.shader("roi_pool_plan", 4, DESCRIBED=False, input=rois.to(adapter.device), output=plan, **fields),
        adapter.shader(
            "roi_pool", threads, OUTPUT=output, TASK=task, input=x.to(adapter.device), output=result, **fields
        ),
    )
    yield taken(result), _cpu.roi_pool(x, rois, 0.5, 2, 7, False)[0]


@probes("ROI_POOLING", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    yield from roi_pool.both_ways(adapter, noise(PROBED_SHAPE), probed_boxes(), 0.5, 2, 7, False)


def _probed_indices() -> Tensor:
    return noise((4, 3, 2, 7), torch.uint8).int() // 16 - 1  # many meet in one cell, and some name none


@probes("roi_pool_backward")
def _(adapter: Adapter, input: torch.dtype, ordered: bool) -> Iterator[Pair]:
    grad, rois, indices = noise((4, 3, 2, 7), input), probed_boxes(), _probed_indices()
    sums = _sums(adapter, grad.to(adapter.device), rois, indices.to(adapter.device), PROBED_SHAPE, ordered)
    yield taken(sums), _cpu.roi_pool_backward(grad.float(), rois, indices, PROBED_SHAPE)


@probes("roi_pool_gather", exact=True)
def _(adapter: Adapter, output: torch.dtype) -> Iterator[Pair]:
    yield from roi_pool_gather.both_ways(adapter, noise(PROBED_SHAPE, output), probed_boxes(), _probed_indices())

"""ROI_POOLING does the pooling. One shader prepares its boxes, and another redoes those that it would get wrong."""

import struct
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import _cpu, _portable
from . import descriptors
from .adapter import SHADER_DTYPES, Adapter, words
from .route import MOST_READS, Unsupported, or_through, output_like
from .value_scale_2d import by_shader

_PLAN_WORDS, _BOX_PITCH = 6, 6  # as in csrc/shaders/roi_pool.hlsli
_MOST_BOXES = 2**22
_ADDS_PER_DISPATCH = 2**16  # by one thread of the ordered backward


def _describe(item_size: int, shape: tuple[int, ...], boxes: int, height: int, width: int) -> Any:
    return descriptors.RoiPooling(
        descriptors.tensor(item_size, shape),
        descriptors.tensor(item_size, (1, 1, boxes, 5), _BOX_PITCH),
        descriptors.tensor(item_size, (boxes, shape[1], height, width)),
        1.0,
        descriptors.Size2d(width, height),
    )


def _compiled_count(boxes: int) -> int:
    """Rounded down to four significant bits, so that few counts need compiling. The shader pools the rest."""
    dropped = max(boxes.bit_length() - 4, 0)
    return boxes >> dropped << dropped


@lru_cache(maxsize=8)
def _scratch(device: torch.device, boxes: int) -> tuple[Tensor, ...]:
    """For the boxes' plans, and the boxes as the descriptor takes them. Calls can share it: they run in order."""
    return tuple(torch.empty((boxes, width), dtype=torch.int32, device=device) for width in (_PLAN_WORDS, _BOX_PITCH))


@or_through(_cpu.roi_pool)
def roi_pool(
    adapter: Adapter, input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    shape, boxes = input.shape, rois.shape[0]
    if shape[2] * shape[3] > MOST_READS:
        raise Unsupported("a plane of the input has more than 2^22 cells")
    if boxes > _MOST_BOXES:
        raise Unsupported("there are more than 2^22 boxes")
    output = output_like(input, (boxes, shape[1], height, width), input.dtype)
    indices = output_like(input, output.shape, torch.int32) if with_indices else None
    if not output.numel():
        return output, indices

    plan, rounded = _scratch(input.device, 1 << boxes.bit_length())
    features = input.contiguous() if input.numel() else plan  # no bin of an empty map is read
    rois = rois.to(input.device) if rois.is_cpu else rois
    pooling, described = None, _compiled_count(boxes)
    if input.numel() and not with_indices:
        sizes = input.itemsize, shape, described, height, width
        pooling = adapter.operator(_describe, sizes, features, rounded, output)
    scale_bits, dtype = int.from_bytes(struct.pack("<f", scale), "little"), SHADER_DTYPES[input.dtype]
    constants = *shape, boxes, height, width, dtype, scale_bits, described if pooling else 0, with_indices
    planning = adapter.shader("roi_pool_plan", boxes, (rois, plan, rounded), constants)
    tensors = features, output, plan, plan if indices is None else indices
    finishing = adapter.shader("roi_pool", words(output), tensors, constants)
    adapter.run(*filter(None, (planning, pooling, finishing)))
    return output, indices


def _clear(adapter: Adapter, tensor: Tensor) -> Tensor:
    adapter.run(adapter.shader("clear", words(tensor), (tensor,), (words(tensor),)))
    return tensor


@or_through(_cpu.roi_pool_backward)
def roi_pool_backward(adapter: Adapter, grad: Tensor, rois: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    sums = output_like(grad, shape, torch.float32)
    if not sums.numel():
        return grad.new_empty(shape)
    _clear(adapter, sums)
    if grad.numel():
        boxes, channels, height, width = grad.shape
        tensors = grad.contiguous(), sums, rois.to(grad.device), indices.contiguous()
        constants = *shape, boxes, height, width, SHADER_DTYPES[grad.dtype], 0, 0, 0, 0
        if torch.are_deterministic_algorithms_enabled():
            adds = boxes * height * width
            for first in range(0, adds, _ADDS_PER_DISPATCH):
                span = first, min(first + _ADDS_PER_DISPATCH, adds)
                adapter.run(adapter.shader("roi_pool_backward_ordered", channels, tensors, (*constants, *span)))
        else:
            adapter.run(adapter.shader("roi_pool_backward", grad.numel(), tensors, constants))
    if grad.dtype is torch.float32:
        return sums
    return by_shader(adapter, sums, [1.0], [0.0], output_like(grad, shape, grad.dtype))


@or_through(_portable.roi_pool_gather)
def roi_pool_gather(adapter: Adapter, input: Tensor, rois: Tensor, indices: Tensor) -> Tensor:
    output = output_like(input, indices.shape, input.dtype)
    if not output.numel():
        return output
    if not input.numel():
        return _clear(adapter, output)
    boxes, _, height, width = indices.shape
    tensors = input.contiguous(), output, rois.to(input.device), indices.contiguous()
    constants = *input.shape, boxes, height, width, SHADER_DTYPES[input.dtype]
    adapter.run(adapter.shader("roi_pool_gather", words(output), tensors, constants))
    return output

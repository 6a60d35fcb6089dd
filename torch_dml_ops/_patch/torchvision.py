"""torchvision's operators in terms of ours, for patch()."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _roi_pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
    if height and width:
        return torch.ops.dml.roi_pool_with_indices(input, rois, scale, height, width)
    shape = len(rois), input.shape[1], height, width  # torchvision allows no bins
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int32)


def _roi_pool_backward(grad: Tensor, rois: Tensor, indices: Tensor, *sizes: Any) -> Tensor:
    images, _, height, width = sizes[-4:]
    return torch.ops.dml._roi_pool_backward(grad, rois, indices, images, height, width)


def _roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, *sampling: Any) -> Tensor:
    if height and width:
        return torch.ops.dml.roi_align(input, rois, scale, height, width, *sampling)
    return input.new_empty((len(rois), input.shape[1], height, width))


def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, *rest: Any) -> Tensor:
    _, _, images, channels, height, width, ratio, aligned = rest
    if grad.numel():
        return torch.ops.dml._roi_align_backward(grad, rois, scale, images, height, width, ratio, aligned)
    return grad.new_zeros((images, channels, height, width))


KERNELS: dict[str, Callable[..., Any]] = {
    "torchvision::roi_pool": _roi_pool,
    "torchvision::_roi_pool_backward": _roi_pool_backward,
    "torchvision::roi_align": _roi_align,
    "torchvision::_roi_align_backward": _roi_align_backward,
    "torchvision::nms": lambda *args: torch.ops.dml.nms(*args),
}

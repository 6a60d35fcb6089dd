"""torchvision's operators in terms of ours, for patch()."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _roi_pool_backward(grad: Tensor, rois: Tensor, indices: Tensor, *sizes: Any) -> Tensor:
    images, _, height, width = sizes[-4:]
    return torch.ops.dml._roi_pool_backward(grad, rois, indices, images, height, width)


KERNELS: dict[str, Callable[..., Any]] = {
    "torchvision::roi_pool": lambda *args: torch.ops.dml.roi_pool_with_indices(*args),
    "torchvision::_roi_pool_backward": _roi_pool_backward,
}

"""dml::nms."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .operator import FLOATS, Operator, check_companion, check_tensor

_MOST_BOXES = 2**24


def _check(boxes: Tensor, scores: Tensor) -> None:
    check_tensor("nms", "boxes", boxes, FLOATS)
    check_tensor("nms", "scores", scores, FLOATS)
    check_companion("nms", "scores", scores, boxes)
    if boxes.dim() != 2 or scores.dim() != 1 or boxes.shape[1] != 4 or boxes.shape[0] != scores.shape[0]:
        raise ValueError(
            f"dml::nms: boxes must be [N, 4] and scores [N], not {list(boxes.shape)} and {list(scores.shape)}"
        )


class _Nms(Operator):
    schema = "nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor"

    @staticmethod
    def run(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        _check(boxes, scores)
        if (count := boxes.shape[0]) > _MOST_BOXES:
            raise ValueError(f"dml::nms: boxes has {count} rows; the limit is 2^24")
        return backend(boxes).nms(boxes, scores, threshold)

    @staticmethod
    def fake(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        _check(boxes, scores)
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    @classmethod
    def differentiate(cls, *args: Any) -> Tensor:
        return cls.forward(*args)  # indices have no derivative


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Drop each box that overlaps a kept one of a higher score, as torchvision.ops.nms does.

    Args:
        boxes: [N, 4] floating-point rows of (x1, y1, x2, y2), up to 2^24 of them.
        scores: [N]. Of equal scores, the first counts as the higher.
        iou_threshold: A box goes only if its intersection over union is over this.

    Returns:
        The int64 indices of the kept boxes, best first, on the boxes' device.

    Raises:
        ValueError: If the shapes do not fit.
        TypeError: For a wrong dtype.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
        >>> nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5).tolist()
        [1, 2]
    """
    if has_torch_function_variadic(boxes, scores):
        return handle_torch_function(nms, (boxes, scores), boxes, scores, iou_threshold)
    return torch.ops.dml.nms(boxes, scores, iou_threshold)

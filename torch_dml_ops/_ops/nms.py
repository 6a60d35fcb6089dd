"""dml::nms and dml::batched_nms."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .operator import FLOATS, Operator, check_companion, check_tensor

_MOST_BOXES = 2**24


def _check(boxes: Tensor, scores: Tensor, op: str = "nms") -> None:
    check_tensor(op, "boxes", boxes, FLOATS)
    check_tensor(op, "scores", scores, FLOATS)
    check_companion(op, "scores", scores, boxes)
    if boxes.dim() != 2 or scores.dim() != 1 or boxes.shape[1] != 4 or boxes.shape[0] != scores.shape[0]:
        raise ValueError(
            f"dml::{op}: boxes must be [N, 4] and scores [N], not {list(boxes.shape)} and {list(scores.shape)}"
        )
    if isinstance(count := boxes.shape[0], int) and count > _MOST_BOXES:
        raise ValueError(f"dml::{op}: boxes has {count} rows; the limit is 2^24")


class _Nms(Operator):
    schema = "nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor"

    @staticmethod
    def run(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        _check(boxes, scores)
        return backend(boxes).nms(boxes, scores, threshold)

    @staticmethod
    def fake(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        _check(boxes, scores)
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    @classmethod
    def differentiate(cls, *args: Any) -> Tensor:
        return cls.forward(*args)  # indices have no derivative


def _check_classes(boxes: Tensor, idxs: Tensor) -> None:
    check_companion("batched_nms", "idxs", idxs, boxes)
    if idxs.dim() != 1 or idxs.shape[0] != boxes.shape[0]:
        raise ValueError(f"dml::batched_nms: idxs must be [N] for {boxes.shape[0]} boxes, not {list(idxs.shape)}")


class _BatchedNms(_Nms):
    schema = "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor"

    @staticmethod
    def run(boxes: Tensor, scores: Tensor, idxs: Tensor, threshold: float) -> Tensor:  # type: ignore[override]
        _check(boxes, scores, "batched_nms")
        _check_classes(boxes, idxs)
        return backend(boxes).nms(boxes, scores, threshold, idxs)

    @staticmethod
    def fake(boxes: Tensor, scores: Tensor, idxs: Tensor, threshold: float) -> Tensor:  # type: ignore[override]
        _check_classes(boxes, idxs)
        return _Nms.fake(boxes, scores, threshold)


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


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each class, as torchvision.ops.batched_nms. It compares the classes, and moves no box aside.

    Args:
        boxes: [N, 4] floating-point rows of (x1, y1, x2, y2), up to 2^24 of them.
        scores: [N].
        idxs: [N], each box's class.
        iou_threshold: A box goes only if its intersection over union with a better one of its class is over this.

    Returns:
        The int64 indices of the kept boxes of all classes, best first, on the boxes' device.

    Raises:
        ValueError: If the shapes do not fit.
        TypeError: For a wrong dtype.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [0, 0, 10, 10]])
        >>> batched_nms(boxes, torch.tensor([0.8, 0.9, 0.7]), torch.tensor([3, 3, 5]), 0.5).tolist()
        [1, 2]
    """
    if has_torch_function_variadic(boxes, scores, idxs):
        return handle_torch_function(batched_nms, (boxes, scores, idxs), boxes, scores, idxs, iou_threshold)
    return torch.ops.dml.batched_nms(boxes, scores, idxs, iou_threshold)

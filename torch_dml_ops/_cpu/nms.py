from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from .core import DTYPES, kernel

_nms = kernel(
    "nms",
    boxes=c_void_p,
    **dict.fromkeys(("count", "box_stride", "edge_stride", "score_dtype"), c_int64),
    scores=c_void_p,
    score_stride=c_int64,
    classes=c_void_p,
    threshold=c_double,
    kept=c_void_p,
)


def nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None) -> Tensor:
    if classes is not None:  # equal floats have equal bits, once -0 is 0
        classes = (
            (classes.double() + 0).view(torch.int64) if classes.is_floating_point() else classes.long()
        ).contiguous()
    count, (box_stride, edge_stride) = boxes.shape[0], boxes.stride()
    kept = boxes.new_empty(count, dtype=torch.int64)
    kept_count = _nms(
        boxes.dtype,
        boxes=boxes.data_ptr(),
        count=count,
        box_stride=box_stride,
        edge_stride=edge_stride,
        score_dtype=DTYPES[scores.dtype],
        scores=scores.data_ptr(),
        score_stride=scores.stride(0),
        classes=None if classes is None else classes.data_ptr(),
        threshold=threshold,
        kept=kept.data_ptr(),
    )
    return kept.resize_(kept_count)

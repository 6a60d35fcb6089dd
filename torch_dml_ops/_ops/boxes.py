"""What roi_pool and roi_align share: the forms and checks of their arguments, and how they batch."""

from typing import Any

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from .._layout import compute_dtype
from .._planning.boxes import check_boxes
from .operator import FLOATS, check_companion, check_tensor

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_MOST_BINS = 2**16  # a side
_MOST_CELLS = 2**31 - 1  # a plane: indices are int32


def check_tensors(op: str, name: str, input: Tensor, rois: Tensor) -> None:
    check_tensor(op, name, input, FLOATS)
    check_companion(op, "rois", rois, input)
    if input.ndim != 4:
        raise ValueError(f"dml::{op}: {name} must have 4 dimensions (N, C, H, W), not shape {list(input.shape)}")
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(
            f"dml::{op}: rois has shape {list(rois.shape)}. Pass a [K, 5] tensor of (batch index, x1, y1, x2, y2),"
            f" or give {op}() a list of one [L, 4] tensor per image"
        )


def check_bins(op: str, scale: float, height: int, width: int) -> None:
    if not abs(scale) <= _LARGEST_FLOAT:
        raise ValueError(f"dml::{op}: spatial_scale must be finite in float32, not {scale}")
    if not (1 <= height <= _MOST_BINS and 1 <= width <= _MOST_BINS):
        raise ValueError(f"dml::{op}: each side of output_size must be 1 to {_MOST_BINS}, not {(height, width)}")


def features_shape(op: str, grad: Tensor, images: int, height: int, width: int) -> tuple[int, ...]:
    if images < 0 or height < 0 or width < 0:
        raise ValueError(f"dml::{op}: images, height and width cannot be negative: {images, height, width}")
    return images, grad.shape[1], height, width


def for_backend(op: str, rois: Tensor, like: Tensor, shape: tuple[int, ...], scale: float) -> Tensor:
    """The boxes as every backend takes them, for features of this shape, with the dtype and device of `like`."""
    images, _, height, width = shape
    if (height or 1) * (width or 1) > _MOST_CELLS:
        raise ValueError(f"dml::{op}: a plane of input may have {_MOST_CELLS} cells, not {height} x {width}")
    dtype = compute_dtype(like.dtype)
    rois = (rois if rois.dtype is dtype else rois.to(dtype)).contiguous()
    if not like.is_cpu and rois.is_cpu:
        check_boxes(op, rois, images, scale)
    return rois


def on_channels(operator: Any, batch: Tensor, *args: Any) -> Any:
    """vmap's rule: the samples share their boxes, so they can pass for more channels."""

    def separate(result: Tensor) -> Tensor:
        return result.unflatten(1, (batch.shape[0], batch.shape[2])).transpose(0, 1)

    results = operator.op(batch.transpose(0, 1).flatten(1, 2), *args)
    return separate(results) if isinstance(results, Tensor) else tuple(map(separate, results))


def as_pair(op: str, output_size: BroadcastingList2[int]) -> list[int]:
    size: list[int] = output_size  # TorchScript has made a pair of it
    if not torch.jit.is_scripting():
        is_sequence = isinstance(output_size, (list, tuple)) or getattr(output_size, "ndim", False)
        size = list(output_size) if is_sequence else [output_size] * 2
    if len(size) != 2:
        raise ValueError(f"dml::{op}: output_size must be an int or (height, width), not {output_size}")
    return size


def numbered(op: str, boxes: list[Tensor]) -> Tensor:
    """One [K, 5] tensor from each image's [L, 4]."""
    if len(boxes) == 0:
        raise ValueError(f"dml::{op}: boxes is an empty list; for no boxes pass a [0, 5] tensor")
    rows = []
    for image, corners in enumerate(boxes):
        if not isinstance(corners, Tensor):
            raise TypeError(f"dml::{op}: boxes[{image}] must be a tensor, unless boxes itself is one")
        if corners.dim() != 2 or corners.size(1) != 4:
            raise ValueError(f"dml::{op}: boxes[{image}] must have shape [L, 4], not {list(corners.shape)}")
        exact = corners if corners.dtype == torch.float64 else corners.float()  # a half would round the index
        if corners.device.type != "privateuseone" or corners.size(0) > 0:  # torch-directml cannot cat an empty part
            rows.append(torch.cat([exact.new_full((exact.size(0), 1), image), exact], 1))
    return torch.cat(rows) if len(rows) > 0 else boxes[0].new_empty((0, 5))

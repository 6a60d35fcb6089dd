"""Which boxes are bad. The native kernels and the shaders apply the same rule."""

import torch
from torch import Tensor


def names_an_image(rois: Tensor, images: int) -> Tensor:
    return (rois[:, 0] > -1) & (rois[:, 0] < images)  # torchvision truncates the index


def good_boxes(rois: Tensor, images: int, scale: float) -> Tensor:
    return names_an_image(rois, images) & ((rois[:, 1:] * scale).abs() <= 2**30).all(1)


def bad_box(op: str, rois: Tensor, row: int, images: int, scale: float) -> ValueError:
    box = rois[row].tolist()
    if -1 < box[0] < images:
        cause = f"a coordinate is not finite, or is past ±2^30 at spatial_scale {scale}"
    else:
        cause = f"its batch index is out of range for {images} image(s)"
    return ValueError(f"dml::{op}: row {row} of rois is {box}: {cause}")


def check_boxes(op: str, rois: Tensor, images: int, scale: float) -> None:
    """For boxes on the CPU whose features are elsewhere."""
    good = good_boxes(rois, images, scale).tolist()
    if not all(good):
        raise bad_box(op, rois, good.index(False), images, scale)


def pixels_under(boxes: Tensor, cells: int, padding: int) -> Tensor:
    """The first and last pixels that a padded mask of so many cells across covers, with torchvision's roundings."""
    low, high = boxes[:, :2], boxes[:, 2:]
    centre, half = (high + low) * 0.5, (high - low) * 0.5 * ((cells + 2 * padding) / cells)
    return torch.cat([centre - half, centre + half], 1).long()

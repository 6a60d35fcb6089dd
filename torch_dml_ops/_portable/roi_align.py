import torch
from torch import Tensor

from .._planning.boxes import good_boxes

_MOST_SAMPLES = 2**24  # in a box: torchvision visits them all, even those outside the map


def _screened(rois: Tensor, images: int, scale: float, ratio: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """The boxes, with a harmless one for each that torchvision cannot take; and which are bad."""
    import torchvision  # noqa: F401  (registers its operators)

    good, sides = good_boxes(rois, images, scale), (rois[:, 3:] - rois[:, 1:3]) * scale
    if not ratio:
        good &= sides.clamp(min=1).prod(1) <= _MOST_SAMPLES
    has_samples = good & (sides >= 0).all(1) if aligned and not ratio else good
    return rois.where(has_samples[:, None], 0), ~good[:, None, None, None]


def roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    rois, bad = _screened(rois.to(input.device), len(input), scale, ratio, aligned)
    features = input.to(rois.dtype) if input.numel() else rois.new_zeros((len(input) + 1, input.shape[1], 1, 1))
    output = torch.ops.torchvision.roi_align(features, rois, scale, height, width, ratio, aligned)
    return output.to(input.dtype).masked_fill_(bad, torch.nan)


def roi_align_backward(
    grad: Tensor, rois: Tensor, scale: float, shape: tuple[int, ...], ratio: int, aligned: bool
) -> Tensor:
    if 0 in shape:
        return grad.new_empty(shape)
    rois, bad = _screened(rois.to(grad.device), shape[0], scale, ratio, aligned)
    sizes, kept = (*grad.shape[2:], *shape), grad.to(rois.dtype).masked_fill(bad, 0)
    return torch.ops.torchvision._roi_align_backward(kept, rois, scale, *sizes, ratio, aligned).to(grad.dtype)

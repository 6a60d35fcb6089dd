import torch
from torch import Tensor

from .._layout import compute_dtype
from .._planning.boxes import good_boxes, names_an_image


def roi_pool(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    import torchvision  # noqa: F401  (registers its operator)

    # torchvision checks nothing, so a bad box is swapped for a harmless one.
    rois = rois.to(input.device)
    good = good_boxes(rois, input.shape[0], scale)
    features = input.to(rois.dtype) if input.shape[0] else rois.new_zeros((1, input.shape[1], 1, 1))
    output, indices = torch.ops.torchvision.roi_pool(features, rois.where(good[:, None], 0), scale, height, width)
    bad = ~good[:, None, None, None]
    output = output.to(input.dtype).masked_fill_(bad, torch.nan)
    return output, indices.int().masked_fill_(bad, -1) if with_indices else None  # on MPS they come as int64


def _places(rois: Tensor, indices: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Where each index points in the flattened features (0 if nowhere), and whether it points anywhere."""
    images, channels, height, width = shape
    rois = rois.to(indices.device)
    valid = names_an_image(rois, images)[:, None, None, None] & (indices >= 0) & (indices < height * width)
    planes = rois[:, :1].long() * channels + torch.arange(channels, device=indices.device)
    return (planes[..., None, None] * (height * width) + indices).where(valid, 0).contiguous(), valid


def roi_pool_backward(grad: Tensor, rois: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    sums = grad.new_zeros(shape, dtype=compute_dtype(grad.dtype))
    if sums.numel():
        places, valid = _places(rois, indices, shape)
        sums.view(-1).index_add_(0, places.flatten(), grad.where(valid, 0).flatten().to(sums.dtype))
    return sums.to(grad.dtype)


def roi_pool_gather(input: Tensor, rois: Tensor, indices: Tensor) -> Tensor:
    if not input.numel():
        return input.new_zeros(indices.shape)
    places, valid = _places(rois, indices, input.shape)
    return input.flatten()[places].masked_fill_(~valid, 0)

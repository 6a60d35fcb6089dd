from itertools import product

import torch
from torch import Tensor

from .._planning.boxes import good_boxes

_MOST_SAMPLES = 2**24  # in a box: torchvision visits them all, even those outside the map
_VALUES_AT_ONCE = 2**22  # in the ordered backward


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


def _taps(position: Tensor, cells: int) -> list[tuple[Tensor, Tensor]]:
    """The two cells that each sample reads along an axis, and their weights."""
    position = position.clamp(0, cells - 1)
    low = position.long()
    return [(low, 1 - (position - low)), ((low + 1).clamp(max=cells - 1), position - low)]


def _ordered_backward(
    grad: Tensor, rois: Tensor, scale: float, shape: tuple[int, ...], ratio: int, aligned: bool
) -> Tensor:
    """torchvision's kernel adds in any order on a GPU, where index_put_ can keep to one. Pairs here are (x, y)."""
    images, channels, height, width = shape
    bins = torch.tensor([grad.shape[3], grad.shape[2]], device=grad.device)
    starts, ends = (rois[:, 1:] * scale - 0.5 * aligned).chunk(2, 1)
    bin_sizes = (ends - starts if aligned else (ends - starts).clamp(min=1)) / bins
    grids = (torch.full_like(bin_sizes, ratio) if ratio else bin_sizes.ceil().clamp(min=0)).long()
    counts = (grids * bins).prod(1)
    last_samples, total, at_once = counts.cumsum(0), int(counts.sum()), max(_VALUES_AT_ONCE // channels, 1)

    sums = grad.new_zeros((images * height * width, channels))
    for first in range(0, total, at_once):
        sample = torch.arange(first, min(first + at_once, total), device=grad.device)
        box = torch.searchsorted(last_samples, sample, right=True)
        sample, grid, size = sample - (last_samples - counts)[box], grids[box], bin_sizes[box]
        across = grid[:, 0] * bins[0]
        place = torch.stack([sample % across, sample // across], 1)
        bin = place // grid
        x, y = (starts[box] + bin * size + ((place % grid).to(size.dtype) + 0.5) * size / grid).unbind(1)
        kept = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
        share = (grad[box, :, bin[:, 1], bin[:, 0]] / grid.prod(1, keepdim=True)).where(kept[:, None], 0)
        for (row, down), (column, along) in product(_taps(y, height), _taps(x, width)):
            cell = (rois[box, 0].long() * height + row) * width + column
            sums.index_put_((cell,), share * (down * along)[:, None], accumulate=True)
    return sums.view(images, height, width, channels).permute(0, 3, 1, 2).contiguous()


def roi_align_backward(
    grad: Tensor, rois: Tensor, scale: float, shape: tuple[int, ...], ratio: int, aligned: bool
) -> Tensor:
    if 0 in shape:
        return grad.new_empty(shape)
    rois, bad = _screened(rois.to(grad.device), shape[0], scale, ratio, aligned)
    sizes, kept = (*grad.shape[2:], *shape), grad.to(rois.dtype).masked_fill(bad, 0)
    if torch.are_deterministic_algorithms_enabled():
        return _ordered_backward(kept, rois, scale, shape, ratio, aligned).to(grad.dtype)
    return torch.ops.torchvision._roi_align_backward(kept, rois, scale, *sizes, ratio, aligned).to(grad.dtype)

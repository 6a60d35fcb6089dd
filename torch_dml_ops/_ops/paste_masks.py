"""paste_masks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import composed, fused, is_eager, needs_gradient
from .._layout import compute_dtype
from .._planning.boxes import pixels_under
from .operator import FLOATS, check_companion, check_tensor
from .preprocess import sides_of

_FARTHEST = 2**24  # past it, float32 cannot name every pixel
_MOST_PADDING = 16


def _weights(first: Tensor, last: Tensor, pixels: int, cells: int, padding: int) -> Tensor:
    """[K, pixels, cells]: a linear resample from the padded cells to the pixels from `first` to `last`."""
    pixel, cell = (torch.arange(count, dtype=first.dtype, device=first.device) for count in (pixels, cells))
    step = torch.full_like(first, cells + 2 * padding) / (last - first + 1).clamp(min=1)
    position = (step * (pixel - first + 0.5) - 0.5).clamp(0, cells + 2 * padding - 1) - padding
    is_covered = (pixel >= first) & (pixel <= last)
    return (1 - (position[..., None] - cell).abs()).clamp(min=0) * is_covered[..., None]


def _definition(masks: Tensor, boxes: Tensor, size: tuple[int, int], padding: int) -> Tensor:
    wide, boxes = masks[:, 0].to(compute_dtype(masks.dtype)), boxes.detach().to(masks.device)
    left, top, right, bottom = pixels_under(boxes, masks.shape[3], padding).to(wide.dtype).split(1, 1)
    down = _weights(top, bottom, size[0], masks.shape[2], padding)
    down = torch.where((boxes.abs() <= _FARTHEST).all(1)[:, None, None], down, torch.nan)
    across = _weights(left, right, size[1], masks.shape[3], padding)
    return (down @ wide @ across.transpose(1, 2))[:, None].to(masks.dtype)


def paste_masks(masks: Tensor, boxes: Tensor, image_size: int | Sequence[int], padding: int = 1) -> Tensor:
    """Stretch each mask over its box in an image of zeros, as torchvision's paste_masks_in_image does.

    Args:
        masks: [K, 1, rows, columns], floating-point. They get a gradient.
        boxes: [K, 4] rows of (x1, y1, x2, y2), which may lie partly or wholly outside the image.
        image_size: (height, width), or an int for both.
        padding: Cells of zeros round each mask, up to 16, by which its box grows too.

    Returns:
        [K, 1, height, width], in the dtype of `masks`.

    Raises:
        ValueError: For a wrong shape or size, or a box on the CPU that is not finite. On a GPU such a box gives NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> paste_masks(torch.ones(1, 1, 2, 2), torch.tensor([[1.0, 0, 2, 1]]), (1, 4), 0).flatten().tolist()
        [0.0, 1.0, 1.0, 0.0]
    """
    if has_torch_function_variadic(masks, boxes):
        return handle_torch_function(paste_masks, (masks, boxes), masks, boxes, image_size, padding)
    check_tensor("paste_masks", "masks", masks, FLOATS)
    check_companion("paste_masks", "boxes", boxes, masks)
    are_masks = masks.dim() == 4 and masks.shape[1] == 1 and 0 not in masks.shape[2:]
    if not are_masks or boxes.dim() != 2 or boxes.shape[0] != masks.shape[0] or boxes.shape[1] != 4:
        shapes = f"{list(masks.shape)} and {list(boxes.shape)}"
        raise ValueError(f"dml::paste_masks: masks must be [K, 1, rows, columns] and boxes [K, 4], not {shapes}")
    if not isinstance(padding, int) or not 0 <= padding <= _MOST_PADDING:
        raise ValueError(f"dml::paste_masks: padding must be a whole number from 0 to {_MOST_PADDING}, not {padding}")
    size = sides_of("paste_masks", "image_size", image_size)
    boxes = boxes.detach().to(compute_dtype(boxes.dtype if masks.is_cpu else masks.dtype)).contiguous()
    result = None
    if is_eager([masks, boxes]):
        if boxes.is_cpu and not all(good := (boxes.abs() <= _FARTHEST).all(1).tolist()):
            row = good.index(False)
            raise ValueError(
                f"dml::paste_masks: row {row} of boxes is {boxes[row].tolist()}: not finite, or past ±2^24"
            )
        if not needs_gradient([masks]):
            result = fused(
                "paste_masks", masks.device, lambda backend: backend.paste_masks(masks, boxes, size, padding)
            )
    return composed("paste_masks", _definition, masks, boxes, size, padding) if result is None else result

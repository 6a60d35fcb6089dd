"""preprocess: resample and normalize, from photos to one padded batch."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .._backend import composed, fused, is_eager, needs_gradient
from .._layout import compute_dtype
from .._planning.letterbox import FITS, Place, Recipe, place_of
from .._planning.sampling import MODES
from .operator import FLOATS, FLOATS_AND_UINT8, check_tensor
from .resample import LONGEST_AXIS, resample
from .value_scale_2d import as_tensor, normalize, value_scale_2d

Values = Tensor | float | Sequence[float]


class Placement(NamedTuple):
    """Where each image lies in the batch. Each is an [N, 2] tensor on the CPU."""

    scale: Tensor  # (x, y): the batch's pixels for one of the image's
    offset: Tensor  # (x, y): the padding before it
    size: Tensor  # (height, width), without the padding

    def restore(self, boxes: Tensor, index: int) -> Tensor:
        """Takes [..., 4] boxes or [..., 2] points from the batch to the pixels of image number `index`."""
        if not isinstance(boxes, Tensor) or not boxes.dim() or boxes.shape[-1] not in (2, 4):
            raise ValueError(
                f"restore: boxes must be a tensor of [..., 4] or [..., 2], not {getattr(boxes, 'shape', boxes)}"
            )
        if not -len(self.size) <= index < len(self.size):
            raise IndexError(f"restore: index is {index}, but the batch has {len(self.size)} image(s)")
        wide = boxes.to(compute_dtype(boxes.dtype))  # 16 bits would round a large photo's pixels
        offset, scale = (
            each[index].repeat(boxes.shape[-1] // 2).to(wide.dtype).to(wide.device)
            for each in (self.offset, self.scale)
        )
        return (wide - offset) / scale


def _groups(images: Any) -> list[Tensor]:
    """Each is [N, C, H, W] or [C, H, W]."""
    groups = list(images) if isinstance(images, (list, tuple)) else [images]
    if not groups:
        raise ValueError("dml::preprocess: images is an empty list")
    for number, each in enumerate(groups):
        name = "images" if each is images else f"images[{number}]"
        if not isinstance(each, Tensor):
            raise TypeError(f"dml::preprocess: {name} must be a tensor, not {type(each).__name__}")
        check_tensor("preprocess", name, each, FLOATS_AND_UINT8)
        if each.dim() not in (3, 4) or 0 in each.shape or max(each.shape) > LONGEST_AXIS:
            wanted = "[C, H, W] or [N, C, H, W], with sides of 1 to 2^24"
            raise ValueError(f"dml::preprocess: {name} must be {wanted}, not {list(each.shape)}")
        if each.shape[-3] != groups[0].shape[-3]:
            counts = f"{name} has {each.shape[-3]} channel(s), but images[0] has {groups[0].shape[-3]}"
            raise ValueError(f"dml::preprocess: {counts}{_hint(each) or _hint(groups[0])}")
    return groups


def _hint(image: Tensor) -> str:
    return ". An [H, W, C] image needs .permute(2, 0, 1)" if image.shape[-1] <= 4 < image.shape[-3] else ""


def _per_channel(name: str, values: Any, image: Tensor) -> Any:
    """A list with a number for each channel; or a tensor, if reading it would lose a gradient or wait for a GPU."""
    channels, is_number = image.shape[-3], isinstance(values, (int, float))
    if not is_number and not (isinstance(values, (list, tuple)) and all(type(x) in (int, float) for x in values)):
        values = as_tensor(values).flatten()
        values = values.tolist() if values.is_cpu and is_eager([values]) and not needs_gradient([values]) else values
    values = [values] if is_number else values
    if len(values) != 1 and len(values) != channels:  # under torch 2.4's compile, `in` misses a symbolic size
        counts = f"{name} has {len(values)} values, but the images have {channels} channel(s)"
        raise ValueError(f"dml::preprocess: {counts}{_hint(image)}")
    return values if isinstance(values, Tensor) else [float(values[i % len(values)]) for i in range(channels)]


def sides_of(op: str, name: str, size: Any) -> tuple[int, int]:
    try:
        height, width = map(operator.index, size if hasattr(size, "__len__") else (size, size))
    except (TypeError, ValueError):
        raise TypeError(f"dml::{op}: {name} must be an int or (height, width), not {size!r}") from None
    if not (1 <= height <= LONGEST_AXIS and 1 <= width <= LONGEST_AXIS):
        raise ValueError(f"dml::{op}: each side of {name} must be 1 to 2^24, not {(height, width)}")
    return height, width


def _definition(images: Tensor, place: Place, recipe: Recipe) -> Tensor:
    x = images if images.dim() == 4 else images[None]
    x = value_scale_2d(x, 1 / 255) if x.dtype is torch.uint8 else x.to(compute_dtype(x.dtype))
    x = resample(x, None, recipe.mode, [place.rows, place.columns])
    x = normalize(x.flip(1) if recipe.reversed else x, recipe.means, recipe.stds)
    fill = as_tensor(recipe.fills).to(x.dtype).to(x.device).view(1, -1, 1, 1)
    for dim, before, whole in (3, place.left, recipe.size[1]), (2, place.top, recipe.size[0]):
        sides = before, whole - before - x.shape[dim]
        first, last = (fill.expand([side if i == dim else n for i, n in enumerate(x.shape)]) for side in sides)
        x = torch.cat([each for each in (first, x, last) if each.shape[dim]], dim)
    return x.to(recipe.dtype).contiguous()


def preprocess(
    images: Tensor | Sequence[Tensor],
    size: int | Sequence[int],
    mean: Values = 0.0,
    std: Values = 1.0,
    *,
    mode: str = "linear",
    fit: str = "stretch",
    fill: Values = 0.0,
    reverse_channels: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Placement]:
    """Resize, normalize and pad images into one batch, in one pass for each.

    Args:
        images: [N, C, H, W], one [C, H, W], or a list of those in any sizes and strides. uint8 is divided by 255.
        size: The batch's (height, width), or an int for both.
        mean: One value, or one for each channel of the result.
        std: Likewise.
        mode: One of `resample`'s. "linear-antialias" is PIL's bilinear.
        fit: "stretch"; or keep the aspect and pad, with the image at the "top_left" or in the "center".
        fill: The padding's value in the result: one, or one for each channel.
        reverse_channels: Whether to turn BGR into RGB, or back.
        dtype: The batch's.
        device: Where the work is done. Images on the CPU are sent there as they are. The default is the first's device.

    Returns:
        The contiguous batch, and a `Placement`, whose `restore(boxes, index)` goes back to an image's pixels.

    Raises:
        ValueError: For a wrong shape, size, mode or fit, a wrong number of values, or a zero in `std`.
        TypeError: For a wrong type or dtype.

    Example:
        >>> frame = torch.zeros(360, 640, 3, dtype=torch.uint8)
        >>> batch, placement = preprocess(frame.permute(2, 0, 1), 320, fit="center", fill=114 / 255)
        >>> batch.shape, placement.restore(torch.tensor([0.0, 70, 320, 250]), 0).tolist()
        (torch.Size([1, 3, 320, 320]), [0.0, 0.0, 640.0, 360.0])
    """
    if has_torch_function(given := tuple(images) if isinstance(images, (list, tuple)) else (images,)):
        options: dict[str, Any] = {"mode": mode, "fit": fit, "fill": fill, "reverse_channels": reverse_channels}
        return handle_torch_function(preprocess, given, images, size, mean, std, **options, dtype=dtype, device=device)
    groups, size = _groups(images), sides_of("preprocess", "size", size)
    for name, value, choices in ("mode", mode, MODES), ("fit", fit, FITS), ("dtype", dtype, FLOATS):
        if value not in choices:
            raise ValueError(f"dml::preprocess: {name} must be one of {list(choices)}, not {value!r}")
    values = [_per_channel(*each, groups[0]) for each in (("mean", mean), ("std", std), ("fill", fill))]
    if isinstance(values[1], list) and 0 in values[1]:
        raise ValueError(f"dml::preprocess: std cannot hold a zero, but is {values[1]}")
    recipe = Recipe(size, mode, bool(reverse_channels), dtype, *values)
    places = [place_of(x.shape, size, fit) for x in groups]
    target = groups[0].device if device is None else torch.device(device)

    batch = None
    is_plain = all(x.dtype is not torch.float64 and (x.is_cpu or x.device == target) for x in groups)
    is_plain = is_plain and dtype is not torch.float64 and all(isinstance(each, list) for each in values)
    if is_plain and is_eager(groups) and not needs_gradient(groups):
        groups = [x if x.dtype is torch.uint8 else x.float() for x in groups]
        batch = fused("preprocess", target, lambda backend: backend.preprocess(groups, places, recipe, target))
    if batch is None:
        parts = zip(groups, places, strict=True)
        batch = torch.cat([composed("preprocess", _definition, x.to(target), place, recipe) for x, place in parts])

    counts = (x.shape[0] if x.dim() == 4 else 1 for x in groups)
    pairs = [(x.shape, at) for x, at, count in zip(groups, places, counts, strict=True) for _ in range(count)]
    return batch, Placement(
        torch.tensor([[at.columns / x[-1], at.rows / x[-2]] for x, at in pairs], dtype=torch.float64, device="cpu"),
        torch.tensor([[at.left, at.top] for _, at in pairs], device="cpu"),
        torch.tensor([[at.rows, at.columns] for _, at in pairs], device="cpu"),
    )

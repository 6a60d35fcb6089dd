"""An image's resample, whose last pass also normalizes and pads it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _cpu
from ..._planning.letterbox import Place, Recipe, axes_for
from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import check_size, on_adapter, output_like, packed_strides
from .resample_passes import COPIES, cheapest, filters_of, steps_of

_MOST_CHANNELS = 4  # as in preprocess.hlsl


def _steps(
    adapter: Adapter,
    shape: Any,
    strides: Any,
    dtypes: Any,
    batch: Any,
    first: int,
    place: Place,
    mode: str,
    reversed: bool,
) -> list[Packed]:
    """`shape` and `strides` are of [images, channels, height, width], and `first` is their place in the batch."""
    down, across = (filters_of(*each, False, adapter.device) for each in axes_for(shape, dtypes[0], place, mode))
    dims = {dim: (shape[dim], strides[dim]) for dim in range(-4, 0)}
    *earlier, last = cheapest({dim: shape[dim] for dim in dims}, {-2: down, -1: across})
    if len(last) == 1:  # only a pass down the columns can be the last
        *earlier, last = [*({-1: each} for each in across), *({-2: each} for each in down)]
    steps, source, dims = steps_of(adapter, earlier, dims, dtypes[0])
    _, channels, height, width = batch
    blocks = -(-place.top // COPIES) - (place.top - height) // COPIES
    fields: dict[str, Any] = {"input": source, "output": 1, "y_table": last[-2].words, "takes_numbers": True}
    fields |= {"x_table": last[-1].words if -1 in last else None, "first_image": first, "reversed": reversed}
    fields |= {f"{name}_stride": dims[dim][1] for dim, name in enumerate(("image", "channel", "y", "x"), -4)}
    fields |= dict.fromkeys(("means", "factors", "fills"), (0,) * _MOST_CHANNELS) | place._asdict()
    fields |= {"channels": channels, "height": height, "width": width, "OUTPUT": dtypes[1]}
    fields |= {"INPUT": torch.float32, "AXES": "down"} if earlier else {"INPUT": dtypes[0], "AXES": "both"}
    return [*steps, adapter.shader("preprocess", shape[0] * channels * blocks * width, **fields)]


def _dense(images: Tensor, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    """On the device, as planes or as whole pixels, whichever it is nearer to; and its strides there."""
    if images.stride(-3) != 1 or images.is_contiguous():
        return images.contiguous().to(device), tuple(packed_strides(images.shape))
    if images.is_cpu or not images.movedim(-3, -1).is_contiguous():
        pixels = images.movedim(-3, -1).contiguous().to(device)
    else:
        pixels = images
    channels, height, width = images.shape[-3:]
    return pixels, (channels * height * width, 1, width * channels, channels)


@on_adapter
def _place(adapter: Adapter, batch: Tensor, first: int, images: Tensor, place: Place, recipe: Recipe) -> int:
    """Returns the next place in the batch."""
    check_size(images.nbytes)
    (tensor, strides), shape = _dense(images, batch.device), (1, *images.shape)[-4:]
    layouts = shape, (0, *strides)[-4:], (images.dtype, batch.dtype), batch.shape
    numbers = [x for each in recipe.numbers(images.dtype) for x in [*each, 0, 0, 0][:_MOST_CHANNELS]]
    adapter.plan(_steps, *layouts, first, place, recipe.mode, recipe.reversed)(tensor, batch, numbers=numbers)
    return first + shape[0]


def preprocess(groups: list[Tensor], places: list[Place], recipe: Recipe, device: torch.device) -> Tensor:
    if len(recipe.fills) > _MOST_CHANNELS or recipe.dtype not in (torch.float32, torch.float16):
        raise Unsupported("its kernel takes up to four channels, and gives float32 or float16")
    count, first = sum(each.shape[:-3].numel() for each in groups), 0
    like = torch.empty(0, dtype=torch.float32, device="cpu").to(device)
    batch = output_like(like, (count, len(recipe.fills), *recipe.size), recipe.dtype)
    for images, place in zip(groups, places, strict=True):
        first = _place(batch, first, images, place, recipe)
    return batch


@probes("preprocess")
def _(adapter: Adapter, input: torch.dtype, output: torch.dtype, axes: str) -> Iterator[Pair]:
    mode, images = "linear" if axes == "both" else "cubic-antialias", [noise((3, 40, 50), input)]
    args = [Place(3, 2, 11, 13)], Recipe((20, 17), mode, True, output, [0.1, 0.2, 0.3], [1, 2, 3], [4, 5, 6])
    yield taken(preprocess(images, *args, adapter.device)), _cpu.preprocess(images, *args, torch.device("cpu"))

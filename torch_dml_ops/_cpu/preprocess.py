from array import array
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._planning.cache import cache_by_bytes
from .._planning.filters import table_of
from .._planning.letterbox import Place, Recipe, axes_for
from .._planning.tables import Table
from .core import kernel
from .resample import AXES, TableFields, described

_MOST_INTERLEAVED = 4  # channels
_preprocess = kernel(
    "preprocess",
    **dict.fromkeys(("input", "output", "means", "factors", "fills"), c_void_p),
    **dict.fromkeys(("channels", "height", "width", *Place._fields, "reversed", "interleaved"), c_int64),
    axes=TableFields * AXES,
)


class _Plan(NamedTuple):
    axes: Any  # the kernel's, which point into `tables`
    tables: list[Table]

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)


@cache_by_bytes
def _plan(shape: torch.Size, dtype: torch.dtype, place: Place, mode: str, interleaved: bool) -> _Plan:
    tables = [table_of(*each, False, torch.float32) for each in axes_for(shape, dtype, place, mode)]
    channels, sides = [described(shape[0])], [described(table.inputs, table) for table in tables]
    in_memory = [described(1)] * 2 + (sides + channels if interleaved else channels + sides)
    return _Plan((TableFields * AXES)(*in_memory), tables)


def preprocess(groups: list[Tensor], places: list[Place], recipe: Recipe, device: torch.device) -> Tensor:
    pairs = [
        (x, place)
        for group, place in zip(groups, places, strict=True)
        for x in (group if group.dim() == 4 else [group])
    ]
    batch = torch.empty(len(pairs), len(recipe.fills), *recipe.size, dtype=torch.float32, device=device)
    for number, (image, place) in enumerate(pairs):
        channels, height, width = image.shape
        interleaved = 1 < channels <= _MOST_INTERLEAVED and image.stride(0) == 1
        if image.stride() != ((1, width * channels, channels) if interleaved else (height * width, width, 1)):
            image = image.permute(1, 2, 0).contiguous().permute(2, 0, 1) if interleaved else image.contiguous()
        means, factors, fills = (array("f", each) for each in recipe.numbers(image.dtype))
        plan = _plan(image.shape, image.dtype, place, recipe.mode, interleaved)
        _preprocess(
            image.dtype,
            input=image.data_ptr(),
            output=batch.data_ptr() + 4 * number * batch.stride(0),
            means=means.buffer_info()[0],
            factors=factors.buffer_info()[0],
            fills=fills.buffer_info()[0],
            channels=channels,
            height=recipe.size[0],
            width=recipe.size[1],
            reversed=recipe.reversed,
            interleaved=interleaved,
            axes=plan.axes,
            **place._asdict(),
        )
    return batch.to(recipe.dtype)

"""What a preprocess call asks of a backend."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .sampling import Axis, Rule

FITS = "stretch", "top_left", "center"


class Place(NamedTuple):
    """Of an image in the batch."""

    top: int
    left: int
    rows: int
    columns: int


class Recipe(NamedTuple):
    size: tuple[int, int]
    mode: str
    reversed: bool
    dtype: torch.dtype
    means: list[float]  # each has a value for every channel of the result
    stds: list[float]
    fills: list[float]

    def numbers(self, dtype: torch.dtype) -> tuple[list[float], ...]:
        """The means, factors and fills for an image of this dtype."""
        white = 255 if dtype is torch.uint8 else 1
        return [white * mean for mean in self.means], [1 / (white * std) for std in self.stds], self.fills


def place_of(shape: Sequence[int], size: Sequence[int], fit: str) -> Place:
    if fit == "stretch":
        return Place(0, 0, size[0], size[1])
    height, width = int(shape[-2]), int(shape[-1])  # a trace has tensors for them
    zoom = min(size[0] / height, size[1] / width)
    rows, columns = max(round(height * zoom), 1), max(round(width * zoom), 1)
    is_centred = int(fit == "center")
    return Place((size[0] - rows) // 2 * is_centred, (size[1] - columns) // 2 * is_centred, rows, columns)


def axes_for(shape: Sequence[int], dtype: torch.dtype, place: Place, mode: str) -> list[tuple[Axis, Rule]]:
    """Down and across."""

    def picks(axis: Axis) -> bool:
        """Shrunk by an odd whole number, every sample lies on a cell. Only a NaN in the next would still count."""
        is_on_cells = mode in ("linear", "cubic") and axis.cells % (2 * axis.samples) == axis.samples
        return axis.cells == axis.samples or (is_on_cells and dtype is torch.uint8 and axis.cells < 2**22)

    axes = Axis(shape[-2], place.rows), Axis(shape[-1], place.columns)
    return [(axis, Rule("nearest" if picks(axis) else mode, "half_pixel")) for axis in axes]

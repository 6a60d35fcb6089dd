"""What a resample call asks of a backend."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Coordinates(IntEnum):
    half_pixel = 0
    asymmetric = 1
    align_corners = 2


class Rule(NamedTuple):
    linear: bool
    coordinates: Coordinates


class Axis(NamedTuple):
    cells: int  # the forward's input size
    samples: int  # and its output size
    scale: float = 0.0  # 0 where the sizes decide

    def is_copy(self, rule: Rule) -> bool:
        ignores_scale = rule.linear or rule.coordinates is Coordinates.align_corners
        return self.cells == self.samples and (ignores_scale or self.scale in (0, 1))


def output_shape(shape: Sequence[int], axes: Sequence[Axis], adjoint: bool) -> tuple[int, ...]:
    return (*shape[: -len(axes)], *[axis.cells if adjoint else axis.samples for axis in axes])

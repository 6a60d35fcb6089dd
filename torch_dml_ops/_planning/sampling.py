"""What a resample call asks of a backend."""

from collections.abc import Sequence
from typing import NamedTuple

MODES = "nearest", "linear", "cubic", "area", "linear-antialias", "cubic-antialias", "lanczos-antialias"
COORDINATES = "half_pixel", "asymmetric", "align_corners"


class Rule(NamedTuple):
    mode: str
    coordinates: str


class Axis(NamedTuple):
    cells: int  # the forward's input size
    samples: int  # and its output size
    scale: float = 0.0  # 0 where the sizes decide

    def is_copy(self, rule: Rule) -> bool:
        heeds_scale = rule.mode in ("nearest", "cubic") and rule.coordinates != "align_corners"
        return self.cells == self.samples and (not heeds_scale or self.scale in (0, 1))


def output_shape(shape: Sequence[int], axes: Sequence[Axis], adjoint: bool) -> tuple[int, ...]:
    return (*shape[: -len(axes)], *[axis.cells if adjoint else axis.samples for axis in axes])

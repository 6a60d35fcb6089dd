"""The geometry of the deformable operators, as every backend takes it."""

from typing import NamedTuple


class Level(NamedTuple):
    """One map of deformable attention, and how many points a query takes from it."""

    height: int
    width: int
    points: int


Levels = tuple[Level, ...]


class Side(NamedTuple):
    """One axis of a deformable convolution."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int
    dilation: int


class Convolution(NamedTuple):
    y: Side
    x: Side
    groups: int
    offset_groups: int

    @property
    def pixels(self) -> int:
        """In a plane of the output."""
        return self.y.output * self.x.output

    @property
    def kernel(self) -> int:
        return self.y.kernel * self.x.kernel

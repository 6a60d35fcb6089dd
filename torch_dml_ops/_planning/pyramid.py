"""Which level of a feature pyramid a box is pooled from."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor


class Pyramid(NamedTuple):
    scales: tuple[float, ...]
    bins: tuple[int, int]
    takes_maxima: bool
    ratio: int  # 0 is adaptive
    aligned: bool
    canonical_size: float
    canonical_level: int
    finest: int  # the level of the first map
    coarsest: int

    def level_of_area(self, areas: Tensor) -> Tensor:
        """Counted from the finest, with torchvision's roundings. An area that is negative or NaN gets that one."""
        levels = (self.canonical_level + (areas.sqrt() / self.canonical_size).log2() + 1e-6).floor()
        return torch.where(areas > 0, levels.clamp(self.finest, self.coarsest) - self.finest, 0.0).long()

    def levels(self, rois: Tensor) -> Tensor:
        return self.level_of_area((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2]))

    def rows_by_level(self, rois: Tensor) -> list[Tensor]:
        """For boxes on the CPU."""
        levels = self.levels(rois).numpy()
        return [torch.from_numpy((levels == level).nonzero()[0]) for level in range(len(self.scales))]


@lru_cache(64)
def least_area(pyramid: Pyramid, level: int) -> int:
    """The bits of the least float32 area that gets this level or a later one. A GPU's own logarithm could miss it."""

    def level_of(bits: int) -> int:
        return int(pyramid.level_of_area(torch.tensor([bits], dtype=torch.int32, device="cpu").view(torch.float32)))

    return bisect_left(range(0x7F800001), level, key=level_of)  # up to infinity

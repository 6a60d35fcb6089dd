"""grid_sample, and torchvision's detection operators if it is installed."""

import sys

from ..._directml.grid_sample import grid_sampler_2d, grid_sampler_2d_backward
from ..registry import overload
from ..rule import Rule
from ..torchvision import KERNELS

_SHADERS = {"aten::grid_sampler_2d": grid_sampler_2d, "aten::grid_sampler_2d_backward": grid_sampler_2d_backward}

RULES = [
    Rule(overload(name), instead=kernel, only_moves=True, why="torch-directml has no kernel")
    for name, kernel in _SHADERS.items()
] + [
    Rule(overload(name), instead=kernel, only_moves=True, why="This package's own operator serves it")
    for name, kernel in KERNELS.items()
    if sys.modules.get("torchvision")
]

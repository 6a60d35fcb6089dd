"""torchvision's detection operators, if it is installed."""

import sys

from ..registry import overload
from ..rule import Rule
from ..torchvision import KERNELS

RULES = [
    Rule(overload(name), instead=kernel, only_moves=True, why="This package's own operator serves it")
    for name, kernel in KERNELS.items()
    if sys.modules.get("torchvision")
]

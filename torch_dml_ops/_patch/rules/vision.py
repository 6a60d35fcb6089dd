"""grid_sample, and torchvision's detection operators once it is imported."""

from functools import cache

import torch

from ..._directml.operators.grid_sample import grid_sampler_2d, grid_sampler_2d_backward
from ..._registry import overload
from ..rule import Rule
from ..torchvision import KERNELS

aten = torch.ops.aten
_LACKING = "torch-directml has no kernel for it"

RULES = [
    Rule(aten.grid_sampler_2d.default, instead=grid_sampler_2d, takes_float64=True, why=_LACKING),
    Rule(aten.grid_sampler_2d_backward.default, instead=grid_sampler_2d_backward, takes_float64=True, why=_LACKING),
]


@cache
def add_torchvisions() -> list[Rule]:
    why = "This package's own operator serves it"
    rules = [Rule(overload(name), instead=kernel, takes_float64=True, why=why) for name, kernel in KERNELS.items()]
    RULES.extend(rules)
    return rules

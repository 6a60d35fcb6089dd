"""A probe runs one shader or descriptor on known values, before an adapter first trusts it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]  # what the GPU gave, and what is right; both on the CPU
Probe = TypeVar("Probe", bound=Callable[..., Iterable[Pair]])

HALF_AND_SINGLE = torch.float16, torch.float32
PROBES: dict[str, tuple[Callable[..., Iterable[Pair]], bool]] = {}


def probes(*programs: str, exact: bool = False) -> Callable[[Probe], Probe]:
    """Registers probe(adapter, **variant), with the variant's names in small letters.

    Its calls must reach that variant of these programs. Any others that they reach are checked first.
    """

    def register(probe: Probe) -> Probe:
        PROBES.update(dict.fromkeys(programs, (probe, exact)))
        return probe

    return register


def noise(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """The same values each time, drawn without touching torch's generator."""
    values = np.random.default_rng(0).uniform(*((0, 256) if dtype is torch.uint8 else (-1, 1)), shape)
    return torch.from_numpy(values).to(dtype)


def taken(result: Tensor) -> Tensor:
    """Reads it back and overwrites it. In a recycled buffer, it would pass a later program that writes nothing."""
    values = result.cpu()
    result.copy_(torch.full_like(values, 99))
    return values


def passes(program: str, adapter: Any, variant: dict[str, Any]) -> bool:
    """Whether each result is within float32's rounding of the sums, and then one rounding to its dtype."""
    probe, exact = PROBES[program]

    def agree(actual: Tensor, expected: Tensor) -> bool:
        if expected.is_floating_point():
            rtol, atol = torch.finfo(expected.dtype).eps, 1e-5
        else:
            rtol, atol = 0, int(expected.dtype is torch.uint8)
        return torch.allclose(actual.double(), expected.double(), rtol * (not exact), atol * (not exact), True)

    return all(agree(*pair) for pair in probe(adapter, **{key.lower(): value for key, value in variant.items()}))

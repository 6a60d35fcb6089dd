"""GradScaler's two operators."""

import torch
from torch import Tensor

from ..rule import Rule
from ..tensors import require

aten = torch.ops.aten


def _are_numbers(dtype: torch.dtype, device: torch.device, *tensors: Tensor) -> bool:
    return all(each.numel() == 1 and each.dtype is dtype and each.device == device for each in tensors)


def _check_and_unscale_(grads: list[Tensor], found: Tensor, factor: Tensor) -> None:
    require(_are_numbers(torch.float32, found.device, found, factor))
    require(all(each.dtype in (torch.float32, torch.float16) and each.device == found.device for each in grads))
    if grads:
        # x - x is 0 if x is finite, and else NaN. A sum of the gradients themselves could overflow.
        found.masked_fill_(torch.stack([(each - each).sum() for each in grads]).sum().isnan(), 1)
    factor = factor.view(())
    for each in grads:
        # The factor can be too small for float16.
        each.mul_(factor) if each.dtype is torch.float32 else each.copy_(each.float() * factor)


def _update_scale_(scale: Tensor, steps: Tensor, found: Tensor, growth: float, backoff: float, interval: int) -> Tensor:
    """`steps` counts those since the scale changed."""
    require(_are_numbers(torch.float32, scale.device, scale, found) and _are_numbers(torch.int32, scale.device, steps))
    overflowed, counted, grown = found.view(()) != 0, steps.view(()) + 1, scale * growth
    is_due = counted == interval
    scale.copy_(torch.where(overflowed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    steps.copy_(counted.masked_fill_(overflowed | is_due, 0))
    return scale


RULES = [
    Rule(aten._amp_foreach_non_finite_check_and_unscale_.default, instead=_check_and_unscale_, why="Has no kernel"),
    Rule(aten._amp_update_scale_.default, instead=_update_scale_, why="Has no kernel"),
]

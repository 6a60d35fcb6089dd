"""How the checks of the rules lay out their tensors, and what counts as the CPU's answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._directml.aten.strided import TYPES

HELD = tuple(TYPES)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 5e-3}
# What is left of terms of up to 100 that cancel. float16 is summed in float32.
_CANCELLED = {torch.float64: 1e-14, torch.float32: 1e-5, torch.float16: 1e-5}


class Unheld(Exception):
    """DirectML has no such tensor."""


def strided(values: Tensor, device: Any, offset: int, gap: int = 2, reverse: bool = True) -> Tensor:
    """The values in a view at this offset, with gaps between them and the axes in reverse order. Ones lie around it."""
    strides, step = [0] * values.dim(), gap
    for axis in range(values.dim())[:: 1 if reverse else -1]:
        strides[axis], step = step, step * max(values.shape[axis], 1)
    memory = torch.ones(offset + step + 5, dtype=values.dtype)
    memory.as_strided(values.shape, strides, offset).copy_(values)
    return memory.to(device).as_strided(values.shape, strides, offset)


def on_host(results: Any) -> list[Any]:
    found = tree_leaves(results)
    if any(isinstance(x, torch.Tensor) and (x.dtype not in HELD or x.layout is not torch.strided) for x in found):
        raise Unheld
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in found]


def _allowance(want: Tensor, typical: Callable[[Tensor], Tensor]) -> float:
    sizes = want[want.isfinite() & (want != 0)].double().abs()
    return max(TOLERANCES[want.dtype] * typical(sizes).item() if sizes.numel() else 0, _CANCELLED[want.dtype])


def difference(found: list[Any], expected: list[Any], typical: Any = torch.median) -> str | None:
    """What differs by more than rounding, or None. Rounding is a share of the value and of the typical one."""
    if len(found) != len(expected):
        return f"{len(found)} results, not {len(expected)}"
    for number, (got, want) in enumerate(zip(found, expected, strict=True)):
        if got is None or want is None or isinstance(want, (str, torch.dtype)):
            if got is not want and (got is None or want is None or got != want):
                return f"result {number} is {got}, not {want}"
            continue
        got, want = torch.as_tensor(got), torch.as_tensor(want)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"result {number} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        if want.is_floating_point():
            allowed = TOLERANCES[want.dtype], _allowance(want, typical)
            bad = ~torch.isclose(got.double(), want.double(), *allowed, equal_nan=True)
        else:
            bad = got != want
        if bad.any():
            where = f"{int(bad.sum())} of {bad.numel()} values, from number {int(bad.flatten().byte().argmax())}"
            return f"result {number} has {got[bad][:3].tolist()} for {want[bad][:3].tolist()} in {where}"
    return None

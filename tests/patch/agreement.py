"""How the tests of the rules lay out their tensors, and what counts as the CPU's answer."""

import torch
from torch.utils._pytree import tree_leaves

HELD = (
    torch.float32,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 5e-3}


class Unheld(Exception):
    """DirectML has no such tensor."""


def strided(values, device, offset, gap=2, reverse=True):
    """The values in a view at this offset, with gaps between them and the axes in reverse order. Ones lie around it."""
    strides, step = [0] * values.dim(), gap
    for axis in range(values.dim())[:: 1 if reverse else -1]:
        strides[axis], step = step, step * max(values.shape[axis], 1)
    memory = torch.ones(offset + step + 5, dtype=values.dtype)
    memory.as_strided(values.shape, strides, offset).copy_(values)
    return memory.to(device).as_strided(values.shape, strides, offset)


def on_host(results):
    found = tree_leaves(results)
    if any(isinstance(x, torch.Tensor) and (x.dtype not in HELD or x.layout is not torch.strided) for x in found):
        raise Unheld
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in found]


def difference(found, expected, typical=torch.median):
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
            finite, share = want[want.isfinite()].double().abs(), TOLERANCES[want.dtype]
            scale = max(typical(finite).item() if finite.numel() else 0, 1)
            bad = ~torch.isclose(got.double(), want.double(), share, share * scale, equal_nan=True)
        else:
            bad = got != want
        if bad.any():
            where = f"{int(bad.sum())} of {bad.numel()} values, from number {int(bad.flatten().byte().argmax())}"
            return f"result {number} has {got[bad][:3].tolist()} for {want[bad][:3].tolist()} in {where}"
    return None

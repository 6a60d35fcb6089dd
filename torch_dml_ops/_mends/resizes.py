"""torch-directml's linear resizes place their samples wrongly."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

# ATen's name for each resize: its number of axes, mode and coordinates.
_RESIZES = {
    **{f"upsample_nearest{axes}d": (axes, "nearest", "asymmetric") for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": (axes, "nearest", "half_pixel") for axes in (1, 2, 3)},
    **{
        f"upsample_{prefix}linear{axes}d": (axes, "linear", "half_pixel")
        for axes, prefix in enumerate(("", "bi", "tri"), 1)
    },
}


def _resize(
    axes: int, mode: str, coordinates: str, backward: bool, input: Tensor, size: list[int], *rest: Any
) -> Tensor:
    """ATen passes the input's size for a backward, then align_corners for linear, then any scales."""
    options = list(rest)
    input_size = (options.pop(0) if backward else input.shape)[-axes:]
    if mode == "linear" and options.pop(0):
        coordinates = "align_corners"
    given = [scale if scale and scale > 0 else 0.0 for scale in options] + [0.0] * (axes - len(options))
    scales = (
        [scale or new / old for scale, new, old in zip(given, size, input_size, strict=True)] if any(given) else None
    )
    if backward:
        return torch.ops.dml._resample_backward(input, scales, mode, input_size, coordinates)
    return torch.ops.dml.resample(input, scales, mode, size, coordinates)


KERNELS = {
    f"aten::{name}{suffix}": partial(_resize, *how, bool(suffix))
    for name, how in _RESIZES.items()
    for suffix in ("", "_backward")
}

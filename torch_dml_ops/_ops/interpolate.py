"""torch.nn.functional.interpolate, on dml::resample."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .resample import resample


def _per_axis(value: Any, axes: int, number: type) -> Any:
    """A list from whatever eager callers bring: a number, a tuple, a torch.Size, an array."""
    if value is None:
        return None
    values = list(value) if isinstance(value, (list, tuple)) or getattr(value, "ndim", False) else [value] * axes
    return [float(each) for each in values] if number is float else values


def interpolate(
    input: Tensor,
    size: int | list[int] | None = None,
    scale_factor: float | list[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """torch.nn.functional.interpolate. Modes other than nearest and linear ones, and antialias, go to torch."""
    if has_torch_function_unary(input):
        return handle_torch_function(
            interpolate, (input,), input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )
    axes = input.dim() - 2
    sizes: list[int] | None = None
    scales: list[float] | None = None
    if torch.jit.is_scripting():
        if size is not None:
            sizes = [size] * axes if isinstance(size, int) else size
        if scale_factor is not None:
            scales = [scale_factor] * axes if isinstance(scale_factor, float) else scale_factor
    else:
        sizes, scales = _per_axis(size, axes, int), _per_axis(scale_factor, axes, float)

    linear_modes = ["linear", "bilinear", "trilinear"]
    linear = mode in linear_modes
    if antialias or not (linear or mode in ["nearest", "nearest-exact"]):
        return torch.nn.functional.interpolate(
            input, sizes, scales, mode, align_corners, recompute_scale_factor, antialias
        )

    if not 1 <= axes <= 3 or (linear and mode != linear_modes[axes - 1]):
        raise ValueError(f"interpolate: mode '{mode}' cannot resize an input of {input.dim()} dimensions")
    if align_corners is not None and not linear:
        raise ValueError(f"interpolate: align_corners cannot be set with mode '{mode}'")
    if (sizes is None) == (scales is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if (sizes is not None and len(sizes) != axes) or (scales is not None and len(scales) != axes):
        raise ValueError(f"interpolate: size or scale_factor must have a value for each of input's {axes} spatial axes")
    if recompute_scale_factor is not None and recompute_scale_factor:
        if scales is None:
            raise ValueError("interpolate: recompute_scale_factor needs scale_factor, not size")
        sizes, scales = [_scaled(input.size(2 + i), scale, 2 + i) for i, scale in enumerate(scales)], None

    coordinates = "asymmetric" if mode == "nearest" else "half_pixel"
    if align_corners is not None and align_corners:
        coordinates = "align_corners"
    return resample(input, scales, "linear" if linear else "nearest", sizes, coordinates)


def _scaled(size: int, scale: float, axis: int) -> int:
    if not 0 < scale < float("inf"):
        raise ValueError(f"interpolate: the scale_factor of axis {axis} must be positive and finite, not {scale}")
    if not torch.jit.is_scripting():
        return (size.double() * scale).long() if isinstance(size, Tensor) else torch.sym_int(size * scale)
    return int(size * scale)

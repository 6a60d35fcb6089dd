"""torch.nn.functional.interpolate, on dml::resample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .resample import resample


def _per_axis(value: Any, axes: int) -> Any:
    """A list from whatever eager callers bring: a number, a tuple, a torch.Size, an array."""
    if value is None:
        return None
    is_sequence = isinstance(value, (list, tuple)) or (isinstance(value, (np.ndarray, Tensor)) and value.ndim > 0)
    return list(value) if is_sequence else [value] * axes


def _mode_of(mode: str, axes: int, antialias: bool) -> str:
    """resample's name for one of torch's modes."""
    name, needed_axes = mode, axes
    if mode in ["linear", "bilinear", "trilinear"]:
        name, needed_axes = "linear", 2 if mode == "bilinear" else 1 if mode == "linear" else 3
    elif mode in ["nearest", "nearest-exact"]:
        name = "nearest"
    elif mode == "bicubic":
        name, needed_axes = "cubic", 2
    elif mode == "lanczos" and antialias:
        needed_axes = 2
    elif mode != "area":
        raise NotImplementedError(f"interpolate: there is no mode '{mode}' with antialias={antialias}")
    if axes != needed_axes or not 1 <= axes <= 3:
        raise ValueError(f"interpolate: mode '{mode}' cannot resize an input of {axes + 2} dimensions")
    if antialias and mode not in ["bilinear", "bicubic", "lanczos"]:
        raise ValueError(f"interpolate: antialias cannot be set with mode '{mode}'")
    return name + "-antialias" if antialias else name


def interpolate(
    input: Tensor,
    size: int | list[int] | None = None,
    scale_factor: float | list[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """torch.nn.functional.interpolate, on `resample`.

    Args:
        input: Floating-point or uint8 values, [N, C] and then one to three spatial axes.
        size: The new length of every spatial axis, or of each.
        scale_factor: In place of `size`, a factor for every spatial axis, or for each.
        mode: "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "lanczos" or "area".
        align_corners: Whether the first and last samples lie on the first and last cells.
        recompute_scale_factor: Whether `scale_factor` only gives the size, which then places the samples.
        antialias: Whether a bilinear, bicubic or Lanczos filter widens as the image shrinks.

    Returns:
        The resized input, with the strides that torch gives.

    Raises:
        ValueError: For arguments that do not fit each other or `input`.
        NotImplementedError: For an unknown mode.
        TypeError: For a wrong dtype.

    Example:
        >>> interpolate(torch.tensor([[[0.0, 4.0]]]), 4, mode="linear").tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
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
        sizes, scales = _per_axis(size, axes), _per_axis(scale_factor, axes)

    our_mode = _mode_of(mode, axes, antialias)
    if align_corners is not None and (our_mode in ["nearest", "area"] or (align_corners and mode == "lanczos")):
        raise ValueError(f"interpolate: align_corners cannot be set with mode '{mode}'")
    if (sizes is None) == (scales is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if (sizes is not None and len(sizes) != axes) or (scales is not None and len(scales) != axes):
        raise ValueError(f"interpolate: size or scale_factor must have a value for each of input's {axes} spatial axes")
    recompute = recompute_scale_factor is not None and recompute_scale_factor
    if recompute and scales is None:
        raise ValueError("interpolate: recompute_scale_factor needs scale_factor, not size")
    if recompute or mode == "area":
        if scales is not None:  # in the scale's own arithmetic, which may be NumPy's float32
            sizes = [_scaled(input.size(2 + i), scale, 2 + i) for i, scale in enumerate(scales)]
        scales = None
    elif scales is not None:
        scales = [float(scale) for scale in scales]

    coordinates = "asymmetric" if mode == "nearest" else "half_pixel"
    if align_corners is not None and align_corners:
        coordinates = "align_corners"
    return resample(input, scales, our_mode, sizes, coordinates)


def _scaled(size: int, scale: float, axis: int) -> int:
    if not 0 < scale < float("inf"):
        raise ValueError(f"interpolate: the scale_factor of axis {axis} must be positive and finite, not {scale}")
    if not torch.jit.is_scripting():
        return (size.double() * scale).long() if isinstance(size, Tensor) else torch.sym_int(size * scale)
    return int(size * scale)

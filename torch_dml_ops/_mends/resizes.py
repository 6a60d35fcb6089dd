"""torch-directml misplaces linear samples and area windows, and sends the other filters through the CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._shared import with_out

# ATen's name for each resize: its number of axes, mode and coordinates.
_RESIZES = {
    **{f"upsample_nearest{axes}d": (axes, "nearest", "asymmetric") for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": (axes, "nearest", "half_pixel") for axes in (1, 2, 3)},
    "upsample_linear1d": (1, "linear", "half_pixel"),
    "upsample_bilinear2d": (2, "linear", "half_pixel"),
    "upsample_trilinear3d": (3, "linear", "half_pixel"),
    "upsample_bicubic2d": (2, "cubic", "half_pixel"),
    "_upsample_bilinear2d_aa": (2, "linear-antialias", "half_pixel"),
    "_upsample_bicubic2d_aa": (2, "cubic-antialias", "half_pixel"),
}


def _resize(
    axes: int, mode: str, coordinates: str, backward: bool, input: Tensor, size: list[int], *rest: Any
) -> Tensor:
    """ATen passes the input's size for a backward, then align_corners unless for nearest, then any scales."""
    options = list(rest)
    input_size = (options.pop(0) if backward else input.shape)[-axes:]
    if mode != "nearest" and options.pop(0):
        coordinates = "align_corners"
    given = [scale if scale and scale > 0 else 0.0 for scale in options] + [0.0] * (axes - len(options))
    scales = (
        [scale or new / old for scale, new, old in zip(given, size, input_size, strict=True)] if any(given) else None
    )
    if backward:
        return torch.ops.dml._resample_backward(input, scales, mode, input_size, coordinates)
    if input.dtype in (torch.bool, torch.int8) and mode in ("nearest", "linear"):  # torch-directml takes these too
        return torch.ops.dml.resample(input.float(), scales, mode, size, coordinates).round().to(input.dtype)
    return torch.ops.dml.resample(input, scales, mode, size, coordinates)


def _pool(axes: int, input: Tensor, size: list[int]) -> Tensor:
    if len(size) != axes or input.dim() - axes not in (1, 2):
        raise ValueError(f"adaptive_avg_pool{axes}d cannot pool an input of shape {list(input.shape)} to {size}")
    if min(size) == 0:
        return input.new_empty(*input.shape[:-axes], *size)
    return torch.ops.dml.resample(input, None, "area", size)


def _pool_backward(axes: int, grad: Tensor, input: Tensor) -> Tensor:
    if not grad.numel():
        return torch.zeros_like(input)
    return torch.ops.dml._resample_backward(grad, None, "area", input.shape[-axes:], "half_pixel")


_FORWARD = {name: partial(_resize, *how, False) for name, how in _RESIZES.items()}
_BACKWARD = {f"{name}_backward": partial(_resize, *how, True) for name, how in _RESIZES.items()}
_POOLS = {
    f"_adaptive_avg_pool{axes}d{suffix}": partial(kernel, axes)
    for axes in (2, 3)
    for suffix, kernel in (("", _pool), ("_backward", _pool_backward))
}
KERNELS = {
    **{f"aten::{name}": kernel for name, kernel in (_FORWARD | _BACKWARD | _POOLS).items()},
    **{f"aten::{name}.out": with_out(kernel) for name, kernel in (_FORWARD | _POOLS).items()},
    **{f"aten::{name}.grad_input": with_out(kernel) for name, kernel in _BACKWARD.items()},
    "aten::adaptive_avg_pool2d.out": with_out(partial(_pool, 2)),
    "aten::adaptive_avg_pool3d.out": with_out(partial(_pool, 3)),
    "aten::adaptive_avg_pool3d_backward.grad_input": with_out(partial(_pool_backward, 3)),
}

"""torch's resizes and adaptive averages, by dml::resample."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..rule import Repeated, Rule
from ..tensors import require

aten = torch.ops.aten


def _resize(mode: str, coordinates: str, backward: bool, input: Tensor, size: list[int], *rest: Any) -> Tensor:
    """ATen passes the input's size for a backward, then align_corners unless for nearest, then any scales."""
    axes, options = len(size), list(rest)
    require(input.dim() == axes + 2 and min(size) > 0 and min(input.shape[1:]) > 0)
    input_size = (options.pop(0) if backward else input.shape)[-axes:]
    if mode != "nearest" and options.pop(0):
        coordinates = "align_corners"
    given = [scale if scale and scale > 0 else 0.0 for scale in options] + [0.0] * (axes - len(options))
    scales = (
        [scale or new / old for scale, new, old in zip(given, size, input_size, strict=True)] if any(given) else None
    )
    if backward:
        return torch.ops.dml._resample_backward(input, scales, mode, input_size, coordinates)
    if input.dtype in (torch.bool, torch.int8) and mode == "linear":  # torch-directml takes these too
        return torch.ops.dml.resample(input.float(), scales, mode, size, coordinates).round().to(input.dtype)
    require(input.is_floating_point() or input.dtype in (torch.uint8, *(torch.bool, torch.int8) * (mode == "nearest")))
    return torch.ops.dml.resample(input, scales, mode, size, coordinates)


def _pool(axes: int, input: Tensor, size: list[int]) -> Tensor:
    require(len(size) == axes and input.dim() - axes in (1, 2) and min(input.shape[-axes:]) > 0)
    require(input.is_floating_point())
    if min(size) == 0:
        return input.new_empty(*input.shape[:-axes], *size)
    return torch.ops.dml.resample(input if input.dim() > axes + 1 else input.contiguous(), None, "area", size)


def _pool_backward(axes: int, grad: Tensor, input: Tensor) -> Tensor:
    if not grad.numel():
        return torch.zeros_like(input)
    return torch.ops.dml._resample_backward(grad, None, "area", input.shape[-axes:], "half_pixel")


_WHY = "Misplaces linear samples and area windows, and lacks most other filters"


def _resizes(mode: str, coordinates: str, forwards: list[Any], backwards: list[Any]) -> list[Rule]:
    return [
        Repeated([form for op in ops for form in (op.default, getattr(op, out))], instead=kernel, why=_WHY)
        for ops, out, kernel in (
            (forwards, "out", partial(_resize, mode, coordinates, False)),
            (backwards, "grad_input", partial(_resize, mode, coordinates, True)),
        )
    ]


RULES = [
    *_resizes(
        "nearest",
        "asymmetric",
        [aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d],
        [aten.upsample_nearest1d_backward, aten.upsample_nearest2d_backward, aten.upsample_nearest3d_backward],
    ),
    *_resizes(
        "nearest",
        "half_pixel",
        [aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d],
        [
            aten._upsample_nearest_exact1d_backward,
            aten._upsample_nearest_exact2d_backward,
            aten._upsample_nearest_exact3d_backward,
        ],
    ),
    *_resizes(
        "linear",
        "half_pixel",
        [aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d],
        [aten.upsample_linear1d_backward, aten.upsample_bilinear2d_backward, aten.upsample_trilinear3d_backward],
    ),
    *_resizes("cubic", "half_pixel", [aten.upsample_bicubic2d], [aten.upsample_bicubic2d_backward]),
    *_resizes(
        "linear-antialias", "half_pixel", [aten._upsample_bilinear2d_aa], [aten._upsample_bilinear2d_aa_backward]
    ),
    *_resizes("cubic-antialias", "half_pixel", [aten._upsample_bicubic2d_aa], [aten._upsample_bicubic2d_aa_backward]),
    Repeated(
        [aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.out, aten.adaptive_avg_pool2d.out],
        instead=partial(_pool, 2),
        why=_WHY,
    ),
    Repeated(
        [aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool2d_backward.out],
        instead=partial(_pool_backward, 2),
        why=_WHY,
    ),
    Repeated([aten._adaptive_avg_pool3d.default, aten.adaptive_avg_pool3d.out], instead=partial(_pool, 3), why=_WHY),
    Repeated(
        [aten._adaptive_avg_pool3d_backward.default, aten.adaptive_avg_pool3d_backward.grad_input],
        instead=partial(_pool_backward, 3),
        why=_WHY,
    ),
]

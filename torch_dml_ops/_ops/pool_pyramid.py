"""pool_pyramid: roi_align or roi_pool, with each box from its level of a feature pyramid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .. import _directml
from .._backend import composed, fused, is_eager, needs_gradient
from .._layout import compute_dtype
from .._planning.pyramid import Pyramid
from .boxes import as_pair, check_bins, check_tensors, for_backend, numbered
from .roi_align import check_ratio

ops = torch.ops.dml


def _definition(rois: Tensor, maps: list[Tensor], pyramid: Pyramid) -> Tensor:
    """No shape depends on the boxes. A level pools an empty box for those of the others."""
    rois = rois.detach().to(compute_dtype(maps[0].dtype))
    levels = pyramid.levels(rois)[:, None]
    results: list[Tensor] = []
    for level, (input, scale) in enumerate(zip(maps, pyramid.scales, strict=True)):
        args = input, torch.where(levels == level, rois, 0.0), scale, *pyramid.bins
        pooled = ops.roi_pool(*args) if pyramid.takes_maxima else ops.roi_align(*args, pyramid.ratio, pyramid.aligned)
        results.append(torch.where((levels == level)[..., None, None], pooled, results[-1]) if results else pooled)
    return results[-1]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Any, rois: Tensor, pyramid: Pyramid, trains: bool, *maps: Tensor) -> Tensor:
        output, indices = backend.pool_pyramid(list(maps), rois, pyramid, trains and pyramid.takes_maxima)
        ctx.pyramid, ctx.shapes = pyramid, [each.shape for each in maps]
        ctx.save_for_backward(rois, indices)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rois, indices), pyramid = ctx.saved_tensors, ctx.pyramid
        rows = pyramid.rows_by_level(rois) if rois.is_cpu else []

        def of_level(level: int) -> Tensor:
            images, _, *size = ctx.shapes[level]
            if rows:
                grad, own, picks = (
                    None if x is None else x.index_select(0, rows[level]) for x in (*grads, rois, indices)
                )
            else:
                grad, own, picks = grads[0], _directml.level_boxes(rois, pyramid, level), indices
            if pyramid.takes_maxima:
                return ops._roi_pool_backward(grad, own, picks, images, *size)
            sampling = pyramid.ratio, pyramid.aligned
            return ops._roi_align_backward(grad, own, pyramid.scales[level], images, *size, *sampling)

        wanted = enumerate(ctx.needs_input_grad[4:])
        return None, None, None, None, *(of_level(level) if is_wanted else None for level, is_wanted in wanted)


def _check_maps(maps: list[Tensor], rois: Tensor, scales: tuple[float, ...]) -> None:
    if not maps or len(maps) != len(scales):
        raise ValueError(f"dml::pool_pyramid: features has {len(maps)} level(s), and spatial_scales {len(scales)}")
    for level, each in enumerate(maps):
        check_tensors("pool_pyramid", f"features[{level}]", each, rois)
        # On Windows, torch 2.4 cannot compile any() or a comparison of tuples over symbolic sizes.
        differs = each.shape[0] != maps[0].shape[0] or each.shape[1] != maps[0].shape[1]
        if differs or each.dtype != maps[0].dtype or each.device != maps[0].device:
            raise ValueError(f"dml::pool_pyramid: features[{level}] differs from features[0] in N, C, dtype or device")
        if 0 in each.shape[2:] or not 0 < scales[level] < math.inf:
            raise ValueError(
                f"dml::pool_pyramid: features[{level}] needs cells and a positive scale, not {scales[level]}"
            )


def pool_pyramid(
    features: Sequence[Tensor],
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    *,
    mode: str = "align",
    sampling_ratio: int = -1,
    aligned: bool = False,
    canonical_size: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    """Pool each box from the level that suits its size, as torchvision's MultiScaleRoIAlign does.

    Args:
        features: A list or a dict of [N, C, H, W] levels, the finest first. Each gets a gradient.
        boxes: [K, 5] rows of (batch index, x1, y1, x2, y2), or a list of one [L, 4] tensor per image.
        output_size: The number of bins, as an int or (height, width).
        spatial_scales: What takes the boxes to each level's cells, such as [1 / 4, 1 / 8, 1 / 16, 1 / 32].
        mode: "align" for `roi_align`, or "max" for `roi_pool`.
        sampling_ratio: As for `roi_align`.
        aligned: Likewise.
        canonical_size: The side of a square box that is pooled from `canonical_level`. Twice the side is a level more.
        canonical_level: Level k is the one whose scale is 2^-k.

    Returns:
        [K, C, height, width], contiguous.

    Raises:
        ValueError: For a wrong shape, size, scale or mode, or a bad box on the CPU. On a GPU a bad box gives NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> levels = [torch.full((1, 1, 64, 64), 3.0), torch.full((1, 1, 32, 32), 4.0)]
        >>> boxes = torch.tensor([[0.0, 0, 0, 100, 100], [0, 0, 0, 300, 300]])
        >>> pool_pyramid(levels, boxes, 1, [1 / 8, 1 / 16], mode="max").flatten().tolist()
        [3.0, 4.0]
    """
    maps = list(features.values() if isinstance(features, dict) else features)
    if has_torch_function(given := (*maps, boxes)):
        options: dict[str, Any] = {"mode": mode, "sampling_ratio": sampling_ratio, "aligned": aligned}
        options |= {"canonical_size": canonical_size, "canonical_level": canonical_level}
        return handle_torch_function(pool_pyramid, given, maps, boxes, output_size, spatial_scales, **options)
    rois = boxes if isinstance(boxes, Tensor) else numbered("pool_pyramid", list(boxes))
    scales, (height, width) = tuple(map(float, spatial_scales)), as_pair("pool_pyramid", output_size)
    _check_maps(maps, rois, scales)
    check_bins("pool_pyramid", max(scales), height, width)
    check_ratio("pool_pyramid", sampling_ratio)
    if mode not in ("align", "max"):
        raise ValueError(f"dml::pool_pyramid: mode must be 'align' or 'max', not {mode!r}")
    if not 0 < canonical_size < math.inf:
        raise ValueError(f"dml::pool_pyramid: canonical_size must be positive, not {canonical_size}")
    finest, coarsest = round(-math.log2(scales[0])), round(-math.log2(scales[-1]))
    if not 0 <= coarsest - finest < len(scales):
        raise ValueError(f"dml::pool_pyramid: spatial_scales must halve from level to level, not be {list(scales)}")
    sampling = mode == "max", max(sampling_ratio, 0), bool(aligned)
    pyramid = Pyramid(scales, (height, width), *sampling, canonical_size, canonical_level, finest, coarsest)

    result = None
    if is_eager([*maps, rois]):
        checked = for_backend("pool_pyramid", rois.detach(), maps[0], maps[0].shape, scales[0]).to(maps[0].device)
        args = checked, pyramid, needs_gradient(maps), *maps
        result = fused("pool_pyramid", maps[0].device, lambda backend: _Fused.apply(backend, *args))
    return composed("pool_pyramid", _definition, rois.to(maps[0].device), maps, pyramid) if result is None else result

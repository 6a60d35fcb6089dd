"""Each level pools the same boxes into the same output, and skips those of the other levels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._planning.pyramid import Pyramid, least_area
from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.probes import Pair, probes, taken
from ..runtime.route import on_adapter, output_like
from .roi_align import align_steps
from .roi_pool import pool_steps, probed_boxes


def _steps(adapter: Adapter, count: int, least: int, next: int) -> list[Packed]:
    return [adapter.shader("level_boxes", count, input=0, output=1, least_area=least, next_area=next)]


@on_adapter
def level_boxes(adapter: Adapter, rois: Tensor, pyramid: Pyramid, level: int) -> Tensor:
    """The boxes, of which those of other levels are bad."""
    own, areas = output_like(rois, rois.shape, rois.dtype), (least_area(pyramid, level + i) for i in range(2))
    if len(rois):
        adapter.plan(_steps, len(rois), *areas)(rois, own)
    return own


@on_adapter
def _pool(adapter: Adapter, input: Tensor, rois: Tensor, pyramid: Pyramid, level: int, *outputs: Tensor | None) -> None:
    """The first level writes every box, so that one which all levels find bad is NaN."""
    sizes, scale = (input.shape, input.dtype, (len(rois), input.shape[1], *pyramid.bins)), pyramid.scales[level]
    if pyramid.takes_maxima:
        plan = adapter.plan(pool_steps, *sizes, scale, outputs[1] is not None, level > 0)
    else:
        plan = adapter.plan(align_steps, False, *sizes, scale, pyramid.ratio, pyramid.aligned, level > 0)
    plan(input.contiguous(), level_boxes(rois, pyramid, level), *outputs)


def pool_pyramid(
    maps: list[Tensor], rois: Tensor, pyramid: Pyramid, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    pooled = len(rois), maps[0].shape[1], *pyramid.bins
    output = output_like(maps[0], pooled, maps[0].dtype)
    indices = output_like(maps[0], pooled, torch.int32) if with_indices else None
    for level, input in enumerate(maps if output.numel() else []):
        _pool(input, rois, pyramid, level, output, indices)
    return output, indices


@probes("level_boxes", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    rois, pyramid = probed_boxes(), Pyramid((1, 0.5, 0.25), (1, 1), False, 0, False, 16, 1, 0, 2)
    found = taken(level_boxes(rois.to(adapter.device), pyramid, 1))
    rois[pyramid.levels(rois) != 1, 0] = -1
    yield found, rois

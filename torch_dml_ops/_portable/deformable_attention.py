"""The definition, a level at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._layout import compute_dtype
from .._planning.deformable import Levels


def _by_level(value: Tensor, locations: Tensor, weights: Tensor, levels: Levels) -> Iterator[tuple[Tensor, ...]]:
    """Each level's map, grid and weights as grid_sample takes them, with the heads among the images."""
    dtype, points = compute_dtype(value.dtype), [level.points for level in levels]
    maps = value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1).split([level.height * level.width for level in levels], 2)
    grids = (2 * locations.to(dtype) - 1).transpose(1, 2).flatten(0, 1).split(points, 2)
    scales = weights.to(dtype).transpose(1, 2).flatten(0, 1).unsqueeze(1).split(points, 3)
    for level, cells, grid, scale in zip(levels, maps, grids, scales, strict=True):
        yield cells.reshape(*cells.shape[:2], level.height, level.width), grid, scale


def deformable_attention(value: Tensor, locations: Tensor, weights: Tensor, levels: Levels) -> Tensor:
    first, *others = (
        (F.grid_sample(cells, grid, align_corners=False) * scale).sum(3)
        for cells, grid, scale in _by_level(value, locations, weights, levels)
    )
    by_channel = sum(others, first).reshape(value.shape[0], -1, weights.shape[1])
    return by_channel.transpose(1, 2).to(value.dtype).clone(memory_format=torch.contiguous_format)


def deformable_attention_backward(
    grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, levels: Levels
) -> tuple[Tensor, Tensor, Tensor]:
    images, _, heads, depth = value.shape
    grad = grad.to(compute_dtype(value.dtype)).transpose(1, 2).reshape(images * heads, depth, -1, 1)
    of_cells, of_grids, of_scales = [], [], []
    for cells, grid, scale in _by_level(value, locations, weights, levels):
        both = torch.ops.aten.grid_sampler_2d_backward(grad * scale, cells, grid, 0, 0, False, [True, True])
        of_cells.append(both[0].flatten(2).mT)
        of_grids.append(2 * both[1])
        of_scales.append((F.grid_sample(cells, grid, align_corners=False) * grad).sum(1))

    def joined(parts: list[Tensor], axis: int, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).copy_(torch.cat(parts, axis).unflatten(0, (images, heads)).transpose(1, 2))

    return joined(of_cells, 1, value), joined(of_grids, 2, locations), joined(of_scales, 2, weights)

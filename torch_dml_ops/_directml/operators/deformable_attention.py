"""A shader alone: DirectML has no descriptor that samples at free positions."""

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from ... import _cpu
from ..._planning.deformable import Level, Levels
from ..runtime.adapter import Adapter
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import or_through, output_like
from .sampling import Sampler, empty_like, widened, zeros_like
from .sums import narrowed


@lru_cache(maxsize=256)
def _table(levels: Levels, device: torch.device) -> Tensor:
    rows, first_cell = [], 0
    for height, width, points in levels:
        rows += [[height, width, first_cell]] * points
        first_cell += height * width
    return torch.tensor(rows, dtype=torch.int32, device="cpu").to(device)


def _sampler(adapter: Adapter, value: Tensor, locations: Tensor, weights: Tensor, levels: Levels) -> Sampler:
    (images, cells, heads, depth), (_, queries, _, points) = value.shape, weights.shape
    tensors = {"input": value, "locations": locations, "weights": weights}
    fields = {name: widened(adapter, tensor) for name, tensor in tensors.items()}
    sizes = {"cells": cells, "heads": heads, "depth": depth, "queries": queries, "points": points}
    fields["levels"] = _table(levels, value.device)
    return Sampler(adapter, "deformable_attention", images * heads * depth, queries, 4 * points, fields | sizes)


@or_through(_cpu.deformable_attention)
def deformable_attention(adapter: Adapter, value: Tensor, locations: Tensor, weights: Tensor, levels: Levels) -> Tensor:
    output = output_like(value, (*weights.shape[:2], value.shape[2] * value.shape[3]), torch.float32)
    return narrowed(adapter, _sampler(adapter, value, locations, weights, levels).sample(output), value.dtype)


@or_through(_cpu.deformable_attention_backward)
def deformable_attention_backward(
    adapter: Adapter, grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, levels: Levels
) -> tuple[Tensor, Tensor, Tensor]:
    sampler, grad = _sampler(adapter, value, locations, weights, levels), widened(adapter, grad)
    grad_value = narrowed(adapter, sampler.spread(grad, zeros_like(adapter, value)), value.dtype)
    grad_locations, grad_weights = empty_like(locations), empty_like(weights)
    sampler.slopes(grad, weights.numel(), output=grad_locations, grad_weights=grad_weights)
    return (
        grad_value,
        narrowed(adapter, grad_locations, locations.dtype),
        narrowed(adapter, grad_weights, weights.dtype),
    )


@probes("deformable_attention")
def _(adapter: Adapter) -> Iterator[Pair]:
    value, levels = noise((2, 23, 2, 3)), (Level(4, 5, 2), Level(1, 3, 1))
    args = noise((2, 9, 2, 3, 2)) * 0.7 + 0.5, noise((2, 9, 2, 3)), levels
    yield from deformable_attention.both_ways(adapter, value, *args)
    yield from deformable_attention_backward.both_ways(adapter, noise((2, 9, 6)) / 4, value, *args)

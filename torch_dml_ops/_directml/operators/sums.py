"""Gradients are added up in float32, whatever their dtype."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime.adapter import Adapter, words
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import output_like
from .value_scale_2d import by_shader


def cleared(adapter: Adapter, tensor: Tensor) -> Tensor:
    if count := words(tensor):
        adapter.run(adapter.shader("clear", count, output=tensor, count=count))
    return tensor


def narrowed(adapter: Adapter, sums: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is sums.dtype:
        return sums
    output = output_like(sums, sums.shape, dtype)
    return by_shader(adapter, sums, [1.0], [0.0], False, output) if sums.numel() else output


@probes("clear", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    values = noise([99])
    yield cleared(adapter, values.to(adapter.device)).cpu(), torch.zeros_like(values)

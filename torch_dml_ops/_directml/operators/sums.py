"""Gradients are added up in float32, whatever their dtype."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime.adapter import LANES, Adapter
from ..runtime.bridge import Operand, Packed
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import output_like
from .value_scale_2d import Planes, by_shader

_CLEARED_WORDS = 8  # by a thread, as in clear.hlsl


def clearing(adapter: Adapter, target: Operand, words: int) -> Packed:
    return adapter.shader("clear", -(-words // (LANES * _CLEARED_WORDS)) * LANES, output=target, count=words)


def cleared(adapter: Adapter, tensor: Tensor) -> Tensor:
    if tensor.numel():
        adapter.run(clearing(adapter, tensor, (tensor.nbytes + 3) // 4))
    return tensor


def narrowed(adapter: Adapter, sums: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is sums.dtype:
        return sums
    output = output_like(sums, sums.shape, dtype)
    return by_shader(adapter, sums, [1.0], [0.0], False, output, Planes(1, 1)) if sums.numel() else output


@probes("clear", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    values = noise([99])
    yield taken(cleared(adapter, values.to(adapter.device))), torch.zeros_like(values)

"""The negative log-likelihood of [images, classes, cells], and its backward. All tensors are contiguous."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..operators.sums import clearing
from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed, Scratch
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import on_adapter, output_like
from .lines import Lines, type_of

NONE, MEAN, SUM = range(3)  # torch's reductions
_BUFFERS = {name: i for i, name in enumerate(("output", "input", "targets", "weights", "total", "bad"))}
_MOST_PARTS = 2**14


def _steps(
    adapter: Adapter, shape: Any, dtypes: Any, has_weights: bool, reduction: int, ignored: int, backward: bool
) -> list[Packed]:
    samples = shape[0] * shape[2]
    fields = _BUFFERS | {"samples": samples, "classes": shape[1], "cells": shape[2], "has_weights": has_weights}
    fields |= {"type": type_of(dtypes[0]), "total_type": type_of(dtypes[1]), "is_mean": reduction == MEAN}
    fields |= {"ignored_low": ignored % 2**32, "ignored_high": (ignored >> 32) % 2**32, "is_reduced": reduction != NONE}
    if backward:
        words = -(-samples * shape[1] * dtypes[0].itemsize // 4)
        return [clearing(adapter, 0, words), adapter.shader("nll", samples, TASK="backward", **fields)]
    if reduction == NONE:
        return [adapter.shader("nll", samples, TASK="pick", **fields)]
    pairs = Scratch(2 * (parts := min(samples, _MOST_PARTS)))
    return [
        adapter.shader("nll", parts, TASK="pick", **fields | {"output": pairs}),
        Lines(1, parts).step(adapter, "nll", TASK="finish", **fields | {"input": pairs}),
    ]


@on_adapter
def nll_loss(adapter: Adapter, input: Tensor, targets: Tensor, weights: Any, total: Tensor, *options: int) -> Tensor:
    """A reduced loss also writes the `total` of its weights. It waits for the GPU, to learn of a bad target."""
    losses = output_like(input, targets.shape if options[0] == NONE else (), input.dtype)
    bad = torch.zeros(2, dtype=torch.float32, device="cpu").to(input.device)
    plan = adapter.plan(_steps, input.shape, (input.dtype, total.dtype), weights is not None, *options, False)
    plan(losses, input, targets, weights, total, bad)
    if bad.cpu().any():
        raise Unsupported("a target is out of bounds")
    return losses


@on_adapter
def nll_loss_backward(
    adapter: Adapter, grad: Tensor, shape: Any, targets: Tensor, weights: Any, total: Tensor, *options: int
) -> Tensor:
    slopes = output_like(grad, shape, grad.dtype)
    plan = adapter.plan(_steps, shape, (grad.dtype, total.dtype), weights is not None, *options, True)
    plan(slopes, grad, targets, weights, total, None)
    return slopes


@probes("nll")
def _(adapter: Adapter, task: str) -> Iterator[Pair]:
    x, targets, weights = noise((2, 4, 9, 1)), (noise((2, 9, 1)).abs() * 4).long(), noise([4]).abs()
    reduction = NONE if task == "pick" else MEAN
    loss, total = torch.ops.aten.nll_loss2d_forward(x, targets, weights, reduction, 1)
    args: Any = *(each.to(adapter.device) for each in (targets, weights, total)), reduction, 1
    if task == "backward":
        expected = torch.ops.aten.nll_loss2d_backward(loss, x, targets, weights, reduction, 1, total)
        yield taken(nll_loss_backward(loss.to(adapter.device), (2, 4, 9), *args)), expected[..., 0]
    else:
        yield taken(nll_loss(x[..., 0].to(adapter.device), *args)), loss

"""torch-directml's `cdist` is wrong unless p is 2, raises on unequal row counts, and has no backward."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ._shared import through_cpu, with_out

_DIFFERENCES_AT_ONCE = 2**24


def _differences(x1: Tensor, x2: Tensor, batch: torch.Size) -> Iterator[Tensor]:
    """[batch, some rows of x1, the rows of x2, columns] in float32, until x1 is used up."""
    x1, x2 = (x.float().expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (x1, x2))
    for rows in x1.split(max(_DIFFERENCES_AT_ONCE // x2.numel(), 1), 1):
        yield rows.unsqueeze(2) - x2.unsqueeze(1)


def _norms(differences: Tensor, p: float) -> Tensor:
    sizes = differences.abs()
    if p == math.inf:
        return sizes.amax(-1)
    if p in (0, 1):
        return (sizes if p else sizes.sign()).sum(-1)
    return (sizes * sizes).sum(-1).sqrt() if p == 2 else sizes.pow(p).sum(-1).pow(1 / p)


def _slopes(differences: Tensor, p: float) -> Tensor:
    """Of each norm, by each of its differences."""
    if p in (0, 1):
        return differences.sign() * p
    sizes, norms = differences.abs(), _norms(differences, p).unsqueeze(-1)
    if p == math.inf:
        return differences.sign().masked_fill(sizes != norms, 0)
    return (differences.sign() * (sizes / norms).pow(p - 1)).masked_fill(sizes == 0, 0)


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    if min(x1.dim(), x2.dim()) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(f"cdist: x1 and x2 must be matrices with as many columns, not {x1.shape} and {x2.shape}")
    if not (x1.is_floating_point() and x2.is_floating_point() and p >= 0):
        raise RuntimeError(f"cdist takes floating-point tensors and p >= 0, not {x1.dtype}, {x2.dtype} and p={p}")
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    shape = *batch, x1.shape[-2], x2.shape[-2]
    if not x1.numel() or not x2.numel():
        return x1.new_zeros(shape)
    if x1.dtype is torch.float64:
        return through_cpu(torch.ops.aten._cdist_forward, x1, x2, p, compute_mode, why="DirectML lacks float64")
    return torch.cat([_norms(some, p) for some in _differences(x1, x2, batch)], 1).to(x1.dtype).view(shape)


def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, distances: Tensor) -> Tensor:
    batch = grad.shape[:-2]
    shape = *batch, *x1.shape[-2:]
    if not x1.numel() or not x2.numel():
        return x1.new_zeros(shape)
    if x1.dtype is torch.float64:
        return through_cpu(torch.ops.aten._cdist_backward, grad, x1, x2, p, distances, why="DirectML lacks float64")
    grad, sums, done = grad.float().reshape(-1, *grad.shape[-2:], 1), [], 0
    for some in _differences(x1, x2, batch):
        sums.append((_slopes(some, p) * grad.narrow(1, done, some.shape[1])).sum(2))
        done += some.shape[1]
    return torch.cat(sums, 1).to(x1.dtype).view(shape)


KERNELS = {
    "aten::_cdist_forward": cdist,
    "aten::_cdist_forward.out": with_out(cdist),
    "aten::_cdist_backward": cdist_backward,
}

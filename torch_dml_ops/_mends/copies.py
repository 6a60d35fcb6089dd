"""torch-directml's copies replace a host target's storage, overrun a view, and keep only 32 bits of 64."""

import torch
from torch import Tensor

from .._originals import original

_MOST_AXES = 5  # of its cat


def _copy_(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    """Never `non_blocking`: torch-directml has no way to wait, and writes to the host even after it is freed."""
    copy_ = original("aten::copy_")
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if not target.numel():
        return target
    if target.is_cpu:
        staged = copy_(torch.empty(source.shape, dtype=source.dtype, device="cpu"), source)
        # torch-directml's nonzero copies between two shapes.
        return target.copy_(staged.reshape(target.shape) if staged.numel() == target.numel() else staged)
    if source.is_cpu:
        if source.shape == target.shape and target.is_contiguous():
            return copy_(target, source)
        source = copy_(target.new_empty(source.shape), source)
    if target.itemsize == 8 and _is_joinable(target, source):
        original("aten::cat.out")([source.expand(target.shape or [1])], 0, out=target.view(target.shape or [1]))
        return target
    return copy_(target, source)


def _is_joinable(target: Tensor, source: Tensor) -> bool:
    alike = source.dtype == target.dtype and source.device == target.device
    return alike and source.dim() <= target.dim() <= _MOST_AXES


KERNELS = {"aten::copy_": _copy_}

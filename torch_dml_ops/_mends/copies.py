"""torch-directml's copies to the host replace the target's storage, and those from it overrun a view."""

import torch
from torch import Tensor

from .._originals import original


def _copy_(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    copy_ = original("aten::copy_")
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if target.is_cpu:
        staged = copy_(torch.empty(source.shape, dtype=source.dtype, device="cpu"), source)
        # torch-directml's nonzero copies between two shapes.
        return target.copy_(staged.reshape(target.shape) if staged.numel() == target.numel() else staged)
    if source.is_cpu and (source.shape != target.shape or not target.is_contiguous()):
        source = copy_(target.new_empty(source.shape), source)
    copy_(target, source, non_blocking)
    return target


KERNELS = {"aten::copy_": _copy_}

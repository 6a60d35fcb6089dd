"""torch-directml's copies replace a host target's storage, misread a target's strides, and keep 32 bits of 64."""

import torch
from torch import Tensor

from .._directml.aliases import is_alias
from .._originals import original
from ._shared import write
from .casts import widened
from .views import MOST_AXES


def _copy_(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    """Never `non_blocking`: torch-directml has no way to wait, and writes to the host even after it is freed."""
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=torch.float64 if isinstance(source, float) else None, device="cpu")
    if target.numel():
        (_download if target.is_cpu else _upload if source.is_cpu else _copy_on_device)(target, source)
    return target


def _download(target: Tensor, source: Tensor) -> None:
    staged = original("aten::copy_")(torch.empty(source.shape, dtype=source.dtype, device="cpu"), source)
    # torch-directml's nonzero copies between two shapes.
    target.copy_(staged.reshape(target.shape) if staged.numel() == target.numel() else staged)


def _upload(target: Tensor, source: Tensor) -> None:
    # One value is written all over the buffer.
    if source.shape != target.shape or (source.numel() == 1 and is_alias(target)):
        return _copy_on_device(target, source.to(target.device, target.dtype))
    if not target.is_contiguous():
        order = sorted(range(target.dim()), key=target.stride, reverse=True)
        target, source = target.permute(order), source.permute(order)
    if target.is_contiguous():
        original("aten::copy_")(target, source.contiguous())
    else:
        _copy_on_device(target, source.contiguous().to(target.device, target.dtype))


def _copy_on_device(target: Tensor, source: Tensor) -> None:
    if target.dim() > MOST_AXES and not target.is_contiguous():
        axis = target.shape.index(min(target.shape))
        for parts in zip(target.unbind(axis), source.expand(target.shape).unbind(axis), strict=True):
            _copy_on_device(*parts)
    elif target.itemsize == 8 and target.dim() <= MOST_AXES and _are_alike(target, source):
        shape = target.shape or (1,)
        original("aten::cat.out")([source.expand(shape)], 0, out=target.view(shape))
    else:
        original("aten::copy_")(target, widened(source, target.dtype))


def _are_alike(target: Tensor, source: Tensor) -> bool:
    return source.dtype == target.dtype and source.device == target.device and source.dim() <= target.dim()


def _copy_and_resize(source: Tensor, target: Tensor) -> Tensor:
    """It brings back the `out=` of an operator that went through the CPU. torch-directml's does not resize it."""
    return write(target, source.to(target.dtype))


KERNELS = {"aten::copy_": _copy_, "aten::_copy_from_and_resize": _copy_and_resize}

"""torch-directml's `nll_loss` mishandles a negative `ignore_index`, and the backward of `reduction="none"`."""

import torch
from torch import Tensor

from ._shared import through_cpu, with_out

_NONE, _MEAN = 0, 1


def _classes_and_weights(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's class, its weight, and whether it is ignored, as [images, 1, cells]. Ignored ones get zeros."""
    batched = input.dim() > 1
    if not input.dim() or (target.shape != (input.shape[0], *input.shape[2:]) if batched else target.numel() != 1):
        raise RuntimeError(f"nll_loss: a target of {target.shape} does not fit an input of {input.shape}")
    if target.is_floating_point() or not input.is_floating_point():
        raise RuntimeError(f"nll_loss takes a float input and an integer target, not {input.dtype} and {target.dtype}")
    count = input.shape[batched]
    if weight is not None and weight.numel() != count:
        raise RuntimeError(f"nll_loss: weight must have a value for each of {count} classes, not {weight.shape}")
    target = target.long().reshape(len(input) if batched else 1, 1, -1)
    ignored = target == ignore_index
    classes = torch.where(ignored, target.new_zeros(()), target)
    for extreme in torch.stack([classes.min(), classes.max()]).tolist():  # gather would clamp them
        if not 0 <= extreme < count:
            raise IndexError(f"Target {extreme} is out of bounds.")
    if weight is None:
        weights = torch.ones_like(classes, dtype=torch.float32)
    else:
        weights = weight.float().reshape(-1).index_select(0, classes.view(-1)).view(classes.shape)
    return classes, weights.masked_fill(ignored, 0), ignored


def _why_the_cpu(input: Tensor) -> str | None:
    return "DirectML lacks float64" if input.numel() else None


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    if input.dtype is torch.float64 or not input.numel():
        on_cpu = torch.ops.aten.nll_loss2d_forward if input.dim() > 2 else torch.ops.aten.nll_loss_forward
        return through_cpu(on_cpu, input, target, weight, reduction, ignore_index, why=_why_the_cpu(input))
    classes, weights, ignored = _classes_and_weights(input, target, weight, ignore_index)
    picked = input.reshape(len(classes), -1, classes.shape[2]).gather(1, classes).float()
    losses, total_weight = (-picked * weights).masked_fill(ignored, 0), weights.sum()
    if reduction != _NONE:
        losses = losses.sum() / total_weight if reduction == _MEAN else losses.sum()
    elif input.dim() > 1:
        losses, total_weight = losses.view(target.shape), total_weight.zero_()
    else:
        losses = losses.view(())
    return losses.to(input.dtype), total_weight.to(input.dtype)


def nll_loss_backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    if input.dtype is torch.float64 or not input.numel():
        on_cpu = torch.ops.aten.nll_loss2d_backward if input.dim() > 2 else torch.ops.aten.nll_loss_backward
        return through_cpu(on_cpu, grad, input, target, weight, reduction, ignore_index, total, why=_why_the_cpu(input))
    classes, weights, ignored = _classes_and_weights(input, target, weight, ignore_index)
    if reduction == _MEAN:
        weights = weights / weights.sum()  # `total` may have overflowed float16
    slopes = -weights * grad.float().reshape(classes.shape if reduction == _NONE else ())
    zeros = input.new_zeros(len(classes), input.numel() // classes.numel(), classes.shape[2])
    return zeros.scatter_(1, classes, slopes.masked_fill(ignored, 0).to(input.dtype)).view(input.shape)


KERNELS = {
    f"aten::{name}_{form}": kernel
    for name in ("nll_loss", "nll_loss2d")
    for form, kernel in {
        "forward": nll_loss,
        "forward.output": with_out(nll_loss),
        "backward": nll_loss_backward,
        "backward.grad_input": with_out(nll_loss_backward),
    }.items()
}

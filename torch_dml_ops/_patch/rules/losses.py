"""The losses of torch.nn."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.indexed import is_within
from ..rule import GENERIC, Rule, decomposed
from ..tensors import require
from .indexing import gather_at

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def _classes_and_weights(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's class, its weight, and whether it is ignored, as [images, 1, cells]. Ignored ones get zeros."""
    batched = input.dim() > 1
    require(input.dim() and input.numel() and input.is_floating_point() and target.dtype in (torch.int64, torch.uint8))
    require(target.shape == (input.shape[0], *input.shape[2:]) if batched else target.numel() == 1)
    count = input.shape[batched]
    require(weight is None or (weight.numel() == count and weight.dtype is input.dtype))
    target = target.long().reshape(len(input) if batched else 1, 1, -1)
    ignored = target == ignore_index
    classes = target.masked_fill(ignored, 0)
    require(is_within(classes, 0, count), "a target is out of bounds")
    if weight is None:
        weights = torch.ones_like(classes, dtype=torch.float32)
    else:
        weights = gather_at(weight.float().reshape(-1), 0, classes.view(-1)).view(classes.shape)
    return classes, weights.masked_fill_(ignored, 0), ignored


def _nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    if input.dim() > 1 and not target.numel() and target.shape == (len(input), *input.shape[2:]):
        return _reduced(input.new_empty(target.shape), reduction, input.dtype), input.new_zeros(())
    classes, weights, ignored = _classes_and_weights(input, target, weight, ignore_index)
    picked = gather_at(input.reshape(len(classes), -1, classes.shape[2]), 1, classes).float()
    losses, total_weight = (-picked * weights).masked_fill(ignored, 0), weights.sum()
    if reduction != _NONE:
        losses = losses.sum() / total_weight if reduction == _MEAN else losses.sum()
    elif input.dim() > 1:
        losses, total_weight = losses.view(target.shape), total_weight.zero_()
    else:
        losses = losses.view(())
    return losses.to(input.dtype), total_weight.to(input.dtype)


def _nll_loss_backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    if not input.numel():
        return torch.empty_like(input)
    classes, weights, ignored = _classes_and_weights(input, target, weight, ignore_index)
    if reduction == _MEAN:
        weights = weights / weights.sum()  # `total` may have overflowed float16
    slopes = -weights * grad.float().reshape(classes.shape if reduction == _NONE else ())
    every_class = torch.arange(input.numel() // classes.numel(), device=input.device).view(1, -1, 1)
    return torch.where(classes == every_class, slopes.masked_fill(ignored, 0).to(input.dtype), 0).view(input.shape)


def _regression_backward(
    slope: Any, grad: Tensor, input: Tensor, target: Tensor, reduction: int, *args: float
) -> Tensor:
    """`slope` is the derivative of the loss by the difference."""
    require(input.is_floating_point())
    share = 1 / max(input.numel(), 1) if reduction == _MEAN else 1
    return (slope(input.float() - target, *args) * share * grad).to(input.dtype)


def _smooth_slope(difference: Tensor, beta: float) -> Tensor:
    return (difference / beta).clamp(-1, 1) if beta else difference.sign()


def _reduced(losses: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    return (losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()).to(dtype)


def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    require(input.is_floating_point() and (input.dtype, input.shape) == (target.dtype, target.shape))
    x, y = input.float(), target.float()
    require(((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)).all(), "a probability is not between 0 and 1")
    losses = (y - 1) * (-x).log1p().clamp(min=-100) - y * x.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction, input.dtype)


def _margins(input: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None) -> tuple[Tensor, ...]:
    """As [samples, classes]: how far each other class is into the margin, which class is right, and the weight."""
    require(input.dim() in (1, 2) and p in (1, 2) and target.dtype is torch.int64)
    classes, weights, _ = _classes_and_weights(input, target, weight, ignore_index=-(2**63))
    x, classes = input.float().reshape(len(classes), -1), classes.view(-1, 1)
    is_right = classes == torch.arange(x.shape[1], device=x.device)
    depths = margin - gather_at(x, 1, classes) + x
    return torch.where((depths > 0) & ~is_right, depths, 0), is_right, weights.view(-1, 1) / x.shape[1]


def _multi_margin(
    input: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    depths, _, weights = _margins(input, target, p, margin, weight)
    return _reduced((depths**p * weights).sum(1).view(target.shape), reduction, input.dtype)


def _spread(grad: Tensor, slopes: Tensor, reduction: int, input: Tensor) -> Tensor:
    """The gradient, from the slopes of each sample's loss."""
    return (slopes * grad.reshape(-1, 1) / (len(slopes) if reduction == _MEAN else 1)).view(input.shape).to(input.dtype)


def _multi_margin_backward(
    grad: Tensor, input: Tensor, target: Tensor, p: int, margin: float, weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    depths, is_right, weights = _margins(input, target, p, margin, weight)
    slopes = (depths.sign() if p == 1 else 2 * depths) * weights
    return _spread(grad, torch.where(is_right, -slopes.sum(1, True), slopes), reduction, input)


def _label_margins(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """How far each other class is into each label's margin, as [samples, label, other]; and each label's share."""
    require(input.dim() in (1, 2) and input.shape == target.shape and input.is_floating_point())
    require(0 < input.numel() * input.shape[-1] <= 2**26, "it would compare over 2^26 pairs")
    x, target = input.float().reshape(-1, input.shape[-1]), target.reshape(-1, input.shape[-1])
    require(target.dtype is torch.int64 and is_within(target, -1, x.shape[1]), "a target is out of bounds")
    labels = target.masked_fill((target < 0).cumsum(1) > 0, -1)  # a list ends at its first -1
    counts = (labels.unsqueeze(2) == torch.arange(x.shape[1], device=x.device)).sum(1)
    depths = 1 - x.unsqueeze(2) + x.unsqueeze(1)
    counted = (depths > 0) & (counts > 0).unsqueeze(2) & (counts == 0).unsqueeze(1)
    return torch.where(counted, depths, 0), (counts / x.shape[1]).unsqueeze(2)


def _multilabel_margin(input: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    depths, shares = _label_margins(input, target)
    losses = (depths * shares).sum((1, 2)).view(input.shape[:-1])
    return _reduced(losses, reduction, input.dtype), (shares > 0).view(input.shape).to(input.dtype)


def _multilabel_margin_backward(grad: Tensor, input: Tensor, target: Tensor, reduction: int, _: Tensor) -> Tensor:
    depths, shares = _label_margins(input, target)
    slopes = depths.sign() * shares
    return _spread(grad, slopes.sum(1) - slopes.sum(2), reduction, input)


RULES = [
    Rule(
        [
            *(aten.nll_loss_forward.default, aten.nll_loss_forward.output),
            *(aten.nll_loss2d_forward.default, aten.nll_loss2d_forward.output),
        ],
        instead=_nll_loss,
        why="Wrong for a negative `ignore_index`",
    ),
    Rule(
        [
            *(aten.nll_loss_backward.default, aten.nll_loss_backward.grad_input),
            *(aten.nll_loss2d_backward.default, aten.nll_loss2d_backward.grad_input),
        ],
        instead=_nll_loss_backward,
        why="Wrong without a reduction",
    ),
    Rule(
        [aten.mse_loss_backward.default, aten.mse_loss_backward.grad_input],
        instead=partial(_regression_backward, lambda difference: 2 * difference),
        why="Wrong without a reduction",
    ),
    Rule(
        aten.smooth_l1_loss_backward.grad_input,
        instead=partial(_regression_backward, _smooth_slope),
        why="Wrong without a reduction",
    ),
    Rule(
        aten.huber_loss_backward.out,
        instead=partial(_regression_backward, lambda difference, delta: difference.clamp(-delta, delta)),
        why="Has no kernel",
    ),
    Rule(
        [aten.mse_loss.default, aten.mse_loss.out, aten.smooth_l1_loss.default, aten.smooth_l1_loss.out],
        instead=decomposed,
        why="Misreads strides",
    ),
    Rule(aten.binary_cross_entropy_with_logits.out, borrowed=GENERIC, why="The form without `out` does the work"),
    Rule(
        [aten.huber_loss.default, aten.binary_cross_entropy_backward.default], instead=decomposed, why="Has no kernel"
    ),
    Rule(aten.binary_cross_entropy.default, instead=_binary_cross_entropy, why="Has no kernel"),
    Rule(aten.multi_margin_loss.default, instead=_multi_margin, why="Has no kernel"),
    Rule(aten.multi_margin_loss_backward.default, instead=_multi_margin_backward, why="Has no kernel"),
    Rule(aten.multilabel_margin_loss_forward.default, instead=_multilabel_margin, why="Has no kernel"),
    Rule(aten.multilabel_margin_loss_backward.default, instead=_multilabel_margin_backward, why="Has no kernel"),
]

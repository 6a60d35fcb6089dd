"""The losses of torch.nn."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.elementwise import Operand
from ..._directml.aten.nll import MEAN, NONE, SUM, nll_loss, nll_loss_backward
from ..envelope import FLOATS
from ..rule import GENERIC, Repeated, Rule, decomposed
from ..tensors import broadcast, require
from .elementwise import apply

aten = torch.ops.aten


def _sizes(input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[int, int, int]:
    """The images, classes and cells of a likelihood's input."""
    require(input.dim() and input.is_floating_point() and target.dtype in (torch.int64, torch.uint8))
    require(target.shape == (len(input), *input.shape[2:]) if input.dim() > 1 else target.numel() == 1)
    sizes = (*input.shape[:2], input.shape[2:].numel()) if input.dim() > 1 else (1, len(input), 1)
    require(sizes[1] and (weight is None or (weight.numel() == sizes[1] and weight.dtype is input.dtype)))
    require(all(each is None or each.device == input.device for each in (target, weight)))
    return sizes  # type: ignore[return-value]


def _likelihood(input: Tensor, target: Tensor, weight: Any, total: Tensor, reduction: int, ignored: int) -> Tensor:
    scores, weight = (
        input.contiguous().view(_sizes(input, target, weight)),
        weight if weight is None else weight.contiguous(),
    )
    return nll_loss(scores, target.long().contiguous(), weight, total, reduction, ignored)


def _nll_loss(input: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    if input.dim() > 1 and not target.numel() and target.shape == (len(input), *input.shape[2:]):
        return _reduced(input.new_empty(target.shape), reduction), input.new_zeros(())
    reduction = SUM if input.dim() == 1 and reduction == NONE else reduction
    total = input.new_zeros(()) if reduction == NONE else input.new_empty(())
    return _likelihood(input, target, weight, total, reduction, ignored), total


def _nll_loss_backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    if not input.numel():
        return torch.empty_like(input)
    sizes = _sizes(input, target, weight)
    require(grad.dtype is total.dtype is input.dtype and total.numel() == 1)
    require(grad.numel() == (target.numel() if reduction == NONE else 1))
    if reduction == MEAN and total.dtype is torch.float16:  # it may have overflowed
        _likelihood(input, target, weight, total := total.new_empty((), dtype=torch.float32), reduction, ignored)
    given = grad.contiguous(), sizes, target.long().contiguous(), weight if weight is None else weight.contiguous()
    return nll_loss_backward(*given, total, reduction, ignored).view(input.shape)


def _elementwise(operation: str, input: Tensor, target: Tensor, *others: Operand, out: Tensor | None = None) -> Tensor:
    dtype = torch.result_type(input, target)
    require(dtype.is_floating_point)
    return apply(operation, torch.float32, input, target, *others, out=out, gives=dtype)


def _smooth_l1(input: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1) -> Tensor:
    require(beta >= 0)
    return _reduced(_elementwise("smooth_l1", input, target, beta), reduction)


def _smooth_l1_backward(
    grad: Tensor, input: Tensor, target: Tensor, reduction: int, beta: float, *, out: Any = None
) -> Tensor:
    require(beta >= 0)
    share = 1 / max(input.numel(), 1) if reduction == MEAN else 1
    return _elementwise("smooth_l1_backward", input, target, grad, beta, share, out=out)


def _l1(input: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    """Above autograd, where torch would build it from three operators."""
    if input.dtype in FLOATS and (input.dtype, input.shape) == (target.dtype, target.shape):
        return aten.smooth_l1_loss(input, target, reduction, 0)
    return aten.l1_loss.default.decompose(input, target, reduction)


def _logit_loss(input: Tensor, target: Tensor, weight: Any = None, gain: Any = None, reduction: int = MEAN) -> Tensor:
    shapes = [each.shape for each in (input, target, weight, gain) if each is not None]
    require(input.is_floating_point() and target.is_floating_point() and broadcast(*shapes) == input.shape)
    losses = _elementwise("logit_loss", input, target, 1 if gain is None else gain, out=torch.empty_like(target))
    return _reduced(losses if weight is None else losses.mul_(weight), reduction)


def _regression_backward(
    slope: Any, grad: Tensor, input: Tensor, target: Tensor, reduction: int, *args: float
) -> Tensor:
    """`slope` is the derivative of the loss by the difference."""
    require(input.is_floating_point())
    share = 1 / max(input.numel(), 1) if reduction == MEAN else 1
    return (slope(input.float() - target, *args) * share * grad).to(input.dtype)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _binary_cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Tensor:
    require(input.is_floating_point() and (input.dtype, input.shape) == (target.dtype, target.shape))
    x, y = input.float(), target.float()
    require(((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)).all(), "a probability is not between 0 and 1")
    losses = (y - 1) * (-x).log1p().clamp(min=-100) - y * x.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction).to(input.dtype)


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
    Repeated(
        [aten.smooth_l1_loss_backward.default, aten.smooth_l1_loss_backward.grad_input],
        instead=_smooth_l1_backward,
        why="Wrong without a reduction",
    ),
    Rule([aten.smooth_l1_loss.default, aten.smooth_l1_loss.out], instead=_smooth_l1, why="Misreads strides"),
    Rule(aten.l1_loss.default, instead=_l1, takes_float64=True, why="Takes a pass for each of its steps"),
    Rule(aten.binary_cross_entropy_with_logits.default, instead=_logit_loss, why="Takes a pass for each of its steps"),
    Rule(
        aten.huber_loss_backward.out,
        instead=partial(_regression_backward, lambda difference, delta: difference.clamp(-delta, delta)),
        why="Has no kernel",
    ),
    Rule(
        [aten.mse_loss.default, aten.mse_loss.out],
        instead=decomposed,
        why="Misreads strides",
    ),
    Rule(aten.binary_cross_entropy_with_logits.out, borrowed=GENERIC, why="The form without `out` does the work"),
    Rule(
        [aten.huber_loss.default, aten.binary_cross_entropy_backward.default], instead=decomposed, why="Has no kernel"
    ),
    Rule(aten.binary_cross_entropy.default, instead=_binary_cross_entropy, why="Has no kernel"),
]

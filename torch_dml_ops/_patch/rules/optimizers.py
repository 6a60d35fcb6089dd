"""The optimizers' steps with `fused=True`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.optimizers import Numbers, Options, adam_numbers, count_up, update
from ..._directml.runtime.memory import allocation, is_aligned
from ..envelope import FLOATS
from ..rule import Rule
from ..tensors import require

aten = torch.ops.aten
Tensors = list[Tensor]


def _is_a_number(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.dtype is torch.float32 and tensor.numel() == 1 and is_aligned(tensor)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    strides = (stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    return tensor.device, tensor.dtype, tensor.shape, *strides


def _step(lists: Sequence[Tensors], numbers: Numbers, options: Options, *scaling: Tensor | None) -> None:
    """`lists` are the gradients, the parameters, three states and the counts of steps. Those not in use are empty."""
    require(all(len(each) in (0, len(lists[1])) for each in lists) and len(lists[0]) == len(lists[1]))
    require(all(each is None or _is_a_number(each) for each in (*scaling, *lists[-1])))
    rows = [[each[i] if each else None for each in lists] for i in range(len(lists[1]))]
    for grad, row in zip(lists[0], rows, strict=True):
        forms = {_form(each) for each in row[:-1] if each is not None}
        is_dense = aten.is_non_overlapping_and_dense(grad)
        require(len(forms) == 1 and is_dense and grad.dtype in FLOATS, "a parameter and its gradient lie differently")
    for grad, row in zip(lists[0], rows, strict=True):
        if grad.numel():
            update(grad, [*row[1:], *scaling], numbers, options)


def _adam_(is_decoupled: bool, parameters: Tensors, grads: Tensors, *states: Tensors, lr: Any, **given: Any) -> None:
    averages, squares, peaks, steps = states
    require(len(averages) == len(squares) == len(steps) == len(parameters) and (peaks or not given["amsgrad"]))
    numbers = adam_numbers(float(lr), *(given[name] for name in ("weight_decay", "eps", "beta1", "beta2")))
    lists = grads, parameters, averages, squares, peaks if given["amsgrad"] else [], steps
    _step(lists, numbers, Options(given["maximize"], is_decoupled), given.get("grad_scale"), given.get("found_inf"))


def _sgd_(parameters: Tensors, grads: Tensors, averages: Tensors, *, lr: Any, **given: Any) -> None:
    numbers = Numbers(float(lr), given["weight_decay"], 0, given["momentum"], 1 - given["dampening"])
    options = Options(given["maximize"], False, given["nesterov"], given["is_first_step"])
    _step([grads, parameters, averages, [], [], []], numbers, options, given.get("grad_scale"), given.get("found_inf"))


def _add_to_each_(tensors: Tensors, number: float) -> None:
    """A fused optimizer counts its steps on the GPU, which would double its dispatches."""
    require(tensors)
    places = {(each.device, allocation(each)) for each in tensors if _is_a_number(each)}
    if len(places) == len(tensors) and len({each.device for each in tensors}) == 1 and not isinstance(number, complex):
        return count_up(tensors[0], tensors[1:], number)
    for each in tensors:
        each.add_(number)


RULES = [
    Rule([aten._fused_adam_.default, aten._fused_adam_.tensor_lr], instead=partial(_adam_, False), why="Has no kernel"),
    Rule(
        [aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr], instead=partial(_adam_, True), why="Has no kernel"
    ),
    Rule([aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr], instead=_sgd_, why="Has no kernel"),
    Rule(aten._foreach_add_.Scalar, instead=_add_to_each_, why="Takes a dispatch for each count of steps"),
]

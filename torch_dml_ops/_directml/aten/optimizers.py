"""A step of SGD or Adam on one parameter in one dispatch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.adapter import LANES, Adapter
from ..runtime.bridge import Packed
from ..runtime.device import BUFFERS
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import check_size, on_adapter
from .strided import walk

_NAMES = "input", "output", "averages", "squares", "peaks", "steps", "scale", "overflowed"
_BUFFERS = {name: i for i, name in enumerate(_NAMES)}
_COPIES = 4  # as in optimizers.hlsl


class Numbers(NamedTuple):
    """In the order of the shader's first constants."""

    rate: float
    decay: float
    eps: float
    momentum: float
    share: float
    square_share: float = 0
    first_log: float = 0
    second_log: float = 0


class Options(NamedTuple):
    maximizes: bool = False
    is_decoupled: bool = False
    is_nesterov: bool = False
    is_first: bool = False


def adam_numbers(rate: float, decay: float, eps: float, *betas: float) -> Numbers:
    logs = (math.log(beta) if beta > 0 else -math.inf for beta in betas)
    return Numbers(rate, decay, eps, betas[1], 1 - betas[0], 1 - betas[1], *logs)


def _steps(adapter: Adapter, dtype: torch.dtype, count: int, options: Options, starts: Any) -> list[Packed]:
    """`starts` has None for each tensor that is left out."""
    grad, value, average, square, peak, _, scale, overflowed = starts
    fields = _BUFFERS | dict.fromkeys(Numbers._fields, 0) | options._asdict() | {"count": count, "takes_numbers": True}
    fields |= {"starts": [value, grad, average or 0, square or 0], "peaks_start": peak or 0}
    given = {"has_momentum": average, "has_peaks": peak, "is_scaled": scale, "may_skip": overflowed}
    fields |= {name: each is not None for name, each in given.items()}
    threads = -(-count // (LANES * _COPIES)) * LANES
    return [adapter.shader("optimizers", threads, TYPE=dtype, TASK="sgd" if square is None else "adam", **fields)]


@on_adapter
def update(adapter: Adapter, grad: Tensor, others: Sequence[Tensor | None], numbers: Numbers, options: Options) -> None:
    """`others` are the parameter, its three states, its count of steps, and GradScaler's two numbers.

    The first four are dense, and lie as the gradient does. The last three are aligned.
    """
    check_size(grad.nbytes)
    starts = tuple(None if each is None else walk(each).start for each in (grad, *others))
    plan = adapter.plan(_steps, grad.dtype, grad.numel(), options, starts)
    plan.on_views(*(getattr(each, "_cdata", None) for each in (grad, *others)), numbers=numbers)


def _count_steps(adapter: Adapter, count: int) -> list[Packed]:
    fields: dict[str, Any] = _BUFFERS | {"rate": 0, "count": count, "takes_numbers": True}
    return [adapter.shader("optimizers", LANES, TYPE=torch.float32, TASK="count", **fields)]


@on_adapter
def count_up(adapter: Adapter, first: Tensor, others: Sequence[Tensor], amount: float) -> None:
    """Adds to aligned float32 numbers, as many in a dispatch as it has buffers."""
    counters = first, *others
    for start in range(0, len(counters), BUFFERS):
        some = counters[start : start + BUFFERS]
        adapter.plan(_count_steps, len(some))(*some, *[None] * BUFFERS, numbers=[amount])


@probes("optimizers")
def _(adapter: Adapter, task: str, type: torch.dtype) -> Iterator[Pair]:
    grad, value, average, square = host = noise((4, 300), type).abs().float()
    tensors = [each.to(type, copy=True).to(adapter.device) for each in host]
    step = host.new_tensor(2).to(adapter.device)
    if task == "count":
        count_up(step, [], 3)
        yield taken(step), host.new_tensor(5)
        return
    average = average.lerp(grad, 0.5)
    if task == "sgd":
        update(tensors[0], [*tensors[1:3], *[None] * 5], Numbers(0.25, 0, 0, 0.5, 0.5), Options())
    else:
        update(tensors[0], [*tensors[1:], None, step, None, None], adam_numbers(0.25, 0, 1, 0.5, 0.5), Options())
        average = average / 0.75 / ((square.lerp(grad * grad, 0.5) / 0.75).sqrt() + 1)
    yield taken(tensors[1]), (value - 0.25 * average).to(type)

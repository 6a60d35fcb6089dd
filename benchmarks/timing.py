"""Times candidates against each other."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from workloads import DeformConv, Workload, seeded

import torch_dml_ops

Candidates = dict[str, Callable[[], Any]]
SLOW = 0.1  # seconds: a longer call needs no warm-up


def start_threads(count: int) -> None:
    """New threads may share a core until they have been busy for a while."""
    torch.set_num_threads(count)
    x, end = torch.zeros(2**20), time.perf_counter() + 1.5
    while time.perf_counter() < end:
        x.add_(1)


def interleaved(
    candidates: Candidates, rounds: int = 5, turn: float = 0.025, pause: float = 0.015, budget: float = 0.8
) -> dict[str, float]:
    """Each candidate's median time in seconds. They take turns, so that they share the machine's moods.

    A turn starts with a pause, in which the last candidate's threads stop spinning, and a call that is not timed.
    After its third, a candidate whose samples add up to `budget` gets no more.
    """
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, call in candidates.items():
            if sum(samples[name]) > budget and len(samples[name]) >= 3:
                continue
            time.sleep(pause)
            times, end = [], time.perf_counter() + turn
            while not times or (min(times) < SLOW and (len(times) < 3 or time.perf_counter() < end)):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            samples[name].append(statistics.median(times[1:] or times))
    return {name: statistics.median(times) for name, times in samples.items()}


def bound(work: Workload, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Callable[[], Tensor]:
    """The function on these inputs: its output, or its gradient if the workload trains."""
    if work.consumed:
        return lambda: (output := function(*inputs), output.sum())[0]
    if not work.backward:
        return lambda: function(*inputs)
    leaves = [each.detach().requires_grad_() for each in inputs[: work.leaves]]
    grad = torch.randn(work.ours(*inputs).shape, generator=seeded(2)).to(inputs[0].device)
    around = torch_dml_ops.patch if isinstance(work, DeformConv) and function == work.ours else nullcontext

    def step() -> Tensor:
        with around():
            return torch.autograd.grad(function(*leaves, *inputs[work.leaves :]), leaves, grad)[0]

    return step


def error_of(result: Any, expected: Tensor) -> float:
    """The largest difference, relative to the largest value."""
    result = torch.as_tensor(result).cpu()
    if result.shape != expected.shape:
        return math.inf
    return float((result.float() - expected.float()).abs_().max() / expected.abs().max())


def reported(*cells: str) -> list[str]:
    print(*cells, sep="  ", flush=True)
    return list(cells)


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))

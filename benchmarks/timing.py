"""Times candidates against each other."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from workloads import Workload, seeded

Candidates = dict[str, Callable[[], Any]]
SLOW = 0.3  # seconds: a longer call is timed only three times, with no warm-up


def interleaved(candidates: Candidates, rounds: int = 7, turn: float = 0.04, pause: float = 0.02) -> dict[str, float]:
    """Each candidate's median time in seconds. They take turns, so that they share the machine's moods.

    A turn starts with a pause, in which the last candidate's threads stop spinning, and a call that is not timed.
    """
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, call in candidates.items():
            if len(samples[name]) >= 3 and samples[name][-1] > SLOW:
                continue
            time.sleep(pause)
            times, end = [], time.perf_counter() + turn
            while not times or (times[0] < SLOW and (len(times) < 3 or time.perf_counter() < end)):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            samples[name].append(statistics.median(times[1:] or times))
    return {name: statistics.median(times) for name, times in samples.items()}


def bound(work: Workload, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Callable[[], Tensor]:
    """The function on these inputs: its output, or its gradient if the workload trains."""
    if not work.backward:
        return lambda: function(*inputs)
    leaf = inputs[0].detach().requires_grad_()
    grad = torch.randn(function(*inputs).shape, generator=seeded(2)).to(leaf.device)
    return lambda: torch.autograd.grad(function(leaf, *inputs[1:]), leaf, grad)[0]


def error_of(result: Any, expected: Tensor) -> float:
    """The largest difference, relative to the largest value."""
    return float((torch.as_tensor(result).cpu().float() - expected.float()).abs().max() / expected.abs().max())


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))

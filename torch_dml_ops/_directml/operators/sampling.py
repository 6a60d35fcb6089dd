"""What the callers of the shaders on csrc/shaders/operators/sampling.hlsli share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.fallback import Unsupported
from ..runtime.route import MOST_READS, output_like
from .sums import cleared, narrowed

_SAMPLE, _SPREAD, _SLOPES = range(3)  # as in that file
_ADDS_PER_DISPATCH = 2**16  # by one thread of the ordered backward


def widened(adapter: Adapter, tensor: Tensor) -> Tensor:
    """Contiguous and float32, as the shaders take it."""
    if tensor.dtype is torch.float64:
        raise Unsupported("DirectML has no float64 for these operators")
    if tensor.numel() >= 2**29:
        raise Unsupported("a tensor reaches the limit of 2 GiB")
    return narrowed(adapter, tensor.contiguous(), torch.float32)


def empty_like(tensor: Tensor) -> Tensor:
    return output_like(tensor, tensor.shape, torch.float32)


def zeros_like(adapter: Adapter, tensor: Tensor) -> Tensor:
    return cleared(adapter, empty_like(tensor))


@dataclass
class Sampler:
    """One shader on one call's tensors. It samples `planes` planes of the input, each for `places` outputs."""

    adapter: Adapter
    shader: str
    planes: int
    places: int
    reads: int  # for one output
    fields: dict[str, Any]

    def _run(self, task: int, threads: int, **fields: Any) -> None:
        unused = dict.fromkeys(("grad", "grad_weights", "grad_mask"))
        shares = {"runs": self.places, "first": 0, "count": 1}
        fields = unused | shares | self.fields | fields
        self.adapter.run(self.adapter.shader(self.shader, threads, task=task, threads=threads, zero=0, **fields))

    def _check(self, reads: int) -> None:
        if reads > MOST_READS:
            raise Unsupported("one result needs more than 2^22 cells of the input")

    def sample(self, output: Tensor) -> Tensor:
        self._check(self.reads)
        self._run(_SAMPLE, self.planes * self.places, output=output)
        return output

    def spread(self, grad: Tensor, sums: Tensor) -> Tensor:
        """Adds the input's gradient to `sums`. With one thread for each plane, the order of the additions is fixed."""
        self._check(self.reads)
        if not torch.are_deterministic_algorithms_enabled():
            self._run(_SPREAD, self.planes * self.places, grad=grad, output=sums)
            return sums
        span = max(_ADDS_PER_DISPATCH // self.reads, 1)
        for first in range(0, self.places, span):
            count = min(span, self.places - first)
            self._run(_SPREAD, self.planes, grad=grad, output=sums, runs=1, first=first, count=count)
        return sums

    def slopes(self, grad: Tensor, threads: int, **outputs: Tensor | None) -> None:
        """Writes the gradients of the positions, and of their weights. The threads share the work evenly."""
        self._check(self.planes * self.places * self.reads // threads)
        self._run(_SLOPES, threads, grad=grad, **outputs)

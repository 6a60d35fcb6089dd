"""torch-directml divides integers in float32, so a shader does it exactly."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .adapter import Adapter
from .probes import Pair, noise, probes
from .route import or_through, output_like


@or_through(lambda dividend, divisor, rounding_mode: dividend.div(divisor, rounding_mode=rounding_mode))
def divide(adapter: Adapter, dividend: Tensor, divisor: Tensor, rounding_mode: str) -> Tensor:
    """Both are contiguous int64 tensors of one shape."""
    quotient, down = output_like(dividend, dividend.shape, torch.int64), rounding_mode == "floor"
    if count := quotient.numel():
        buffers = {"input": dividend, "divisors": divisor, "output": quotient}
        adapter.run(adapter.shader("divide", count, **buffers, count=count, round_down=down))
    return quotient


@probes("divide", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    dividend, divisor = (noise((2, 62), torch.float64) * 2**62).long()
    for rounding_mode in "floor", "trunc":
        yield from divide.both_ways(adapter, dividend, divisor >> torch.arange(62, device="cpu") | 1, rounding_mode)

"""max_pool2d by a shader. DirectML's indices count from the start of the batch, and it drops NaN."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import MOST_READS, on_adapter, output_like
from .strided import TYPES

Window = tuple[int, ...]  # the kernel, stride, padding and dilation, each as (y, x)
_FIELDS = [f"{name}_{axis}" for name in ("kernel", "stride", "padding", "dilation") for axis in "yx"]


def _steps(
    adapter: Adapter, dtype: torch.dtype, shape: torch.Size, pooled: torch.Size, window: Window, backward: bool
) -> list[Packed]:
    if window[0] * window[1] * window[6] * window[7] > MOST_READS:
        raise Unsupported("a window has over 2^22 cells")
    count = math.prod(shape if backward else pooled)
    fields = dict(zip((*_FIELDS, "height", "width"), (*window, *shape[-2:]), strict=True))
    fields |= {"out_height": pooled[-2], "out_width": pooled[-1], "type": TYPES[dtype], "backward": backward}
    return [adapter.shader("max_pool", count, input=0, output=1, indices=2, count=count, **fields)]


@on_adapter
def max_pool(adapter: Adapter, input: Tensor, pooled: tuple[int, ...], window: Window) -> tuple[Tensor, Tensor]:
    output, indices = output_like(input, pooled, input.dtype), output_like(input, pooled, torch.int64)
    adapter.plan(_steps, input.dtype, input.shape, pooled, window, False)(input.contiguous(), output, indices)
    return output, indices


@on_adapter
def max_pool_backward(adapter: Adapter, grad: Tensor, indices: Tensor, shape: torch.Size, window: Window) -> Tensor:
    output = output_like(grad, shape, grad.dtype)
    adapter.plan(_steps, grad.dtype, shape, grad.shape, window, True)(grad.contiguous(), output, indices.contiguous())
    return output


@probes("max_pool")
def _(adapter: Adapter) -> Iterator[Pair]:
    x, options, window = noise((2, 3, 9, 8)), ([3, 3], [2, 2], [1, 1], [1, 1], False), (3, 3, 2, 2, 1, 1, 1, 1)
    output, indices = torch.ops.aten.max_pool2d_with_indices(x, *options)
    found = max_pool(x.to(adapter.device), output.shape, window)
    yield from ((found[0].cpu(), output), (found[1].cpu(), indices))
    expected = torch.ops.aten.max_pool2d_with_indices_backward(output, x, *options, indices)
    yield max_pool_backward(*found, x.shape, window).cpu(), expected

"""max_pool2d by a shader. DirectML's indices count from the start of the batch, and it drops NaN."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import MOST_READS, on_adapter, output_like
from .strided import TYPES

Window = tuple[int, ...]  # the kernel, stride, padding and dilation, each as (y, x)
_FIELDS = [f"{name}_{axis}" for name in ("kernel", "stride", "padding", "dilation") for axis in "yx"]
_COPIES = 4  # as in max_pool.hlsl


def _steps(
    adapter: Adapter, dtype: torch.dtype, shape: torch.Size, pooled: torch.Size, window: Window, task: str
) -> list[Packed]:
    if window[0] * window[1] * window[6] * window[7] > MOST_READS:
        raise Unsupported("a window has over 2^22 cells")
    planes = math.prod(shape[:-2])
    threads = -(-planes // _COPIES) * math.prod((shape if task == "backward" else pooled)[-2:])
    fields: dict[str, Any] = dict(zip((*_FIELDS, "height", "width"), (*window, *shape[-2:]), strict=True))
    fields |= {"out_height": pooled[-2], "out_width": pooled[-1], "planes": planes, "any_type": TYPES[dtype]}
    fields |= {"TYPE": dtype if dtype.is_floating_point else "any", "TASK": task}
    return [adapter.shader("max_pool", threads, input=0, output=1, indices=2, **fields)]


@on_adapter
def max_pool(
    adapter: Adapter, input: Tensor, pooled: tuple[int, ...], window: Window, with_indices: bool = True
) -> tuple[Tensor, Any]:
    """Only floats can do without the indices."""
    output = output_like(input, pooled, input.dtype)
    indices = output_like(input, pooled, torch.int64) if with_indices else None
    plan = adapter.plan(_steps, input.dtype, input.shape, pooled, window, "indices" if with_indices else "values")
    plan(input.contiguous(), output, indices)
    return output, indices


@on_adapter
def max_pool_backward(adapter: Adapter, grad: Tensor, indices: Tensor, shape: torch.Size, window: Window) -> Tensor:
    output, plan = (
        output_like(grad, shape, grad.dtype),
        adapter.plan(_steps, grad.dtype, shape, grad.shape, window, "backward"),
    )
    plan(grad.contiguous(), output, indices.contiguous())
    return output


@probes("max_pool")
def _(adapter: Adapter, type: Any, task: str) -> Iterator[Pair]:
    options, window = ([3, 3], [2, 2], [1, 1], [1, 1], False), (3, 3, 2, 2, 1, 1, 1, 1)
    x = noise((2, 3, 9, 8), dtype := torch.uint8 if type == "any" else type).float()
    output, indices = torch.ops.aten.max_pool2d_with_indices(x, *options)
    if task == "backward":
        found = max_pool_backward(output.to(dtype).to(adapter.device), indices.to(adapter.device), x.shape, window)
        yield taken(found), torch.ops.aten.max_pool2d_with_indices_backward(output, x, *options, indices).to(dtype)
        return
    found, places = max_pool(x.to(dtype).to(adapter.device), output.shape, window, task == "indices")
    yield taken(found), output.to(dtype)
    if task == "indices":
        yield taken(places), indices

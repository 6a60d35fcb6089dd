"""What the operators' mends have in common: `out=` forms, and the way through the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._directml.fallback import warn_once


def write(out: Tensor, result: Tensor) -> Tensor:
    if out.dtype != result.dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")
    if out.shape != result.shape:
        out.data = out.new_empty(result.shape)  # resize_ raises
    return out.copy_(result)


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def with_out(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The `out=` form of a kernel. The dispatcher passes the outputs by name, in order."""

    def form(*args: Any, **outs: Tensor) -> Any:
        results = kernel(*args)
        written = tuple(map(write, outs.values(), [results] if len(outs) == 1 else results))
        return written[0] if len(outs) == 1 else written

    return form


def through_cpu(operator: Callable[..., Any], *args: Any, why: str | None = None) -> Any:
    """Only a call that has no elements to copy may go without a reason, and so without a warning."""
    if why:
        warn_once(f"{operator.__name__} goes through the CPU, which is slow: {why}")
    result = operator(*tree_map_only(Tensor, Tensor.cpu, args))
    return tree_map_only(Tensor, lambda tensor: tensor.to(args[0].device), result)

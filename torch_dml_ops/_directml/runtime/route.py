"""Decides whether a call runs on the GPU, or goes through the CPU with a warning."""

import math
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import memory
from .adapter import Adapter
from .bridge import lock
from .com import DirectMLError
from .fallback import FORCE_VARIABLE, Unsupported, forced, through_cpu
from .probes import Pair, taken

MOST_BYTES = 2**31 - 4  # in a tensor: shaders address it with 32 bits
MOST_ELEMENTS = 2**31 - 4
MOST_READS = 2**22  # by one GPU thread: nothing interrupts it, so longer work would freeze the desktop

Args = ParamSpec("Args")
Result = TypeVar("Result")


def output_like(input: Tensor, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    """An empty tensor on the input's device, if DirectML can handle both. It is contiguous unless it has `strides`."""
    check_shape(shape)
    if input.dtype is torch.float64:
        raise Unsupported("DirectML has no float64 for these operators")
    check_size(input.nbytes, math.prod(shape) * 4)
    if strides or dtype is not torch.float32:  # for which torch-directml's plain empty() dispatches a cast
        return torch.empty_strided(shape, strides or packed_strides(shape), dtype=dtype, device=input.device)
    return input.new_empty(shape, dtype=dtype)


def dense(tensor: Tensor) -> Tensor:
    """Contiguous, with every digit."""
    if tensor.dtype is torch.int64 and not (tensor.is_contiguous() or memory.has_true_views):
        raise Unsupported("without patch(), a copy of strided int64 loses digits")
    return tensor.contiguous()


def check_shape(shape: Sequence[int], span: int = 0) -> None:
    """No route can help a tensor that DirectML cannot hold."""
    if max(math.prod(shape), span, *shape) > MOST_ELEMENTS or len(shape) > 64:
        raise RuntimeError(
            f"a tensor on DirectML must have under 2^31 elements and at most 64 axes, not shape {list(shape)}"
        )


def check_size(*byte_counts: int) -> None:
    if max(byte_counts) > MOST_BYTES:
        raise Unsupported("a tensor reaches the limit of 2 GiB")


def packed_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[i + 1 :]) for i in range(len(shape))]


@cache
def adapter_or_reason(device: torch.device) -> Adapter | str:
    if "1" in forced():
        return f"{FORCE_VARIABLE} is set"
    try:
        return Adapter(device)
    except (DirectMLError, OSError, ImportError) as error:
        return str(error)


def on_adapter(kernel: Callable[Concatenate[Adapter, Args], Result]) -> Callable[Args, Result]:
    """Gives the kernel the adapter of its first argument, a tensor. It raises `Unsupported` if there is none."""

    @wraps(kernel)
    def run(*args: Args.args, **options: Args.kwargs) -> Result:
        with lock:
            if isinstance(adapter := adapter_or_reason(args[0].device), str):  # type: ignore[attr-defined]
                raise Unsupported(adapter)
            return kernel(adapter, *args, **options)

    return run


class Routed(Generic[Args, Result]):
    """A backend function: kernel(adapter, input, ...) where it can, and otherwise cpu_kernel(input, ...)."""

    def __init__(self, kernel: Callable[Concatenate[Adapter, Args], Result], cpu_kernel: Callable[..., Any]) -> None:
        self._kernel: Callable[..., Any] = kernel
        self._on_gpu: Callable[..., Any] = on_adapter(kernel)
        self._cpu_kernel, self._name = cpu_kernel, self._kernel.__name__
        self._is_forced = self._name in forced()

    def __call__(self, *args: Args.args, **_: Args.kwargs) -> Result:
        try:
            if self._is_forced:
                raise Unsupported(f"{FORCE_VARIABLE} names it")
            return self._on_gpu(*args)
        except Unsupported as error:
            reason = error.with_traceback(None)
        return through_cpu(self._name, reason, args[0].device, self._cpu_kernel, *args)  # type: ignore[attr-defined]

    def both_ways(self, adapter: Adapter, input: Tensor, *args: Any) -> list[Pair]:
        """For a probe: each result on the GPU and on the CPU, from arguments on the CPU."""
        # Behind an operation of torch-directml's, so that a step out of its turn shows.
        uploaded = input.neg().to(adapter.device).neg() if input.dtype is torch.float32 else input.to(adapter.device)
        actual, expected = (
            self._kernel(adapter, uploaded, *tree_map_only(Tensor, lambda x: x.to(adapter.device), args)),
            self._cpu_kernel(input, *args),
        )
        pairs = zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
        return [(taken(ours), right) for ours, right in pairs if ours is not None]


def or_through(
    cpu_kernel: Callable[..., Any],
) -> Callable[[Callable[Concatenate[Adapter, Args], Result]], Routed[Args, Result]]:
    return lambda kernel: Routed(kernel, cpu_kernel)

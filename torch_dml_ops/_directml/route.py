"""Decides whether a call runs on the GPU, or goes through the CPU with a warning."""

import math
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from .adapter import Adapter
from .com import DirectMLError
from .fallback import Broken, Unsupported, warn_once
from .probes import Pair

MOST_BYTES = 2**31 - 4  # in a tensor: shaders address it with 32 bits
MOST_READS = 2**22  # by one GPU thread: nothing interrupts it, so longer work would freeze the desktop

_lock = threading.RLock()  # there is one set of diverted methods in the process
Args = ParamSpec("Args")
Result = TypeVar("Result")


def output_like(input: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An empty tensor on the input's device, if DirectML can handle both."""
    if input.dtype is torch.float64:
        raise Unsupported("DirectML has no float64 for these operators")
    if input.nbytes > MOST_BYTES or math.prod(shape) * 4 > MOST_BYTES:
        raise Unsupported("a tensor reaches the limit of 2 GiB")
    if dtype is torch.float16:  # for which torch-directml's plain empty() dispatches a cast
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        return torch.empty_strided(shape, strides, dtype=dtype, device=input.device)
    return input.new_empty(shape, dtype=dtype)


@cache
def adapter_or_reason(device: torch.device) -> Adapter | str:
    if os.environ.get("TORCH_DML_OPS_FORCE_CPU", "0") not in ("", "0"):
        return "TORCH_DML_OPS_FORCE_CPU is set"
    try:
        return Adapter(device)
    except (DirectMLError, OSError, ImportError) as error:
        return str(error)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
        return tuple(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


class Routed(Generic[Args, Result]):
    """A backend function: kernel(adapter, input, ...) where it can, and otherwise cpu_kernel(input, ...)."""

    def __init__(self, kernel: Callable[Concatenate[Adapter, Args], Result], cpu_kernel: Callable[..., Any]) -> None:
        self._kernel: Callable[..., Any] = kernel
        self._cpu_kernel = cpu_kernel

    def __call__(self, *args: Args.args, **_: Args.kwargs) -> Result:
        device = args[0].device  # type: ignore[attr-defined]
        try:
            with _lock:
                if isinstance(adapter := adapter_or_reason(device), str):
                    raise Unsupported(adapter)
                return self._kernel(adapter, *args)
        except Unsupported as reason:
            subject = "a call" if isinstance(reason, Broken) else self._kernel.__name__
            message = f"{subject} goes through the CPU, which is slow: {reason}"
        warn_once(message)
        return _moved(self._cpu_kernel(*_moved(args, "cpu")), device)

    def both_ways(self, adapter: Adapter, input: Tensor, *args: Any) -> list[Pair]:
        """For a probe: each result on the GPU and on the CPU, from arguments on the CPU."""
        # Behind an operation of torch-directml's, so that a step out of its turn shows.
        uploaded = input.neg().to(adapter.device).neg() if input.dtype is torch.float32 else input.to(adapter.device)
        actual, expected = (
            self._kernel(adapter, uploaded, *_moved(args, adapter.device)),
            self._cpu_kernel(input, *args),
        )
        pairs = zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
        return [(ours.cpu(), right) for ours, right in pairs if ours is not None]


def or_through(
    cpu_kernel: Callable[..., Any],
) -> Callable[[Callable[Concatenate[Adapter, Args], Result]], Routed[Args, Result]]:
    return lambda kernel: Routed(kernel, cpu_kernel)

"""Decides whether a call runs on the GPU, or goes through the CPU with a warning."""

import math
import os
import threading
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from . import descriptors
from .adapter import Adapter
from .com import DirectMLError

MOST_BYTES = 2**31 - 4  # in a tensor: shaders address it with 32 bits
MOST_READS = 2**22  # by one GPU thread: Windows removes a device that stays busy for two seconds

_lock = threading.RLock()  # there is one set of diverted methods in the process
_warned: set[str] = set()


class Unsupported(Exception):
    """The GPU cannot do this call. The message says why, and is the same for all such calls."""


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


def _describe_self_check() -> Any:
    values = descriptors.tensor(4, (1, 1, 1, 3))
    return descriptors.ValueScale2d(values, values, 2.0, 1, descriptors.floats([1.0]))


def _self_check(adapter: Adapter, device: torch.device) -> None:
    """An operator and a shader of ours must take their turns between two of torch-directml's."""
    start = torch.tensor([1, 2, 3], dtype=torch.float32, device="cpu").to(device)
    doubled, scaled, result = start + start, torch.empty_like(start), torch.empty_like(start)
    if not (step := adapter.operator(_describe_self_check, (), doubled, scaled)):
        raise DirectMLError("the carrier has too few descriptors")
    adapter.run(step, adapter.shader("value_scale_2d", 3, (scaled, result, start, start), (3, 0, 0, 1, 3, 3)))
    if (found := (result + start).cpu().tolist()) != [7, 22, 45]:
        raise DirectMLError(f"the self-check gave {found}, not [7, 22, 45]")


@cache
def adapter_or_reason(device: torch.device) -> Adapter | str:
    if os.environ.get("TORCH_DML_OPS_FORCE_CPU", "0") not in ("", "0"):
        return "TORCH_DML_OPS_FORCE_CPU is set"
    try:
        _self_check(adapter := Adapter(device), device)
    except (DirectMLError, OSError, ImportError) as error:
        return str(error)
    return adapter


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
        return tuple(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def or_through(cpu_kernel: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes kernel(adapter, input, ...) a backend function, with `cpu_kernel` as its way out."""

    def decorate(kernel: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(kernel)
        def routed(input: Tensor, *args: Any) -> Any:
            try:
                with _lock:
                    if isinstance(adapter := adapter_or_reason(input.device), str):
                        raise Unsupported(adapter)
                    return kernel(adapter, input, *args)
            except Unsupported as unsupported:
                message = f"torch_dml_ops: {kernel.__name__} goes through the CPU, which is slow: {unsupported}"
            if message not in _warned:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                _warned.add(message)
            return _moved(cpu_kernel(*_moved((input, *args), "cpu")), input.device)

        return routed

    return decorate

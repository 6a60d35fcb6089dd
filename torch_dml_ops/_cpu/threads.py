"""Finds torch's OpenMP runtime, so that the kernels run on its threads and no second pool spins."""

import ctypes
import sys
import warnings
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .._native import structure

Threads = structure("Threads", fork=c_void_p, thread_number=c_void_p, count=c_int64)

# PyPI's, ROCm's and conda-forge's builds of torch each bring their own.
_WINDOWS_RUNTIMES = "libiomp5md.dll", "libomp140.x86_64.dll", "libomp140.aarch64.dll", "libomp140.dll", "libomp.dll"
_FORK = "GOMP_parallel" if sys.platform == "linux" else "__kmpc_fork_call"


def _loaded_runtimes() -> list[ctypes.CDLL]:
    if sys.platform != "win32":  # a lookup in torch's library also searches those that it links
        return [ctypes.CDLL(str(path)) for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*")]
    handle_of = ctypes.CFUNCTYPE(c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", ctypes.CDLL("kernel32")))
    return [ctypes.CDLL(name, handle=handle) for name in _WINDOWS_RUNTIMES if (handle := handle_of(name))]


@cache
def team(count: int) -> Any:
    for runtime in _loaded_runtimes():
        if hasattr(runtime, _FORK):
            fork, thread_number = (ctypes.cast(runtime[name], c_void_p) for name in (_FORK, "omp_get_thread_num"))
            return Threads(fork=fork, thread_number=thread_number, count=count)
    if count > 1:
        message = "torch_dml_ops: the CPU kernels use one thread, because torch has loaded no known OpenMP runtime"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Threads(count=1)

"""Loads the native core for this processor, and lends it torch's threads."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from .._native import library_path

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3, torch.uint8: 4}
_OUT_OF_MEMORY = -1


def instruction_sets() -> list[str]:
    """Those that this machine can run, best last. On ARM64 the baseline is NEON."""
    count = {"AVX2": 2, "AVX512": 3}.get(torch.backends.cpu.get_cpu_capability(), 1)
    return ["baseline", "avx2", "avx512"][:count]


INSTRUCTION_SET = os.environ.get("TORCH_DML_OPS_ISA") or instruction_sets()[-1]
if INSTRUCTION_SET not in instruction_sets():
    raise ImportError(f"TORCH_DML_OPS_ISA is {INSTRUCTION_SET!r}, but this machine has only {instruction_sets()}")

_library = ctypes.CDLL(library_path(f"_cpu/kernels-{INSTRUCTION_SET}"))
_runtime, _fork = {
    "linux": ("libtorch_cpu.so", "GOMP_parallel"),
    "win32": ("libiomp5md.dll", "__kmpc_fork_call"),
    "darwin": ("libtorch_cpu.dylib", "__kmpc_fork_call"),
}[sys.platform]
_openmp = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _runtime))
_TEAM = [ctypes.cast(_openmp[name], ctypes.c_void_p).value for name in (_fork, "omp_get_thread_num")]


def kernel(name: str, fields: str) -> Callable[..., int]:
    """A caller of dml_<name>, whose `Call` struct holds the threads, the dtype and then `fields`.

    It returns 0, or a bad box's row plus one. One packed struct is far cheaper than many ctypes arguments.
    """
    function = _library[f"dml_{name}"]
    function.restype = ctypes.c_int64
    pack = struct.Struct(f"PPqq{fields}").pack

    def call(dtype: torch.dtype, *values: float, tail: bytes = b"") -> int:
        status: int = function(pack(*_TEAM, torch.get_num_threads(), DTYPES[dtype], *values) + tail)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"dml::{name}: not enough memory for the kernel's tables")
        return status

    return call

"""Loads the native core for this processor, and declares calls into it."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch

from .._native import library_path, structure
from .threads import Threads, team

CALLS: dict[str, Any] = {}  # each kernel's struct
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


def kernel(name: str, **fields: Any) -> Callable[..., int]:
    """A caller of dml_<name>, whose struct holds the threads, the dtype and then `fields`.

    It takes the fields by name, with 0 for those left out, and returns 0 or what the kernel has to report.
    """
    call_type = CALLS[name] = structure("Call", threads=Threads, dtype=ctypes.c_int64, **fields)
    function = _library[f"dml_{name}"]
    function.restype = ctypes.c_int64

    def call(dtype: torch.dtype, **values: Any) -> int:
        status: int = function(ctypes.byref(call_type(team(torch.get_num_threads()), DTYPES[dtype], **values)))
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"dml::{name}: not enough memory for the kernel's tables")
        return status

    return call

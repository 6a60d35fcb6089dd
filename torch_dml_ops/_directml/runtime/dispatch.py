"""Reads and overwrites the kernels in torch's dispatcher, and makes native ones."""

import ctypes
from ctypes import c_int32, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from ..._native import structure
from ..._registry import overload, register
from .layout import DISPATCHER, native, of_torch, use_torch

MOST_ARGUMENTS = 16  # of an operator with a native kernel

# torch's symbols, on Linux and on Windows.
_KERNEL_IN_FORCE = (
    "_ZNK3c104impl13OperatorEntry25computeDispatchTableEntryERKNS_10DispatcherENS_11DispatchKeyE",
    "?computeDispatchTableEntry@OperatorEntry@impl@c10@@AEBAAEBVKernelFunction@3@AEBVDispatcher@3@W4DispatchKey@3@@Z",
)
_REFRESH_TABLE = (
    "_ZN3c104impl13OperatorEntry20updateDispatchTable_ERKNS_10DispatcherENS_11DispatchKeyE",
    "?updateDispatchTable_@OperatorEntry@impl@c10@@AEAAXAEBVDispatcher@3@W4DispatchKey@3@@Z",
)

Kernel = structure("Kernel", **dict.fromkeys(("functor", "boxed", "unboxed", "symbolic"), c_void_p))
_COUNTED: dict[str, Any] = {"methods": c_void_p, "references": c_uint32, "weak_references": c_uint32}
Guard = structure(
    "Guard",
    **_COUNTED,
    **dict.fromkeys(("stock", "judge", "outside"), Kernel),
    view=c_void_p,
    finder=c_void_p,
    **dict.fromkeys(("arguments", "results", "first_written", "allocates", "leaves_open", "training"), c_int32),
)
Autocast = structure("Autocast", **_COUNTED, **dict.fromkeys(("policy", "arguments", "results", "dtype"), c_int32))
Repeater = structure("Repeater", **_COUNTED, python=Kernel, plain_keys=c_uint64, arguments=c_int32, leaves_open=c_int32)


def entry_of(name: str) -> int:
    """The address of the dispatcher's entry for an operator such as "aten::add.Tensor"."""
    packet, _, variant = name.partition(".")
    handle = torch._C._dispatch_find_schema_or_throw(packet, variant)
    # pybind11's object points to an OperatorHandle, and that to the entry.
    return ctypes.POINTER(c_void_p).from_address(id(handle) + object.__basicsize__)[0]


def _on_entry(symbols: tuple[str, str], entry: int, key: DispatchKey) -> int:
    return of_torch(symbols, c_void_p, c_void_p, c_void_p, c_uint16)(entry, of_torch(DISPATCHER)(), key.value)


def kernel_in_force(entry: int, key: DispatchKey) -> Any:
    """A copy, which can be called for ever."""
    kernel = Kernel.from_buffer_copy(Kernel.from_address(_on_entry(_KERNEL_IN_FORCE, entry, key)))
    native.dml_keep_kernel(ctypes.byref(kernel))
    return kernel


def overwrite_kernel(entry: int, key: DispatchKey, kernel: Any) -> None:
    """Overwrites the kernel that is in force: one registered for this key, or the fallback that all others share."""
    native.dml_keep_kernel(ctypes.byref(kernel))
    ctypes.memmove(_on_entry(_KERNEL_IN_FORCE, entry, key), ctypes.byref(kernel), ctypes.sizeof(kernel))
    refresh(entry, key)


def refresh(entry: int, key: DispatchKey) -> None:
    _on_entry(_REFRESH_TABLE, entry, key)


def put_kernel(name: str, key: DispatchKey, kernel: Any) -> None:
    """Gives the operator a native kernel for this key alone."""
    register(name, key, overload(name))  # only to make the place that is overwritten
    overwrite_kernel(entry_of(name), key, kernel)


def bits_of(keys: DispatchKeySet) -> int:
    return ctypes.POINTER(c_uint64).from_address(id(keys) + object.__basicsize__)[0]  # as in `entry_of`


def native_kernel(fields: Any) -> Any:
    """From a `Guard`, an `Autocast` or a `Repeater`."""
    use_torch()
    native[f"dml_make_{type(fields).__name__.lower()}"](ctypes.byref(fields), ctypes.byref(kernel := Kernel()))
    return kernel


def guard(view: str | None = None, **fields: Any) -> Any:
    """`view` names a function of csrc/directml/views.cpp."""
    return native_kernel(Guard(view=view and ctypes.cast(native[f"dml_{view}"], c_void_p), **fields))

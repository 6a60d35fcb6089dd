"""Just enough COM, on ctypes."""

import ctypes
import os
import uuid
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_int32, c_void_p
from typing import Any

WINDOWS = os.name == "nt"
_RELEASE = 2


class DirectMLError(RuntimeError):
    pass


def check(result: int, action: str) -> None:
    if result < 0:
        raise DirectMLError(f"{action} failed with HRESULT {result & 0xFFFFFFFF:#010x}")


def iid(text: str) -> bytes:
    return uuid.UUID(text).bytes_le


def vtable_entry(address: int, slot: int) -> int:
    """Where the object at `address` keeps the pointer to a method."""
    return ctypes.c_uint64.from_address(address).value + 8 * slot


def method(address: int, slot: int, returns: Any = c_int32) -> Any:
    return ctypes.CFUNCTYPE(returns)(ctypes.c_uint64.from_address(vtable_entry(address, slot)).value)


def call(address: int, slot: int, *args: Any, returns: Any = c_int32) -> Any:
    return method(address, slot, returns)(c_void_p(address), *args)


class Object:
    """Owns one reference to a COM object, and can be passed to a method as it is."""

    def __init__(self, action: str, create: Callable[..., int], *args: Any) -> None:
        """Calls create(*args, &object)."""
        self._as_parameter_ = c_void_p()
        check(create(*args, byref(self._as_parameter_)), action)
        self.address = self._as_parameter_.value or 0
        # Not at exit, when the GPU may be at work and the driver half unloaded.
        weakref.finalize(self, call, self.address, _RELEASE).atexit = False

    def call(self, slot: int, *args: Any, returns: Any = c_int32) -> Any:
        return call(self.address, slot, *args, returns=returns)

    def create(self, action: str, slot: int, *args: Any) -> "Object":
        return Object(action, self.call, slot, *args)


def make_writable(entry: int) -> None:
    """Vtables lie in read-only pages."""
    if WINDOWS:
        page_readwrite = 4
        done = ctypes.CDLL("kernel32").VirtualProtect(c_void_p(entry), c_void_p(8), page_readwrite, byref(c_int32()))
    else:
        done = ctypes.CDLL(None).mprotect(c_void_p(entry & ~4095), c_void_p(4096), 3) == 0
    if not done:
        raise DirectMLError("the system refused to make DirectML's method table writable")


def array(kind: Any, values: Any) -> Any:
    return ctypes.cast((kind * len(values))(*values), POINTER(kind))

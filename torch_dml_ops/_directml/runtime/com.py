"""Just enough COM, on ctypes."""

import atexit
import ctypes
import os
import uuid
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_int32, c_void_p, py_object
from functools import partial
from typing import Any

WINDOWS = os.name == "nt"
SLOTS = {
    "IUnknown::AddRef": 1,
    "IUnknown::Release": 2,
    "ID3D10Blob::GetBufferPointer": 3,
    "ID3D10Blob::GetBufferSize": 4,
    "ID3D12Resource::GetDevice": 7,
    "ID3D12Device::CreateComputePipelineState": 11,
    "ID3D12Device::CreateRootSignature": 16,
    "IDMLDevice::CreateOperator": 8,
    "IDMLDevice::CompileOperator": 9,
    "IDMLDevice::CreateOperatorInitializer": 10,
    "IDMLDevice::CreateCommandRecorder": 11,
    "IDMLDevice::CreateBindingTable": 12,
    "IDMLDispatchable::GetBindingProperties": 8,
    "IDMLBindingTable::BindInputs": 8,
    "IDMLCommandRecorder::RecordDispatch": 8,
}
IIDS = {
    interface: uuid.UUID(text).bytes_le
    for interface, text in {
        "ID3D12Device": "189819f1-1db6-4b57-be54-1821339b85f7",
        "ID3D12RootSignature": "c54a6b66-72df-4ee8-8be5-a946a1429214",
        "ID3D12PipelineState": "765a30f3-f624-4c6f-a828-ace948622445",
        "IDMLDevice": "6dbd6437-96fd-423f-a98c-ae5e7c2a573f",
        "IDMLOperator": "26caae7a-3081-4633-9581-226fbe57695d",
        "IDMLCompiledOperator": "6b15e56a-bf5c-4902-92d8-da3a650afea4",
        "IDMLOperatorInitializer": "427c1113-435c-469c-8676-4d5dd072f813",
        "IDMLCommandRecorder": "e6857a76-2e3e-4fdd-bff4-5d2ba10fb453",
        "IDMLBindingTable": "29c687dc-de74-4e3b-ab00-1168f2fc3cfc",
    }.items()
}


class DirectMLError(RuntimeError):
    pass


def check(result: int, action: str) -> None:
    if result < 0:
        raise DirectMLError(f"{action} failed with HRESULT {result & 0xFFFFFFFF:#010x}")


def vtable_entry(address: int, name: str) -> int:
    """Where the object at `address` keeps the pointer to a method."""
    return ctypes.c_uint64.from_address(address).value + 8 * SLOTS[name]


def method(address: int, name: str, returns: Any = c_int32, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(returns, *arguments)(ctypes.c_uint64.from_address(vtable_entry(address, name)).value)


def call(address: int, name: str, *args: Any, returns: Any = c_int32) -> Any:
    return method(address, name, returns)(c_void_p(address), *args)


_watchers: set[Any] = set()  # a weak reference calls back only while it exists
atexit.register(_watchers.clear)  # at exit the GPU may be at work, and the driver half unloaded


class Object:
    """Owns one reference to a COM object, and can be passed to a method as it is."""

    def __init__(self, action: str, create: Callable[..., int], *args: Any) -> None:
        """Calls create(*args, &object)."""
        self._as_parameter_ = c_void_p()
        check(create(*args, byref(self._as_parameter_)), action)
        self.address = self._as_parameter_.value or 0
        # The callback runs no Python, where Ctrl-C would be lost.
        release = partial(method(self.address, "IUnknown::Release", None, c_void_p, py_object), self.address)
        _watchers.difference_update([each for each in list(_watchers) if each() is None])
        _watchers.add(weakref.ref(self, release))

    def call(self, name: str, *args: Any, returns: Any = c_int32) -> Any:
        return call(self.address, name, *args, returns=returns)

    def create(self, interface: str, name: str, *args: Any) -> "Object":
        return Object(name, self.call, name, *args, IIDS[interface])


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

"""All that we know of torch-directml's internals: where its tensors lie, and how to join its command list."""

import ctypes
import sys
from ctypes import byref, c_int32, c_uint32, c_uint64, c_void_p, py_object
from functools import partial
from importlib import metadata

import torch
from torch import Tensor

from .._native import library_path
from . import com
from .com import DirectMLError
from .device import Device

TESTED_VERSIONS = ("2.4.1", "0.2.5.dev240914")  # of torch and torch-directml

# The same on Windows and on WSL: a Python tensor points to its TensorImpl, and that to a COM object, the core.
_IMPL_OFFSET, _CORE_OFFSET = 24, 184
# The core's methods: bring a view up to date with its base; give the ID3D12Resource, offset and size; and
# attach an object, which it releases when it is destroyed.
_REFRESH_VIEW, _GET_BUFFER, _ATTACH = 10, 19, 22


def owns(tensor: Tensor) -> bool:
    return tensor.device.type == "privateuseone" and "torch_directml" in sys.modules


class _State(ctypes.Structure):
    """`Carrier` in csrc/directml/carrier.cpp."""

    _fields_ = (
        ("objects", c_void_p * 4),
        ("entries", c_void_p * 3),
        ("layout", c_int32 * 5),
        ("table", c_uint64 * 3),
        ("descriptors", c_uint32),
        ("first_input", c_uint64 * 3),
        ("recordings", c_int32),
        ("result", c_int32),
    )


class Carrier:
    """A tiny torch-directml operation whose place in the command list, and whose descriptors, our work takes."""

    def __init__(self, device: torch.device) -> None:
        versions = torch.__version__.split("+")[0], metadata.version("torch-directml")
        if versions != TESTED_VERSIONS:
            raise DirectMLError(f"torch and torch-directml are at {versions}, and only {TESTED_VERSIONS} are tested")
        self._condition = torch.zeros(1, dtype=torch.bool, device="cpu").to(device)
        operands = [torch.zeros(1, dtype=torch.float32, device="cpu").to(device) for _ in range(2)]
        self._operation = py_object(partial(torch.where, self._condition, *operands))
        native = ctypes.PyDLL(library_path("_directml/carrier-native"))
        self._ride = native.dml_ride
        self._ride.restype = py_object

        self._state = state = _State(layout=(_IMPL_OFFSET, _CORE_OFFSET, _REFRESH_VIEW, _GET_BUFFER, _ATTACH))
        buffer = (c_uint64 * 3)()
        native.dml_buffer_of(byref(state), c_void_p(self._condition._cdata), buffer)
        if not buffer[0] or c_uint64.from_address(id(self._condition) + _IMPL_OFFSET).value != self._condition._cdata:
            raise DirectMLError("torch-directml's tensors do not hold their buffers where we expect")
        self.device = Device(buffer[0], sys.modules["torch_directml"].directml_dll)
        objects = self.device.dml, self.device.recorder, self.device.binding_table, self.device.root_signature
        state.objects, state.entries = tuple(each.address for each in objects), self.device.binding_methods()
        for entry in state.entries:
            com.make_writable(entry)

        self.ride([])
        if state.first_input[:2] != buffer[:2]:
            raise DirectMLError("torch-directml binds another buffer than the one that we found in its tensor")
        self.descriptors: int = state.descriptors

    def ride(self, steps: list[bytes]) -> None:
        """Record the steps, in order. The caller makes sure that only one thread rides at a time."""
        state = self._state
        self._ride(byref(state), b"".join(steps), len(steps), ctypes.pythonapi.PyObject_CallNoArgs, self._operation)
        if state.recordings != 1:
            raise DirectMLError(f"torch-directml recorded the carrier {state.recordings} times, not once")
        com.check(state.result, "Recording in torch-directml's command list")

"""All that we know of torch-directml's internals: where its tensors lie, and how to join its command list."""

import ctypes
import sys
from ctypes import byref, c_int32, c_int64, c_uint32, c_uint64, c_void_p, py_object
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from . import com
from .com import DirectMLError
from .device import Device

TESTED_VERSIONS = ("2.4.1", "0.2.5.dev240914")  # of torch and torch-directml

_CORE_OFFSET = 184  # of a COM object in the TensorImpl, on Windows and on WSL
_REFRESH_VIEW, _GET_BUFFER = 10, 19  # its methods


def owns(tensor: Tensor) -> bool:
    return tensor.device.type == "privateuseone" and "torch_directml" in sys.modules


def buffer_of(tensor: Tensor) -> tuple[int, int, int]:
    """The ID3D12Resource, offset and size of a contiguous tensor."""
    core = c_uint64.from_address(tensor._cdata + _CORE_OFFSET).value
    if not core:
        raise DirectMLError("a tensor has no DirectML buffer")
    com.call(core, _REFRESH_VIEW)
    resource, offset, size = c_uint64(), c_uint64(), c_uint64()
    com.call(core, _GET_BUFFER, byref(resource), byref(offset), byref(size))
    if size.value < tensor.nbytes:
        raise DirectMLError(f"a tensor of {tensor.nbytes} bytes has a DirectML buffer of only {size.value}")
    return resource.value, offset.value, size.value


class _State(ctypes.Structure):
    """`Carrier` in csrc/directml/carrier.cpp."""

    _fields_ = (
        ("objects", c_void_p * 3),
        ("entries", c_void_p * 3),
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
        condition = torch.zeros(1, dtype=torch.bool, device="cpu").to(device)
        operands = [torch.zeros(1, dtype=torch.float32, device="cpu").to(device) for _ in range(2)]
        self._condition = condition
        self._operation = py_object(partial(torch.where, condition, *operands))
        self.device = Device(buffer_of(condition)[0], sys.modules["torch_directml"].directml_dll)

        entries = self.device.binding_methods()
        for entry in entries:
            com.make_writable(entry)
        objects = self.device.dml, self.device.recorder, self.device.root_signature
        self._state = _State(tuple(each.address for each in objects), tuple(entries))
        self._ride = ctypes.PyDLL(str(Path(__file__).with_name(f"carrier-native.{'dll' if com.WINDOWS else 'so'}"))).dml_ride
        self._ride.restype = py_object

        self.ride([])
        if tuple(self._state.first_input[:2]) != buffer_of(condition)[:2]:
            raise DirectMLError("torch-directml binds another buffer than the one that we found in its tensor")
        self.descriptors: int = self._state.descriptors

    def ride(self, steps: list[bytes]) -> None:
        """Record the steps, in order. The caller makes sure that only one thread rides at a time."""
        call_object = ctypes.pythonapi.PyObject_CallNoArgs
        self._ride(byref(self._state), b"".join(steps), c_int64(len(steps)), call_object, self._operation)
        if self._state.recordings != 1:
            raise DirectMLError(f"torch-directml recorded the carrier {self._state.recordings} times, not once")
        com.check(self._state.result, "Recording in torch-directml's command list")
        self.device.check_alive()

    def wait(self) -> None:
        """Return when the GPU has done all that was recorded."""
        self._condition.cpu()

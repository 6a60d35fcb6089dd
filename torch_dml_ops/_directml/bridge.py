"""All that we know of torch-directml's internals: where its tensors lie, and how to join its command list."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_uint32, c_uint64, c_void_p, py_object
from functools import cache, partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from .._native import library_path, structure
from . import com
from .com import DirectMLError
from .descriptors import BindingTableDesc, BufferBinding
from .device import BUFFERS, Device

TESTED_VERSIONS = ("2.4.1", "0.2.5.dev240914")  # of torch and torch-directml

# The same on Windows and on WSL: a Python tensor points to its TensorImpl, and that to a COM object, the core.
_IMPL_OFFSET, _CORE_OFFSET = 24, 184
# The core's methods: bring a view up to date with its base; give the ID3D12Resource, offset and size; and
# attach an object, which it releases when it is destroyed.
_REFRESH_VIEW, _GET_BUFFER, _ATTACH = 10, 19, 22


def why_untested() -> str | None:
    versions = torch.__version__.split("+")[0], metadata.version("torch-directml")
    if versions == TESTED_VERSIONS:
        return None
    return f"torch and torch-directml are at {versions}, and only {TESTED_VERSIONS} are tested"


@cache
def _is_private(device: torch.device) -> bool:
    return device.type == "privateuseone"  # takes microseconds


def owns(tensor: Tensor) -> bool:
    return _is_private(tensor.device) and "torch_directml" in sys.modules


# As in csrc/directml/carrier.cpp.
Step = structure(
    "Step",
    pipeline=c_void_p,
    constants=c_char_p,
    dispatchable=c_void_p,
    **dict.fromkeys(("groups_x", "groups_y", "inputs", "outputs"), c_uint32),
    impls=c_void_p * BUFFERS,
    bytes=c_uint64 * BUFFERS,
)
State = structure(
    "Carrier",
    **dict.fromkeys(("device", "recorder", "binding_table", "root_signature"), c_void_p),
    **dict.fromkeys(("create_table_entry", "bind_inputs_entry", "record_dispatch_entry"), c_void_p),
    **dict.fromkeys(("impl_offset", "core_offset", "refresh_slot", "buffer_slot", "attach_slot"), c_int32),
    table=BindingTableDesc,
    first_input=BufferBinding,
    recordings=c_int32,
    result=c_int32,
)


def step(tensors: Sequence[Any], packed: Any) -> tuple[Any, Sequence[Any]]:
    """The `Step` on these tensors, any of which may be None, and the tensors, which must outlive its recording."""
    if len(tensors) > BUFFERS:
        raise ValueError(f"a step has room for {BUFFERS} tensors, not {len(tensors)}")
    impls, sizes = packed.impls, packed.bytes
    for i, tensor in enumerate(tensors):
        if tensor is not None:
            impls[i], sizes[i] = tensor._cdata, tensor.nbytes
    return packed, tensors


class Carrier:
    """A tiny torch-directml operation whose place in the command list, and whose descriptors, our work takes."""

    def __init__(self, device: torch.device) -> None:
        if reason := why_untested():
            raise DirectMLError(reason)
        self._condition = torch.zeros(1, dtype=torch.bool, device="cpu").to(device)
        operands = [torch.zeros(1, dtype=torch.float32, device="cpu").to(device) for _ in range(2)]
        self._operation = py_object(partial(torch.where, self._condition, *operands))
        native = ctypes.PyDLL(library_path("_directml/carrier-native"))
        self._ride = native.dml_ride
        self._ride.restype = py_object

        self._state = state = State(
            impl_offset=_IMPL_OFFSET,
            core_offset=_CORE_OFFSET,
            refresh_slot=_REFRESH_VIEW,
            buffer_slot=_GET_BUFFER,
            attach_slot=_ATTACH,
        )
        self._buffer_of = native.dml_buffer_of
        buffer = self.buffer_of(self._condition)
        if (
            not buffer.Buffer
            or c_uint64.from_address(id(self._condition) + _IMPL_OFFSET).value != self._condition._cdata
        ):
            raise DirectMLError("torch-directml's tensors do not hold their buffers where we expect")
        self.device = Device(buffer.Buffer, sys.modules["torch_directml"].directml_dll)
        state.device, state.root_signature = self.device.dml.address, self.device.root_signature.address
        state.recorder, state.binding_table = self.device.recorder.address, self.device.binding_table.address
        for field, entry in self.device.binding_methods().items():
            setattr(state, field, entry)
            com.make_writable(entry)

        self.ride([])
        if (state.first_input.Buffer, state.first_input.Offset) != (buffer.Buffer, buffer.Offset):
            raise DirectMLError("torch-directml binds another buffer than the one that we found in its tensor")
        self.descriptors: int = state.table.SizeInDescriptors

    def buffer_of(self, tensor: Tensor) -> Any:
        self._buffer_of(byref(self._state), c_void_p(tensor._cdata), byref(buffer := BufferBinding()))
        return buffer

    def ride(self, steps: Sequence[Any]) -> None:
        """Record the steps, in order. The caller makes sure that only one thread rides at a time."""
        state, packed = self._state, b"".join([each[0] for each in steps])
        self._ride(byref(state), packed, len(steps), ctypes.pythonapi.PyObject_CallNoArgs, self._operation)
        if state.recordings != 1:
            raise DirectMLError(f"torch-directml recorded the carrier {state.recordings} times, not once")
        com.check(state.result, "Recording in torch-directml's command list")

"""Puts our work into torch-directml's command list."""

import ctypes
import sys
import threading
import time
from array import array
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_uint32, c_uint64, c_void_p, py_object
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native import structure
from . import com, dispatch, layout, memory
from .com import DirectMLError
from .descriptors import BindingTableDesc, BufferBinding
from .device import BUFFERS, Device
from .layout import native

lock = threading.RLock()  # around each adapter's caches and checks


@cache
def _is_private(device: torch.device) -> bool:
    return device.type == "privateuseone"  # takes microseconds


def owns(tensor: Tensor) -> bool:
    return _is_private(tensor.device) and "torch_directml" in sys.modules


# As in csrc/directml/carrier.h.
Step = structure(
    "Step",
    pipeline=c_void_p,
    root_signature=c_void_p,
    constants=c_char_p,
    dispatchable=c_void_p,
    **dict.fromkeys(("groups_x", "groups_y", "inputs", "outputs"), c_uint32),
    numbers=c_uint64,
    impls=c_void_p * BUFFERS,
    bytes=c_uint64 * BUFFERS,
)
State = structure(
    "Carrier",
    **dict.fromkeys(("device", "recorder", "binding_table"), c_void_p),
    **dict.fromkeys(("create_table_entry", "bind_inputs_entry", "record_dispatch_entry"), c_void_p),
    kernel=dispatch.Kernel,
    entry=c_void_p,
    operands=c_void_p * 3,
    table=BindingTableDesc,
    first_input=BufferBinding,
    recordings=c_int32,
    result=c_int32,
)


@dataclass(eq=False)
class Scratch:
    """Memory for the steps of a `Plan`, which each call allocates."""

    words: int


Operand = Tensor | Scratch | int | None  # an int is a place among the tensors that a `Plan` is called with


class Packed(NamedTuple):
    step: Any
    operands: Sequence[Operand]
    owner: Any  # of the dispatchable or the pipeline; it and the tensors must outlive the recording
    constants: bytes = b""  # of a shader that takes its plan's numbers


def _aligned(tensor: Tensor) -> Tensor:
    """Under patch(), an input can be a view that starts where memory cannot be bound. An output never is one."""
    return tensor if memory.is_aligned(tensor) else tensor.clone()


def step(operands: Sequence[Operand], fields: Any, owner: Any = None) -> Packed:
    """The `Step` with these fields, on these operands."""
    if len(operands) > BUFFERS:
        raise ValueError(f"a step has room for {BUFFERS} tensors, not {len(operands)}")
    impls, sizes = fields.impls, fields.bytes
    operands = [_aligned(each) if isinstance(each, Tensor) else each for each in operands]
    for i, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            impls[i], sizes[i] = operand._cdata, operand.nbytes
    return Packed(fields, operands, owner)


class Plan:
    """Steps that are packed once. Calling it records them, with the tensors in the places that they left open.

    `numbers` take the place of the first constants of the shaders that take them, so no plan is made for a number.
    """

    def __init__(self, carrier: "Carrier", steps: Sequence[Packed]) -> None:
        self._record, self._device, self.steps = carrier.record, carrier.torch_device, steps
        self._words = array("Q", b"".join([each.step for each in steps]))
        self._open: list[tuple[int, int, int]] = []  # the words of an impl and of its size, and the tensor's place
        self._scratch = list({x: None for each in steps for x in each.operands if isinstance(x, Scratch)})
        self.nbytes = 0  # of the tensors that it keeps
        for i, each in enumerate(steps):
            for j, operand in enumerate(each.operands):
                if isinstance(operand, Tensor):
                    self.nbytes += operand.nbytes
                elif operand is not None:
                    word = i * ctypes.sizeof(Step) // 8 + j
                    place = operand if isinstance(operand, int) else self._scratch.index(operand) - len(self._scratch)
                    self._open.append((word + Step.impls.offset // 8, word + Step.bytes.offset // 8, place))

    def __call__(self, *tensors: Tensor | None, numbers: Sequence[float] = ()) -> None:
        words = self._words[:]  # aligning a view can run this plan again before it is recorded
        bound = [None if tensor is None else _aligned(tensor) for tensor in tensors]
        bound += [torch.empty(each.words, dtype=torch.int32, device=self._device) for each in self._scratch]
        for impl, size, place in self._open:
            if (tensor := bound[place]) is not None:
                words[impl], words[size] = tensor._cdata, tensor.nbytes
        self._run(words, numbers)

    def on_views(self, *impls: int | None, numbers: Sequence[float] = ()) -> None:
        """For shaders that are told of strides and offsets. It takes each tensor's `_cdata`, and checks no size."""
        words = self._words[:]
        for impl, _, place in self._open:
            words[impl] = impls[place] or 0
        with lock:
            self._run(words, numbers)

    def _run(self, words: array, numbers: Sequence[float]) -> None:
        changed = {i: array("f", numbers) for i, each in enumerate(self.steps) if numbers and each.constants}
        for i, constants in changed.items():
            start = i * ctypes.sizeof(Step) // 8
            constants.frombytes(self.steps[i].constants[4 * len(numbers) :])
            words[start + Step.constants.offset // 8] = constants.buffer_info()[0]
            words[start + Step.numbers.offset // 8] = len(numbers)
        self._record(words.tobytes(), len(self.steps))


class Carrier:
    """A tiny torch-directml operation whose place in the command list, and whose binding slots, our work takes."""

    def __init__(self, device: torch.device) -> None:
        layout.check(device)
        self.torch_device = device
        self._condition = torch.zeros(1, dtype=torch.bool, device="cpu").to(device)
        operands = [torch.zeros(1, dtype=torch.float32, device="cpu").to(device) for _ in range(2)]
        self._operation = py_object(partial(torch.where, self._condition, *operands))
        native.dml_record.restype = py_object

        # Other threads repeat calls natively with the first, so this one reads what happened in the second.
        state, self._outcome = State(), State()
        call_object, pause = ctypes.pythonapi.PyObject_CallNoArgs, py_object(partial(time.sleep, 0))
        self._record = partial(native.dml_record, byref(state), byref(self._outcome), call_object, pause)
        state.entry = dispatch.entry_of("aten::where.self")
        state.kernel = dispatch.kernel_in_force(state.entry, torch._C.DispatchKey.PrivateUse1)
        state.operands[:] = [each._cdata for each in (self._condition, *operands)]
        buffer = self.buffer_of(self._condition)
        self.device = Device(buffer.Buffer, sys.modules["torch_directml"].directml_dll)
        state.device = self.device.dml.address
        state.recorder, state.binding_table = self.device.recorder.address, self.device.binding_table.address
        for field, entry in self.device.binding_methods().items():
            setattr(state, field, entry)
            com.make_writable(entry)

        self.record(b"", 0)
        if (state.first_input.Buffer, state.first_input.Offset) != (buffer.Buffer, buffer.Offset):
            raise DirectMLError("torch-directml binds another buffer than the one that we found in its tensor")
        self.slots: int = state.table.SizeInDescriptors

    def buffer_of(self, tensor: Tensor) -> Any:
        native.dml_buffer_of(c_void_p(tensor._cdata), byref(buffer := BufferBinding()))
        return buffer

    def record(self, steps: bytes, count: int) -> None:
        """Record the `Step`s, in order. The caller makes sure that only one thread records at a time."""
        self._record(self._operation, steps, count)
        state = self._outcome
        if state.recordings != 1:
            raise DirectMLError(f"torch-directml recorded the carrier {state.recordings} times, not once")
        if state.result:
            com.check(state.result, "Recording in torch-directml's command list")

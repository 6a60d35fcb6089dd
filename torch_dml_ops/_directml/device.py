"""Compiles operators and shaders for one Direct3D 12 device."""

import ctypes
import struct
from ctypes import addressof, byref, c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from . import com
from .com import Object, iid
from .descriptors import BindingProperties, OperatorDesc

# The root signature of every shader; csrc/directml/carrier.cpp has the same two numbers.
BUFFERS, CONSTANTS = 5, 20

_ID3D12Device = iid("189819f1-1db6-4b57-be54-1821339b85f7")
_ID3D12RootSignature = iid("c54a6b66-72df-4ee8-8be5-a946a1429214")
_ID3D12PipelineState = iid("765a30f3-f624-4c6f-a828-ace948622445")
_IDMLDevice = iid("6dbd6437-96fd-423f-a98c-ae5e7c2a573f")
_IDMLOperator = iid("26caae7a-3081-4633-9581-226fbe57695d")
_IDMLCompiledOperator = iid("6b15e56a-bf5c-4902-92d8-da3a650afea4")
_IDMLOperatorInitializer = iid("427c1113-435c-469c-8676-4d5dd072f813")
_IDMLCommandRecorder = iid("e6857a76-2e3e-4fdd-bff4-5d2ba10fb453")
_IDMLBindingTable = iid("29c687dc-de74-4e3b-ab00-1168f2fc3cfc")


class Dispatchable(NamedTuple):
    object: Object
    descriptors: int
    temporary_bytes: int
    persistent_bytes: int


def _dispatchable(target: Object) -> Dispatchable:
    needs = BindingProperties()
    # A returned struct's address goes after `this` on Windows, and before it elsewhere.
    args = (target, byref(needs)) if com.WINDOWS else (byref(needs), target)
    com.method(target.address, 8, None)(*args)  # GetBindingProperties
    return Dispatchable(
        target, needs.RequiredDescriptorCount, needs.TemporaryResourceSize, needs.PersistentResourceSize
    )


class Device:
    """A DirectML device of our own, on the Direct3D device that holds `resource`."""

    def __init__(self, resource: int, directml: str) -> None:
        self.d3d = Object("GetDevice", com.call, resource, 7, _ID3D12Device)
        self.dml = Object("DMLCreateDevice", ctypes.CDLL(directml).DMLCreateDevice, self.d3d, 0, _IDMLDevice)
        self.recorder = self.dml.create("CreateCommandRecorder", 11, _IDMLCommandRecorder)
        self.binding_table = self.dml.create("CreateBindingTable", 12, None, _IDMLBindingTable)
        self.root_signature = self._root_signature()
        self._pipelines: dict[str, Object] = {}

    def _root_signature(self) -> Object:
        uav, constants = 4, 1  # D3D12_ROOT_PARAMETER_TYPE
        parameters = [struct.pack("I4xI20x", uav, register) for register in range(BUFFERS)]
        parameters.append(struct.pack("I12xI12x", constants, CONSTANTS))
        table = ctypes.create_string_buffer(b"".join(parameters))
        desc = struct.pack("IP24x", len(parameters), addressof(table))
        serialize = ctypes.CDLL("d3d12.dll" if com.WINDOWS else "libd3d12.so").D3D12SerializeRootSignature
        blob = Object("D3D12SerializeRootSignature", lambda out: serialize(desc, 1, out, None))
        data, size = c_void_p(blob.call(3, returns=c_void_p)), c_size_t(blob.call(4, returns=c_size_t))
        return self.d3d.create("CreateRootSignature", 16, c_uint32(0), data, size, _ID3D12RootSignature)

    def binding_methods(self) -> tuple[int, ...]:
        """The vtable entries of CreateBindingTable, BindInputs and RecordDispatch, which all instances share."""
        methods = (self.dml, 12), (self.binding_table, 8), (self.recorder, 8)
        return tuple(com.vtable_entry(owner.address, slot) for owner, slot in methods)

    def compile(self, descriptor: Any) -> tuple[Dispatchable, Dispatchable]:
        """The compiled operator, and the initializer that must run once before it."""
        name, desc = type(descriptor).__name__, OperatorDesc(descriptor.operator_type, addressof(descriptor))
        operator = self.dml.create(f"CreateOperator({name})", 8, byref(desc), _IDMLOperator)
        compiled = self.dml.create(f"CompileOperator({name})", 9, operator, 0, _IDMLCompiledOperator)
        operators = byref(c_void_p(compiled.address))
        initializer = self.dml.create("CreateOperatorInitializer", 10, 1, operators, _IDMLOperatorInitializer)
        return _dispatchable(compiled), _dispatchable(initializer)

    def pipeline(self, shader: str) -> Object:
        if shader not in self._pipelines:
            code = (Path(__file__).parent / "shaders" / f"{shader}.cso").read_bytes()
            start = ctypes.cast(c_char_p(code), c_void_p).value
            desc = struct.pack("PPN32x", self.root_signature.address, start, len(code))
            self._pipelines[shader] = self.d3d.create(f"Compiling {shader}", 11, desc, _ID3D12PipelineState)
        return self._pipelines[shader]

"""Compiles descriptors and shaders for one Direct3D 12 device."""

import ctypes
from ctypes import addressof, byref, c_size_t, c_void_p, pointer
from functools import cache
from typing import Any, NamedTuple

from . import com, d3d12, descriptors
from .com import IIDS, Object

# The largest root signature: all that Direct3D allows, at two words for a buffer.
BUFFERS, CONSTANTS = 8, 48


class Dispatchable(NamedTuple):
    object: Object
    slots: int  # in a binding table
    temporary_bytes: int
    persistent_bytes: int


def _dispatchable(target: Object) -> Dispatchable:
    needs = descriptors.BindingProperties()
    # A returned struct's address goes after `this` on Windows, and before it elsewhere.
    args = (target, byref(needs)) if com.WINDOWS else (byref(needs), target)
    com.method(target.address, "IDMLDispatchable::GetBindingProperties", None)(*args)
    return Dispatchable(
        target, needs.RequiredDescriptorCount, needs.TemporaryResourceSize, needs.PersistentResourceSize
    )


class Device:
    """A DirectML device of our own, on the Direct3D device that holds `resource`."""

    def __init__(self, resource: int, directml: str) -> None:
        self.d3d = Object("GetDevice", com.call, resource, "ID3D12Resource::GetDevice", IIDS["ID3D12Device"])
        self.dml = Object("DMLCreateDevice", ctypes.CDLL(directml).DMLCreateDevice, self.d3d, 0, IIDS["IDMLDevice"])
        self.recorder = self.dml.create("IDMLCommandRecorder", "IDMLDevice::CreateCommandRecorder")
        self.binding_table = self.dml.create("IDMLBindingTable", "IDMLDevice::CreateBindingTable", None)
        # By the number of buffers. Each buffer must be set for every dispatch, even one that the shader lacks.
        self.root_signature = cache(self._root_signature)

    def _root_signature(self, buffers: int) -> Object:
        parameters = (d3d12.RootParameter * (buffers + 1))()
        for register, parameter in enumerate(parameters[:buffers]):
            parameter.ParameterType = d3d12.D3D12_ROOT_PARAMETER_TYPE_UAV
            parameter.Descriptor.ShaderRegister = register
        parameters[buffers].ParameterType = d3d12.D3D12_ROOT_PARAMETER_TYPE_32BIT_CONSTANTS
        parameters[buffers].Constants.Num32BitValues = CONSTANTS
        desc = pointer(d3d12.RootSignatureDesc(NumParameters=len(parameters), pParameters=parameters))
        serialize = ctypes.CDLL("d3d12.dll" if com.WINDOWS else "libd3d12.so").D3D12SerializeRootSignature
        version = d3d12.D3D_ROOT_SIGNATURE_VERSION_1
        blob = Object("D3D12SerializeRootSignature", lambda out: serialize(desc, version, out, None))
        data = c_void_p(blob.call("ID3D10Blob::GetBufferPointer", returns=c_void_p))
        size = c_size_t(blob.call("ID3D10Blob::GetBufferSize", returns=c_size_t))
        return self.d3d.create("ID3D12RootSignature", "ID3D12Device::CreateRootSignature", 0, data, size)

    def binding_methods(self) -> dict[str, int]:
        """The vtable entries that the carrier diverts, which all instances share."""
        return {
            "create_table_entry": com.vtable_entry(self.dml.address, "IDMLDevice::CreateBindingTable"),
            "bind_inputs_entry": com.vtable_entry(self.binding_table.address, "IDMLBindingTable::BindInputs"),
            "record_dispatch_entry": com.vtable_entry(self.recorder.address, "IDMLCommandRecorder::RecordDispatch"),
        }

    def compile(self, descriptor: Any) -> tuple[Dispatchable, Dispatchable]:
        """The compiled operator, and the initializer that must run once before it."""
        desc = descriptors.OperatorDesc(Type=descriptor.operator_type, Desc=addressof(descriptor))
        operator = self.dml.create("IDMLOperator", "IDMLDevice::CreateOperator", byref(desc))
        flags = descriptors.DML_EXECUTION_FLAG_DISABLE_META_COMMANDS  # a vendor's may round in its own way
        compiled = self.dml.create("IDMLCompiledOperator", "IDMLDevice::CompileOperator", operator, flags)
        operators = byref(c_void_p(compiled.address))
        initializer = self.dml.create("IDMLOperatorInitializer", "IDMLDevice::CreateOperatorInitializer", 1, operators)
        return _dispatchable(compiled), _dispatchable(initializer)

    def pipeline(self, code: bytes, buffers: int) -> Object:
        bytecode = d3d12.ShaderBytecode(pShaderBytecode=code, BytecodeLength=len(code))
        desc = d3d12.ComputePipelineStateDesc(pRootSignature=self.root_signature(buffers).address, CS=bytecode)
        return self.d3d.create("ID3D12PipelineState", "ID3D12Device::CreateComputePipelineState", byref(desc))

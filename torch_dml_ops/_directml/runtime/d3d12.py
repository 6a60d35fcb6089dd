"""The structs of d3d12.h that shaders need."""

from ctypes import POINTER, Structure, Union, c_char_p, c_int32, c_size_t, c_uint32, c_void_p

from ..._native import structure

D3D_ROOT_SIGNATURE_VERSION_1 = 1
D3D12_ROOT_PARAMETER_TYPE_32BIT_CONSTANTS = 1
D3D12_ROOT_PARAMETER_TYPE_UAV = 4

_REGISTER = {"ShaderRegister": c_uint32, "RegisterSpace": c_uint32}


class _RootArgument(Union):
    _fields_ = (
        (
            "DescriptorTable",
            structure("D3D12_ROOT_DESCRIPTOR_TABLE", NumDescriptorRanges=c_uint32, pDescriptorRanges=c_void_p),
        ),
        ("Constants", structure("D3D12_ROOT_CONSTANTS", **_REGISTER, Num32BitValues=c_uint32)),
        ("Descriptor", structure("D3D12_ROOT_DESCRIPTOR", **_REGISTER)),
    )


class RootParameter(Structure):
    _anonymous_ = ("argument",)
    _fields_ = (("ParameterType", c_int32), ("argument", _RootArgument), ("ShaderVisibility", c_int32))


RootParameter.__name__ = "D3D12_ROOT_PARAMETER"
RootSignatureDesc = structure(
    "D3D12_ROOT_SIGNATURE_DESC",
    NumParameters=c_uint32,
    pParameters=POINTER(RootParameter),
    NumStaticSamplers=c_uint32,
    pStaticSamplers=c_void_p,
    Flags=c_int32,
)
ShaderBytecode = structure("D3D12_SHADER_BYTECODE", pShaderBytecode=c_char_p, BytecodeLength=c_size_t)
ComputePipelineStateDesc = structure(
    "D3D12_COMPUTE_PIPELINE_STATE_DESC",
    pRootSignature=c_void_p,
    CS=ShaderBytecode,
    NodeMask=c_uint32,
    CachedPSO=structure("D3D12_CACHED_PIPELINE_STATE", pCachedBlob=c_void_p, CachedBlobSizeInBytes=c_size_t),
    Flags=c_int32,
)

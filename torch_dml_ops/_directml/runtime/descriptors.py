"""DirectML's descriptors, laid out as in DirectML.h."""

import math
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_int32, c_uint32, c_uint64, c_void_p, pointer
from typing import Any

import torch

from ..._native import structure
from .com import array

DML_TENSOR_TYPE_BUFFER = 1
DML_TENSOR_DATA_TYPE_FLOAT32 = 1
DML_TENSOR_DATA_TYPE_FLOAT16 = 2
DML_TENSOR_DATA_TYPE_UINT32 = 3
DML_TENSOR_DATA_TYPE_UINT8 = 5
DML_TENSOR_DATA_TYPE_INT32 = 6
DML_TENSOR_DATA_TYPE_INT64 = 11
DML_EXECUTION_FLAG_DISABLE_META_COMMANDS = 2
DML_INTERPOLATION_MODE_NEAREST_NEIGHBOR = 0
DML_INTERPOLATION_MODE_LINEAR = 1

_DATA_TYPES = {
    torch.float32: DML_TENSOR_DATA_TYPE_FLOAT32,
    torch.float16: DML_TENSOR_DATA_TYPE_FLOAT16,
    torch.uint32: DML_TENSOR_DATA_TYPE_UINT32,
    torch.uint8: DML_TENSOR_DATA_TYPE_UINT8,
    torch.int32: DML_TENSOR_DATA_TYPE_INT32,
    torch.int64: DML_TENSOR_DATA_TYPE_INT64,
}


def _operator(name: str, code: int, **fields: Any) -> Any:
    descriptor = structure(f"DML_{name}_OPERATOR_DESC", **fields)
    descriptor.name, descriptor.operator_type = name, code
    return descriptor


BufferTensor = structure(
    "DML_BUFFER_TENSOR_DESC",
    DataType=c_int32,
    Flags=c_int32,
    DimensionCount=c_uint32,
    Sizes=POINTER(c_uint32),
    Strides=POINTER(c_uint32),
    TotalTensorSizeInBytes=c_uint64,
    GuaranteedBaseOffsetAlignment=c_uint32,
)
TensorDesc = structure("DML_TENSOR_DESC", Type=c_int32, Desc=POINTER(BufferTensor))
OperatorDesc = structure("DML_OPERATOR_DESC", Type=c_int32, Desc=c_void_p)
Size2d = structure("DML_SIZE_2D", Width=c_uint32, Height=c_uint32)
BufferBinding = structure("DML_BUFFER_BINDING", Buffer=c_void_p, Offset=c_uint64, SizeInBytes=c_uint64)
BindingTableDesc = structure(
    "DML_BINDING_TABLE_DESC",
    Dispatchable=c_void_p,
    CPUDescriptorHandle=c_uint64,
    GPUDescriptorHandle=c_uint64,
    SizeInDescriptors=c_uint32,
)
BindingProperties = structure(
    "DML_BINDING_PROPERTIES",
    RequiredDescriptorCount=c_uint32,
    TemporaryResourceSize=c_uint64,
    PersistentResourceSize=c_uint64,
)

_TENSOR, _FLOATS = POINTER(TensorDesc), POINTER(c_float)
_IN_OUT = {"InputTensor": _TENSOR, "OutputTensor": _TENSOR}
_SAMPLING = {
    "InterpolationMode": c_int32,
    "DimensionCount": c_uint32,
    "Scales": _FLOATS,
    "InputPixelOffsets": _FLOATS,
    "OutputPixelOffsets": _FLOATS,
}

RoiPooling = _operator(
    "ROI_POOLING",
    59,
    InputTensor=_TENSOR,
    ROITensor=_TENSOR,
    OutputTensor=_TENSOR,
    SpatialScale=c_float,
    PooledSize=Size2d,
)
ValueScale2d = _operator("VALUE_SCALE_2D", 65, **_IN_OUT, Scale=c_float, ChannelCount=c_uint32, Bias=_FLOATS)
Resample = _operator("RESAMPLE", 96, **_IN_OUT, InterpolationMode=c_int32, ScaleCount=c_uint32, Scales=_FLOATS)
Resample1 = _operator("RESAMPLE1", 116, **_IN_OUT, **_SAMPLING)
ResampleGrad = _operator("RESAMPLE_GRAD", 134, InputGradientTensor=_TENSOR, OutputGradientTensor=_TENSOR, **_SAMPLING)


def floats(values: Sequence[float]) -> Any:
    return array(c_float, values)


def tensor(dtype: torch.dtype, sizes: Sequence[int]) -> Any:
    buffer = BufferTensor(
        DataType=_DATA_TYPES[dtype],
        DimensionCount=len(sizes),
        Sizes=array(c_uint32, sizes),
        TotalTensorSizeInBytes=(math.prod(sizes) * dtype.itemsize + 3) // 4 * 4,
    )
    return pointer(TensorDesc(Type=DML_TENSOR_TYPE_BUFFER, Desc=pointer(buffer)))

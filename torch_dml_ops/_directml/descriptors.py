"""DirectML's descriptors, laid out as in DirectML.h."""

import math
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_float, c_int32, c_uint32, c_uint64, c_void_p, pointer
from typing import Any

from .com import array

DML_TENSOR_TYPE_BUFFER = 1
DML_TENSOR_DATA_TYPE_FLOAT32 = 1
DML_TENSOR_DATA_TYPE_FLOAT16 = 2
DML_INTERPOLATION_MODE_NEAREST_NEIGHBOR = 0
DML_INTERPOLATION_MODE_LINEAR = 1


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _operator(name: str, code: int, **fields: Any) -> Any:
    descriptor = _struct(f"DML_{name}_OPERATOR_DESC", **fields)
    descriptor.operator_type = code
    return descriptor


BufferTensor = _struct(
    "DML_BUFFER_TENSOR_DESC",
    DataType=c_int32,
    Flags=c_int32,
    DimensionCount=c_uint32,
    Sizes=POINTER(c_uint32),
    Strides=POINTER(c_uint32),
    TotalTensorSizeInBytes=c_uint64,
    GuaranteedBaseOffsetAlignment=c_uint32,
)
TensorDesc = _struct("DML_TENSOR_DESC", Type=c_int32, Desc=POINTER(BufferTensor))
OperatorDesc = _struct("DML_OPERATOR_DESC", Type=c_int32, Desc=c_void_p)
Size2d = _struct("DML_SIZE_2D", Width=c_uint32, Height=c_uint32)
BindingProperties = _struct(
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


def tensor(item_size: int, sizes: Sequence[int], row_pitch: int = 0) -> Any:
    """A float32 or float16 tensor: packed, or with `row_pitch` elements from one row to the next."""
    stored = [*sizes[:-1], row_pitch or sizes[-1]]
    buffer = BufferTensor(
        DataType=DML_TENSOR_DATA_TYPE_FLOAT32 if item_size == 4 else DML_TENSOR_DATA_TYPE_FLOAT16,
        DimensionCount=len(sizes),
        Sizes=array(c_uint32, sizes),
        Strides=array(c_uint32, [math.prod(stored[i + 1 :]) for i in range(len(sizes))]) if row_pitch else None,
        TotalTensorSizeInBytes=(math.prod(stored) * item_size + 3) // 4 * 4,
    )
    return pointer(TensorDesc(DML_TENSOR_TYPE_BUFFER, pointer(buffer)))

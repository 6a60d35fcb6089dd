from ctypes import c_int64, c_void_p

from torch import Tensor

from .core import kernel

_transpose = kernel(
    "transpose",
    input=c_void_p,
    output=c_void_p,
    **dict.fromkeys(("planes", "rows", "columns", "input_plane_stride", "input_row_stride"), c_int64),
    **dict.fromkeys(("output_plane_stride", "output_row_stride", "adds"), c_int64),
)


def transpose(input: Tensor, output: Tensor | None = None, adds: bool = False) -> Tensor:
    """Writes or adds input.mT to `output`, whose last axis is contiguous. Both are 3-D, and float32 or float64."""
    planes, rows, columns = input.shape
    output = input.new_empty(planes, columns, rows) if output is None else output
    if input.stride(2) != 1:
        return output.add_(input.mT) if adds else output.copy_(input.mT)
    _transpose(
        input.dtype,
        input=input.data_ptr(),
        output=output.data_ptr(),
        planes=planes,
        rows=rows,
        columns=columns,
        input_plane_stride=input.stride(0),
        input_row_stride=input.stride(1),
        output_plane_stride=output.stride(0),
        output_row_stride=output.stride(1),
        adds=adds,
    )
    return output

"""torch-directml casts to and from uint8 and bool silently through the CPU, and sums masks there too."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._originals import Kernel, original
from ._shared import write

_BYTES = torch.uint8, torch.bool


def widened(source: Tensor, dtype: torch.dtype) -> Tensor:
    """For `copy_`: a tensor that the device can copy into one of `dtype`, with the result that `source` should give."""
    if source.dtype is dtype or (source.dtype not in _BYTES and dtype not in _BYTES) or source.is_cpu:
        return source
    values = source.reshape(1, 1, 1, -1)
    if source.dtype is torch.uint8:
        values = torch.ops.dml.value_scale_2d(values, 1.0, [0.0])
    elif source.dtype is torch.bool:
        zero = source.new_zeros((), dtype=torch.float32)
        values = torch.where(values, zero + 1, zero)
    if dtype is torch.bool and values.dtype is not torch.float64:
        values = values.float() != 0
    elif dtype is torch.uint8 and values.dtype is not torch.float64:
        every_byte = torch.arange(256, dtype=dtype, device="cpu").to(source.device)
        values = every_byte.index_select(0, values.long().view(-1) & 255)
    return values.view(source.shape)


def _cast_first(name: str, input: Tensor, *args: Any, out: Tensor, **options: Any) -> Tensor:
    """These kernels cast their operand without `copy_`."""
    if input.dtype in _BYTES and out.dtype not in _BYTES:
        input = input.to(out.dtype)
    return original(name)(input, *args, out=out, **options)


def _any_or_all(name: str, input: Tensor, *axis: Any, out: Tensor) -> Tensor:
    if input.dtype is not torch.bool or out.dtype is not torch.bool:
        return original(name)(input, *axis, out=out)
    return write(out, input.float().sum(*axis) > 0 if "any" in name else (~input).float().sum(*axis) == 0)


_MENDS: dict[str, Kernel] = {
    **dict.fromkeys(("sum.IntList_out", "cumsum.out"), _cast_first),
    **dict.fromkeys(("any.out", "any.all_out", "all.out", "all.all_out"), _any_or_all),
}
KERNELS = {f"aten::{name}": partial(kernel, f"aten::{name}") for name, kernel in _MENDS.items()}

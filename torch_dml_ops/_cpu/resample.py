import math
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .._layout import output_format
from .._native import structure
from .._planning.cache import cache_by_bytes
from .._planning.filters import tables_of
from .._planning.sampling import Axis, Rule, output_shape
from .._planning.tables import Table
from .._portable.resample import resample as axis_by_axis
from .core import DTYPES, kernel

AXES = 5
_CPU = torch.device("cpu")
TableFields = structure(
    "Table", inputs=c_int64, outputs=c_int64, most_taps=c_int64, first=c_void_p, starts=c_void_p, weights=c_void_p
)
_resample = kernel("resample", input=c_void_p, output=c_void_p, axes=TableFields * AXES)


class _Plan(NamedTuple):
    shape: tuple[int, ...]  # the output's
    layout: torch.memory_format  # the one that the kernel works in
    returned_layout: torch.memory_format
    axes: Any  # the kernel's, which point into `tables`
    tables: dict[int, Table]
    by_axis: bool

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables.values())


def described(size: int, table: Table | None = None) -> Any:
    if table is None:
        return TableFields(inputs=size, outputs=size, most_taps=1)
    arrays = {name: getattr(table, name).ctypes.data for name in ("first", "starts", "weights")}
    return TableFields(inputs=size, outputs=table.outputs, most_taps=table.most_taps, **arrays)


@cache_by_bytes
def _plan(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, axes: tuple[Axis, ...], rule: Rule, adjoint: bool
) -> _Plan:
    like, new_shape = torch.empty_strided(shape, strides, device="meta"), output_shape(shape, axes, adjoint)
    tables = tables_of(axes, rule, adjoint, dtype) if like.numel() else {}
    # A channels_last input may need a contiguous result. The smaller of the two is copied.
    layout = returned_layout = suggest_memory_format(like)
    if layout is torch.contiguous_format and math.prod(new_shape) < like.numel():
        layout = output_format(like)

    order = [-len(shape), *range(2 - len(shape), 0), 1 - len(shape)]
    if layout is torch.contiguous_format:
        order = list(range(-len(axes), 0))
    leading = [described(1)] * AXES + [described(math.prod(shape[: -len(order)]))]
    in_memory = (leading + [described(shape[dim], tables.get(dim)) for dim in order])[-AXES:]
    # One pass multiplies the axes' taps, which is ruinous where one shrinks far and another grows far.
    taps = math.prod(len(tables[dim].weights) if dim in tables else size for dim, size in enumerate(shape, -len(shape)))
    by_axis = taps > 2048 * (like.numel() + math.prod(new_shape))
    return _Plan(new_shape, layout, returned_layout, (TableFields * AXES)(*in_memory), tables, by_axis)


def resample(input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    if input.dtype not in DTYPES:  # nearest, which only picks
        return axis_by_axis(input, axes, rule, adjoint)
    plan = _plan(input.shape, input.stride(), input.dtype, axes, rule, adjoint)
    if plan.by_axis:
        return axis_by_axis(input, axes, rule, adjoint)
    output = torch.empty(plan.shape, dtype=input.dtype, device=_CPU, memory_format=plan.layout)
    if 0 not in plan.shape:
        input = input.contiguous(memory_format=plan.layout)
        _resample(input.dtype, input=input.data_ptr(), output=output.data_ptr(), axes=plan.axes)
    return output if plan.layout is plan.returned_layout else output.contiguous(memory_format=plan.returned_layout)

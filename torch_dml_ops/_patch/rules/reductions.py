"""Sums, extremes, norms and moments along axes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._directml.aten.reduce import reduce, total
from ..call import Call
from ..envelope import Envelope
from ..repairs import contiguous, in_float32, merge_axes
from ..rule import Repeated, Rule, decomposed, without_out
from ..tensors import apart_from, as_lines, axes_of, in_place, lines, prepared, reduced_shape, require, write

aten = torch.ops.aten
Dims = list[int] | int | None


def _reduced(operation: str, input: Tensor, dims: Dims = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    require(input.numel())
    return reduce(*as_lines(input, dims), operation, reduced_shape(input, dims, keepdim))


def _summed(input: Tensor, dims: Dims, keepdim: bool, out: Tensor, *term: str, **options: Any) -> Tensor:
    """In float32, whatever the floats of the input and of `out`."""
    out = prepared(out, input, reduced_shape(input, dims, keepdim), out.dtype)
    input, lines = as_lines(apart_from(out, input), dims)
    return in_place(out, lambda target: total(input, lines, target, *term, **options))


def _count(input: Tensor, dims: Dims) -> int:
    return math.prod(input.shape[axis] for axis in axes_of(input, dims))


def _extreme(operation: str, *args: Any) -> Tensor:
    return _reduced(operation, *args)[0]


def _place_of_extreme(operation: str, input: Tensor, *args: Any) -> Tensor:
    require(input.dtype is not torch.bool)
    return _reduced(operation, input, *args)[1]


def _aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extreme("min", input, dim, keepdim), _extreme("max", input, dim, keepdim)


def _any_or_all(operation: str, input: Tensor, dims: Dims = None, keepdim: bool = False, *, out: Tensor) -> Tensor:
    require(out.dtype in (torch.bool, torch.uint8))
    found = input.bool() if dims == [] else _extreme(operation, input.bool(), dims, keepdim)
    return write(out, found.to(out.dtype))


def _result_dtype(input: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    require(dtype is None or out is None or dtype is out.dtype)
    dtype = dtype or (out.dtype if out is not None else input.dtype if input.is_floating_point() else torch.int64)
    require(dtype is not torch.float64, "DirectML has no exact float64")
    return dtype


def _total(
    operation: str, input: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor:
    """A sum or a product, in float32 or int64."""
    dtype = _result_dtype(input, dtype, out)
    require(input.numel() and dtype is not torch.bool)
    if dtype.is_floating_point and operation == "sum":
        return _summed(input if input.is_floating_point() else input.to(dtype), dims, keepdim, out)
    if dtype.is_floating_point:
        result = lines(input.to(dtype).float(), dims).prod(1)
    else:
        result = _extreme(operation, input.to(dtype).long(), dims)
    shape = reduced_shape(input, dims, keepdim)
    return prepared(out, input, shape, dtype).copy_(result.view(shape))


def _mean(input: Tensor, dims: Dims, keepdim: bool = False, *, dtype: Any = None, out: Tensor) -> Tensor:
    require((dtype or input.dtype).is_floating_point and _result_dtype(input, dtype, out).is_floating_point)
    require(input.numel())
    return _summed(
        input if input.is_floating_point() else input.float(), dims, keepdim, out, divisor=_count(input, dims)
    )


def _cumsum(input: Tensor, dim: int, *, dtype: Any = None, out: Tensor) -> Tensor:
    dtype = _result_dtype(input, dtype, out)
    require(dtype is not torch.bool)
    wide = input.to(dtype).to(torch.float32 if dtype.is_floating_point else torch.int64)
    return write(out, wide.cumsum(dim).to(dtype))


def _spread(
    root: bool, with_mean: bool, input: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    require(input.is_floating_point() and input.numel())
    freedom = _count(input, dims) - (1 if correction is None else correction)
    require(freedom > 0, "torch warns if there are no degrees of freedom")
    mean, out = input.mean(dims, keepdim, dtype=torch.float32), input.new_empty(reduced_shape(input, dims, keepdim))
    spread = _summed(input, dims, keepdim, out, "squares", means=mean.contiguous(), divisor=freedom, takes_root=root)
    return (spread, mean.to(input.dtype)) if with_mean else spread


def _norm(
    input: Tensor, p: Any = 2, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None, out: Tensor
) -> Tensor:
    require(input.is_floating_point() and input.numel() and dtype in (None, input.dtype, torch.float32))
    require(out.dtype is (dtype or input.dtype))
    if p in (None, 2):
        return _summed(input, dims, keepdim, out, "squares", takes_root=True)
    x = input.float()
    if abs(p) == math.inf:
        norm = (torch.amax if p > 0 else torch.amin)(x.abs(), dims or (), keepdim)
    elif p in (0, 1):
        norm = (x.abs() if p else (x != 0).float()).sum(dims, keepdim)
    else:
        norm = x.abs().pow(p).sum(dims, keepdim).pow(1 / p)
    return write(out, norm.to(out.dtype))


def _count_nonzero(input: Tensor, dims: list[int]) -> Tensor:
    return input.bool().sum(dims)


def _shape(call: Call) -> tuple[int, ...]:
    return reduced_shape(call.self, call.dim, call.keepdim)


def _is_along_an_axis(call: Call) -> bool:
    """a `dim` that exists, and is given if it is kept, and a `dtype` that changes nothing."""
    is_given = call.dim not in (None, []) or not call.keepdim
    return bool(axes_of(call.self, call.dim)) and is_given and call.dtype in (None, call.self.dtype)


_SUM = Envelope(strided=["self"], shape=_shape, when=_is_along_an_axis)
_SCAN = Envelope(dtypes=[torch.float32, torch.int64], shape=lambda call: call.self.shape, when=_is_along_an_axis)
_REPAIRS = in_float32, contiguous, merge_axes
_CASTS = "Casts through the CPU, returns stale memory for no elements, and aborts on six axes"
_NAN = "Ignores NaN, and raises on a 0-D tensor"
_ONLY_CPU_AND_CUDA = "torch's own kernel serves only the CPU and CUDA"

RULES = [
    Repeated(aten.sum.IntList_out, stock=_SUM, instead=partial(_total, "sum"), why=_CASTS),
    Repeated(aten.mean.out, instead=_mean, why="Takes two dispatches, and may miss an exact quotient"),
    Rule(aten.prod.int_out, stock=_SUM, repairs=_REPAIRS, instead=partial(_total, "product"), why=_CASTS),
    Rule([aten.prod.default, aten.prod.out], instead=partial(_total, "product"), why=_CASTS),
    Rule(aten.cumsum.out, stock=_SCAN, repairs=_REPAIRS, instead=_cumsum, why=_CASTS),
    Rule([aten.amax.out, aten.max.default, aten.max.unary_out], instead=partial(_extreme, "max"), why=_NAN),
    Rule([aten.amin.out, aten.min.default, aten.min.unary_out], instead=partial(_extreme, "min"), why=_NAN),
    Rule(aten.max.dim_max, instead=partial(_reduced, "max"), why=_NAN),
    Rule(aten.min.dim_min, instead=partial(_reduced, "min"), why=_NAN),
    Rule(aten.argmax.out, instead=partial(_place_of_extreme, "max"), why=_NAN),
    Rule(aten.argmin.out, instead=partial(_place_of_extreme, "min"), why=_NAN),
    Rule(aten.aminmax.out, instead=_aminmax, why="Has no kernel"),
    Rule([aten.any.out, aten.any.all_out, aten.any.dims_out], instead=partial(_any_or_all, "max"), why=_CASTS),
    Rule([aten.all.out, aten.all.all_out, aten.all.dims_out], instead=partial(_any_or_all, "min"), why=_CASTS),
    Rule(aten.count_nonzero.dim_IntList, instead=_count_nonzero, why="Has no kernel"),
    Rule(
        [aten.var.correction, aten.var.correction_out],
        instead=partial(_spread, False, False),
        why="Ignores the default correction",
    ),
    Rule([aten.std.correction, aten.std.correction_out], instead=partial(_spread, True, False), why="Has no kernel"),
    Rule(aten.var_mean.correction, instead=partial(_spread, False, True), why="Has no kernel"),
    Rule(
        [aten.std_mean.correction, aten.std_mean.correction_out], instead=partial(_spread, True, True), why="As `var`"
    ),
    Repeated(
        [aten.linalg_vector_norm.out, aten.norm.out, aten.norm.dtype_out],
        instead=_norm,
        why="Wrong for some orders",
    ),
    Rule(aten.nanmean.out, instead=without_out(aten.nanmean), takes_float64=True, why=_ONLY_CPU_AND_CUDA),
    Rule(aten.mode.values, instead=without_out(aten.mode), takes_float64=True, why=_ONLY_CPU_AND_CUDA),
    Rule(aten.trace.default, instead=decomposed, why="Has no kernel"),
]

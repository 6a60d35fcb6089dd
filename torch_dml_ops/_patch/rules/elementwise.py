"""Arithmetic, comparisons and functions of each element. Outside the envelopes, our shaders serve them."""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..._directml.aten.elementwise import Operand, compute
from ..._directml.aten.strided import TYPES
from ..call import Call
from ..envelope import FLOAT32, FLOATS, Envelope
from ..repairs import contiguous, flatten, in_float32, promote
from ..rule import Repeated, Rule, decomposed
from ..tensors import broadcast, check_writable, readable_while_writing, require, required, resize, strides_after

aten = torch.ops.aten


def _is_on_device(operand: Any) -> TypeGuard[Tensor]:
    return isinstance(operand, Tensor) and not operand.is_cpu


def number_as(number: Operand, dtype: torch.dtype) -> float:
    """A number, or a 0-D tensor on the CPU, as a cast to this dtype leaves it."""
    if isinstance(number, Tensor):
        if number.dim():
            raise RuntimeError("Expected all tensors to be on the same device, but found privateuseone and cpu")
        number = number.item()
    require(not isinstance(number, complex), "DirectML has no complex numbers")
    if dtype in FLOATS:  # the shader rounds it
        return number
    return (
        torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu").to(dtype).item()
    )


def filling(value: Operand, dtype: torch.dtype) -> Operand:
    """A number to fill with, after torch's own checks."""
    checked = torch.empty((), dtype=dtype, device="cpu").fill_(value)
    return number_as(value, dtype) if dtype in FLOATS else checked.item()


def common_dtype(first: Operand, *others: Operand) -> torch.dtype:
    if len(others) < 2:
        return torch.result_type(first, others[0] if others else first)
    # As torch does: tensors with axes first, and then the rest where they are of a higher kind.
    ranked = sorted([first, *others], key=lambda x: -min(x.dim(), 1) if isinstance(x, Tensor) else 1)
    return reduce(torch.promote_types, [torch.result_type(ranked[0], each) for each in ranked])


def apply(
    operation: str, dtype: torch.dtype, *operands: Operand, out: Tensor | None, gives: torch.dtype | None = None
) -> Tensor:
    """On operands cast to `dtype`. The result, of that dtype unless `gives` says so, is cast to `out`."""
    tensors = [each for each in operands if _is_on_device(each)]
    require(tensors and dtype in TYPES)
    shape = required(broadcast(*(each.shape for each in tensors)))
    if out is None:
        out = tensors[0].new_empty_strided(shape, strides_after(shape, tensors), dtype=gives or dtype)
    require(all(each.device == out.device for each in tensors))
    require(torch.can_cast(gives or dtype, out.dtype))
    moves_float64 = operation == "where" and dtype is out.dtype
    require(moves_float64 or torch.float64 not in (dtype, out.dtype), "DirectML has no exact float64")
    if out.shape != shape:
        require(all(each is not out for each in tensors))
        resize(out, shape, tensors)
    check_writable(out)
    ready = [readable_while_writing(out, x) if _is_on_device(x) else number_as(x, dtype) for x in operands]
    return compute(out, operation, dtype, *ready)


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _arithmetic(operation: str, dtype: torch.dtype, a: Operand, b: Operand, *c: float, out: Any) -> Tensor:
    """As on the CPU, a number beside float16 keeps its digits."""
    if dtype is torch.float16 and _is_on_device(a) and not _is_on_device(b) and (out is None or out.dtype is dtype):
        out = torch.empty_like(a, dtype=dtype) if out is None else out
        return apply(operation, torch.float32, a, b, *c, out=out)
    return apply(operation, dtype, a, b, *c, out=out)


def _add(a: Operand, b: Operand, *, alpha: float = 1, out: Tensor | None = None, operation: str = "add") -> Tensor:
    dtype = common_dtype(a, b)
    require(isinstance(alpha, int) or dtype.is_floating_point)
    require(not isinstance(alpha, bool) or dtype is torch.bool)
    return _arithmetic(operation, dtype, a, b, alpha, out=out)


def _sub(a: Operand, b: Operand, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    require(not any(isinstance(x, bool) or getattr(x, "dtype", None) is torch.bool for x in (a, b, alpha)))
    return _add(a, b, alpha=alpha, out=out, operation="subtract")


def _mul(a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    return _arithmetic("multiply", common_dtype(a, b), a, b, out=out)


def _divided(operation: str, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    dtype = common_dtype(a, b)
    if operation == "divide":
        dtype = _floating(dtype)
    elif not dtype.is_floating_point:
        require(dtype is not torch.bool)
        has_zero = (b.to(dtype) == 0).any() if _is_on_device(b) else not number_as(b, dtype)
        if has_zero and (not isinstance(a, Tensor) or a.numel()):
            raise RuntimeError("ZeroDivisionError")
    if operation in ("fmod", "remainder"):
        return apply(operation, dtype, a, b, out=out)
    return _arithmetic(operation, dtype, a, b, out=out)


def _div(a: Operand, b: Operand, *, rounding_mode: str | None = None, out: Tensor) -> Tensor:
    operations = {None: "divide", "trunc": "trunc_divide", "floor": "floor_divide"}
    require(rounding_mode in operations)
    return _divided(operations[rounding_mode], a, b, out=out)


def _pow(a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    dtype = common_dtype(a, b)
    require(dtype is not torch.bool and (isinstance(b, Tensor) or dtype.is_floating_point or b >= 0))
    if not isinstance(b, Tensor) and abs(b) == 0.5 and dtype is not torch.float16:  # the CPU takes roots for these
        return (torch.sqrt if b > 0 else torch.rsqrt)(a, out=out)  # type: ignore[arg-type]
    if not isinstance(b, Tensor) and b == 2:
        return apply("multiply", dtype, a, a, out=out)
    return apply("power", dtype, a, b, out=out)


def _compare(operation: str, swap: bool, a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    return apply(operation, common_dtype(a, b), *((b, a) if swap else (a, b)), out=out, gives=torch.bool)


def _bitwise(operation: str, a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    dtype = common_dtype(a, b)
    require(not dtype.is_floating_point)
    return apply(operation, dtype, a, b, out=out)


def _bitwise_not(a: Tensor, *, out: Tensor) -> Tensor:
    require(not a.is_floating_point() and out.dtype is a.dtype)
    return apply("xor", a.dtype, a, -1, out=out)


def _logical(operation: str, a: Operand, b: Operand = True, *, out: Tensor) -> Tensor:
    return apply(operation, torch.bool, a, b, out=out)


def clamp(a: Operand, low: Operand | None = None, high: Operand | None = None, *, out: Tensor | None = None) -> Tensor:
    bounds = [each for each in (low, high) if each is not None]
    dtype = common_dtype(a, *bounds)
    require(bounds and all(isinstance(each, Tensor) or each == each for each in bounds), "a bound is NaN")
    if len(bounds) == 1 and isinstance(bounds[0], Tensor):
        return apply("minimum" if low is None else "maximum", dtype, a, *bounds, out=out)
    if dtype.is_floating_point or dtype is torch.bool:
        least, most = (-math.inf, math.inf) if dtype.is_floating_point else (False, True)
    else:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        require(all(isinstance(each, Tensor) or least <= each <= most for each in bounds))
    return apply("clamp", dtype, a, least if low is None else low, most if high is None else high, out=out)


def _at_most(a: Operand, high: Operand, *, out: Tensor) -> Tensor:
    return clamp(a, None, high, out=out)


def _unary(operation: str, constants: tuple[float, ...], a: Tensor, *, out: Tensor | None = None) -> Tensor:
    require((out is None or out.dtype is a.dtype) and (a.dtype is not torch.bool or operation == "signum"))
    return apply(operation, a.dtype, a, *constants, out=out)


def _of_floats(operation: str, a: Tensor, *, out: Tensor) -> Tensor:
    return apply(operation, _floating(a.dtype), a, out=out)


def _atan2(a: Tensor, b: Operand = 1, *, out: Tensor) -> Tensor:
    return apply("atan2", _floating(common_dtype(a, b)), a, b, out=out)


def _sinc(a: Tensor) -> Tensor:
    angle = a.to(torch.promote_types(_floating(a.dtype), torch.float32)) * math.pi
    return torch.where(angle == 0, 1, angle.sin() / angle).to(_floating(a.dtype))


def _trunc(a: Tensor) -> Tensor:
    return torch.where(a < 0, a.ceil(), a.floor()) if a.is_floating_point() else _whole_already(a)


def _whole_already(a: Tensor) -> Tensor:
    require(not a.is_floating_point() and a.dtype is not torch.bool)
    return a


def _where(condition: Tensor, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    dtype = common_dtype(a, b)
    require(condition.dtype is torch.bool and (out is None or out.dtype is dtype))
    if dtype is torch.float64 or any(getattr(x, "dtype", None) is torch.float64 for x in (a, b)):
        a, b = (x.to(dtype) if isinstance(x, Tensor) else x for x in (a, b))
    device = next(x.device for x in (condition, a, b) if _is_on_device(x))
    return apply("where", dtype, a, b, condition if condition.dim() else condition.to(device), out=out)


def _masked_fill_(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require(broadcast(input.shape, mask.shape) == input.shape and not (isinstance(value, Tensor) and value.dim()))
    if isinstance(value, Tensor) and not value.is_cpu:
        return _where(mask, value.to(input.dtype), input, out=input)
    require(mask.dtype is torch.bool)
    return apply("where", input.dtype, filling(value, input.dtype), input, mask.to(input.device), out=input)


def _isnan(a: Tensor) -> Tensor:
    return apply("unequal", a.dtype, a, a, out=None, gives=torch.bool)


def _isinf(a: Tensor) -> Tensor:
    return a.abs() == math.inf if a.is_floating_point() else torch.zeros_like(a, dtype=torch.bool)


def _is_infinity(infinity: float, a: Tensor, *, out: Tensor) -> Tensor:
    require(out.dtype is torch.bool)
    return _compare("equal", False, a, infinity, out=out)


def _rsub(a: Tensor, b: Operand, alpha: float = 1, *, out: Tensor | None = None) -> Tensor:
    return _sub(b, a, alpha=alpha, out=out)


def _add_product(operation: str, input: Tensor, a: Tensor, b: Tensor, *, value: float = 1, out: Tensor) -> Tensor:
    dtype = common_dtype(input, a, b)
    require(dtype is not torch.bool and (operation == "add_product" or a.is_floating_point() or b.is_floating_point()))
    if not dtype.is_floating_point:
        require(torch.can_cast(dtype, out.dtype))
        return torch.add(input.to(dtype), a.to(dtype) * number_as(value, dtype) * b.to(dtype), out=out)
    return apply(operation, _widened(dtype), input, a, b, value, out=out)


def _lerp(start: Tensor, end: Tensor, weight: Operand, *, out: Tensor) -> Tensor:
    require(start.is_floating_point() and start.dtype is end.dtype is out.dtype is getattr(weight, "dtype", end.dtype))
    return apply("lerp", _widened(start.dtype), start, end, weight, out=out)


def _widened(dtype: torch.dtype) -> torch.dtype:
    """So that a number keeps its digits. The tensors are still read as they are."""
    return torch.promote_types(dtype, torch.float32)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def broadcast_shape(call: Call) -> tuple[int, ...] | None:
    return broadcast(*(each.shape for each in call.inputs().values()))


def _is_a_plain_sum(call: Call) -> bool:
    """no `alpha`."""
    return type(call.alpha) is int and call.alpha == 1


def _is_the_carrier(call: Call) -> bool:
    """the one-element call that our kernels take the place of."""
    return all(each.shape == (1,) for _, each in call.tensors())


# No envelope takes a number, for each of which torch-directml would compile a kernel and keep it.
UNARY = Envelope(FLOATS, strided=["self", "out"], in_place=True, shape=broadcast_shape)
_ROUNDING = replace(UNARY, dtypes=FLOAT32)  # a GPU rounds float16 toward zero
_BINARY = replace(_ROUNDING, strided=["self", "other", "out"])
_SUM = replace(_BINARY, when=_is_a_plain_sum)
_COMPARISON = Envelope(other_dtypes={"out": torch.bool}, strided=["self", "other"], shape=broadcast_shape)
CARRIER = Envelope(other_dtypes={"condition": torch.bool}, when=_is_the_carrier)
_INEXACT = "Takes integers through float32, swaps a first operand from the CPU, and misreads two dtypes"
_MISREADS = "Misreads two dtypes, and drops a number's fraction beside integers"
_THROUGH_FLOAT32 = "Takes integers through float32"
_SMALL = "Loses a small argument"
_open = partial(Repeated, any_numbers=True)


def _function(op: Any, operation: str, why: str) -> Rule:
    return Repeated(op, instead=partial(_of_floats, operation), why=why)


def _comparison(op: Any, operation: str, swap: bool = False) -> list[Rule]:
    kernel = partial(_compare, operation, swap)
    return [
        _open(op.Tensor_out, stock=_COMPARISON, instead=kernel, why=_MISREADS),
        _open(op.Scalar_out, instead=kernel, why="Compiles a kernel for each number"),
    ]


RULES = [
    _open(aten.add.out, stock=_SUM, instead=_add, why=_INEXACT),
    _open(aten.sub.out, instead=_sub, why="Takes three dispatches"),
    _open(aten.mul.out, stock=_BINARY, instead=_mul, why=_INEXACT),
    _open(aten.div.out, instead=_div, why="A GPU may multiply by a reciprocal, and miss an exact quotient"),
    Repeated(aten.div.out_mode, instead=_div, why="Misses exact multiples"),
    Repeated(
        [aten.floor_divide.default, aten.floor_divide.out, aten.floor_divide_.Tensor],
        instead=partial(_divided, "floor_divide"),
        why="Misses exact multiples",
    ),
    Repeated(aten.remainder.Tensor_out, instead=partial(_divided, "remainder"), why="Wrong for a large quotient"),
    Repeated(aten.fmod.Tensor_out, instead=partial(_divided, "fmod"), why="Has no kernel"),
    _open(
        [aten.rsub.Tensor, aten.rsub.Tensor_out, aten.rsub.Scalar, aten.rsub.Scalar_out], instead=_rsub, why=_INEXACT
    ),
    Repeated(
        [aten.pow.Tensor_Tensor_out, aten.pow.Tensor_Scalar_out, aten.pow.Scalar_out], instead=_pow, why=_MISREADS
    ),
    _open(aten.addcmul.out, instead=partial(_add_product, "add_product"), why=_MISREADS),
    _open(aten.addcdiv.out, instead=partial(_add_product, "add_quotient"), why=_MISREADS),
    _open([aten.lerp.Scalar_out, aten.lerp.Tensor_out], instead=_lerp, why="Has no kernel"),
    *_comparison(aten.eq, "equal"),
    *_comparison(aten.ne, "unequal"),
    *_comparison(aten.lt, "less"),
    *_comparison(aten.le, "at_most"),
    *_comparison(aten.gt, "less", swap=True),
    *_comparison(aten.ge, "at_most", swap=True),
    Rule(aten.equal.default, instead=_equal, why=_MISREADS),
    Repeated([aten.isnan.default, aten.isnan.out], instead=_isnan, why="A driver may assume that there is none"),
    Rule([aten.isinf.default, aten.isinf.out], instead=_isinf, why="It is one comparison"),
    Repeated(aten.isposinf.out, instead=partial(_is_infinity, math.inf), why="Has no kernel"),
    Repeated(aten.isneginf.out, instead=partial(_is_infinity, -math.inf), why="Has no kernel"),
    Repeated(aten.bitwise_and.Tensor_out, instead=partial(_bitwise, "and"), why="Wrong with a number"),
    Repeated(aten.bitwise_or.Tensor_out, instead=partial(_bitwise, "or"), why="As `bitwise_and`"),
    Repeated(aten.bitwise_xor.Tensor_out, instead=partial(_bitwise, "xor"), why="As `bitwise_and`"),
    Repeated(aten.bitwise_not.out, instead=_bitwise_not, why="Raises on a tensor without elements"),
    Repeated(aten.logical_and.out, instead=partial(_logical, "and"), why="The shader takes every dtype"),
    Repeated(aten.logical_or.out, instead=partial(_logical, "or"), why="The shader takes every dtype"),
    Repeated(
        [aten.logical_xor.out, aten.logical_not.out],
        instead=partial(_logical, "xor"),
        why="The shader takes every dtype",
    ),
    _open(
        [aten.clamp.out, aten.clamp.Tensor_out, aten.clamp_min.out, aten.clamp_min.Tensor_out, aten.maximum.out],
        instead=clamp,
        why="Loses NaN and infinity",
    ),
    _open([aten.clamp_max.out, aten.clamp_max.Tensor_out, aten.minimum.out], instead=_at_most, why="As `clamp`"),
    _open(aten.where.self, stock=CARRIER, instead=_where, takes_float64=True, why="Raises on two dtypes"),
    _open(aten.where.self_out, instead=_where, takes_float64=True, why="Raises on two dtypes"),
    _open(
        [aten.masked_fill_.Scalar, aten.masked_fill_.Tensor],
        instead=_masked_fill_,
        takes_float64=True,
        why="Gives the tensor new memory, which its base and views never see",
    ),
    Repeated([aten.abs.default, aten.abs.out], instead=partial(_unary, "abs", ()), why=_THROUGH_FLOAT32),
    Repeated(aten.neg.out, stock=UNARY, instead=partial(_unary, "multiply", (-1,)), why=_THROUGH_FLOAT32),
    Repeated(
        [aten.sign.out, aten.sgn.out], stock=UNARY, instead=partial(_unary, "signum", ()), why="Tried only with floats"
    ),
    _function(aten.rsqrt.out, "rsqrt", "Gives 0 for 0"),
    Rule(aten.trunc.out, instead=_trunc, why="Has no kernel"),
    Rule(
        [aten.floor.out, aten.ceil.out, aten.round.out],
        stock=UNARY,
        repairs=[contiguous, flatten],
        instead=_whole_already,
        why="Aborts on six axes",
    ),
    _function(aten.log1p.out, "log1p", _SMALL),
    _function(aten.expm1.out, "expm1", _SMALL),
    _function(aten.sinh.out, "sinh", _SMALL),
    _function(aten.tanh.out, "tanh", _SMALL),
    _function(aten.atanh.out, "atanh", _SMALL),
    _function(aten.erf.out, "erf", _SMALL),
    _function(aten.erfc.out, "erfc", "Loses a small result"),
    _function(aten.asinh.out, "asinh", "Wrong far below 0"),
    _function(aten.acosh.out, "acosh", "As `asinh`"),
    _function(aten.sin.out, "sin", "Loses a large angle"),
    _function(aten.cos.out, "cos", "Loses a large angle"),
    _function(aten.tan.out, "tan", "Loses a large angle"),
    _function(aten.asin.out, "asin", "Has only four digits"),
    _function(aten.acos.out, "acos", "Has only four digits"),
    Repeated([aten.atan.out, aten.atan2.out], instead=_atan2, why="Loses NaN"),
    Repeated(
        aten.sigmoid.out,
        stock=_ROUNDING,
        instead=partial(_of_floats, "sigmoid"),
        why="Rounds float16 toward zero, which its gradient magnifies",
    ),
    Rule(aten.sinc.out, instead=_sinc, why="Misreads strides"),
    Rule(
        [
            *(aten.sqrt.out, aten.reciprocal.out, aten.exp.out, aten.exp2.out, aten.cosh.out),
            *(aten.log.out, aten.log2.out, aten.log10.out),
        ],
        stock=_ROUNDING,
        repairs=[promote, in_float32, contiguous, flatten],
        why="Wrong or raises for integers, and aborts on six axes",
    ),
    Rule(
        [aten.frac.out, aten.nan_to_num.out, aten.logit.default, aten.logit.out, aten.xlogy.OutTensor],
        instead=decomposed,
        why="Has no kernel",
    ),
]

"""Arithmetic, comparisons and functions of each element. Outside the envelopes, one shader serves most of them."""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..._directml.aten.elementwise import Operand, Operation, compute
from ..._directml.runtime.memory import allocation
from ..call import Call
from ..envelope import FLOAT32, Envelope
from ..repairs import contiguous, flatten, promote
from ..rule import Rule, decomposed
from ..tensors import broadcast, check_writable, readable_while_writing, require, required

aten = torch.ops.aten
_NUMBER_DTYPES = torch.float32, torch.float64, torch.int64  # of a 0-D tensor on the CPU; others abort
_LARGEST = torch.finfo(torch.float32).max


def _is_on_device(operand: Any) -> TypeGuard[Tensor]:
    return isinstance(operand, Tensor) and not operand.is_cpu


def number_as(number: Operand, dtype: torch.dtype) -> float:
    """A number, or a 0-D tensor on the CPU, as a cast to this dtype leaves it."""
    if isinstance(number, Tensor):
        if number.dim():
            raise RuntimeError("Expected all tensors to be on the same device, but found privateuseone and cpu")
        number = number.item()
    if dtype is torch.float32 and isinstance(number, (int, float)) and abs(number) <= _LARGEST:
        return number
    require(not isinstance(number, complex), "DirectML has no complex numbers")
    return (
        torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu").to(dtype).item()
    )


def common_dtype(first: Operand, *others: Operand) -> torch.dtype:
    if len(others) < 2:
        return torch.result_type(first, others[0] if others else first)
    # As torch does: tensors with axes first, and then the rest where they are of a higher kind.
    ranked = sorted([first, *others], key=lambda x: -min(x.dim(), 1) if isinstance(x, Tensor) else 1)
    return reduce(torch.promote_types, [torch.result_type(ranked[0], each) for each in ranked])


def apply(
    operation: Operation, dtype: torch.dtype, *operands: Operand, out: Tensor | None, gives: torch.dtype | None = None
) -> Tensor:
    """On operands cast to `dtype`. The result, of that dtype unless `gives` says so, is cast to `out`."""
    tensors = [each for each in operands if _is_on_device(each)]
    require(tensors)
    shape = required(broadcast(*(each.shape for each in tensors)))
    if out is None:
        fits = tensors[0].shape == shape
        out = torch.empty_like(tensors[0], dtype=dtype) if fits else tensors[0].new_empty(shape, dtype=dtype)
    require(all(each.device == out.device for each in tensors))
    require(torch.can_cast(gives or dtype, out.dtype))
    moves_float64 = operation is Operation.WHERE and dtype is out.dtype
    require(moves_float64 or torch.float64 not in (dtype, out.dtype), "DirectML has no exact float64")
    if out.shape != shape:
        require(all(each is not out for each in tensors))
        out.resize_(shape)
    check_writable(out)
    ready = [readable_while_writing(out, x) if _is_on_device(x) else number_as(x, dtype) for x in operands]
    return compute(out, operation, dtype, *ready)


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _arithmetic(operation: Operation, dtype: torch.dtype, a: Operand, b: Operand, *c: float, out: Any) -> Tensor:
    """As on the CPU, a number beside float16 keeps its digits."""
    if dtype is torch.float16 and _is_on_device(a) and not _is_on_device(b) and (out is None or out.dtype is dtype):
        out = torch.empty_like(a, dtype=dtype) if out is None else out
        return apply(operation, torch.float32, a, b, *c, out=out)
    return apply(operation, dtype, a, b, *c, out=out)


def _add(a: Operand, b: Operand, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    dtype = common_dtype(a, b)
    require(isinstance(alpha, int) or dtype.is_floating_point)
    require(not isinstance(alpha, bool) or dtype is torch.bool)
    return _arithmetic(Operation.ADD, dtype, a, b, alpha, out=out)


def _sub(a: Operand, b: Operand, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    require(not any(isinstance(x, bool) or getattr(x, "dtype", None) is torch.bool for x in (a, b, alpha)))
    return _add(a, b, alpha=-alpha, out=out)


def _mul(a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    return _arithmetic(Operation.MULTIPLY, common_dtype(a, b), a, b, out=out)


def _divided(operation: Operation, a: Operand, b: Operand, *, out: Tensor | None = None) -> Tensor:
    dtype = common_dtype(a, b)
    if operation is Operation.DIVIDE:
        dtype = _floating(dtype)
    elif not dtype.is_floating_point:
        require(dtype is not torch.bool)
        has_zero = (b.to(dtype) == 0).any() if _is_on_device(b) else not number_as(b, dtype)
        if has_zero and (not isinstance(a, Tensor) or a.numel()):
            raise RuntimeError("ZeroDivisionError")
    if operation in (Operation.FMOD, Operation.REMAINDER):
        return apply(operation, dtype, a, b, out=out)
    return _arithmetic(operation, dtype, a, b, out=out)


def _div(a: Operand, b: Operand, *, rounding_mode: str | None = None, out: Tensor) -> Tensor:
    operations = {None: Operation.DIVIDE, "trunc": Operation.TRUNC_DIVIDE, "floor": Operation.FLOOR_DIVIDE}
    require(rounding_mode in operations)
    return _divided(operations[rounding_mode], a, b, out=out)


def _pow(a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    dtype = common_dtype(a, b)
    require(dtype is not torch.bool and (isinstance(b, Tensor) or dtype.is_floating_point or b >= 0))
    if not isinstance(b, Tensor) and abs(b) == 0.5 and dtype is not torch.float16:  # the CPU takes roots for these
        return (torch.sqrt if b > 0 else torch.rsqrt)(a, out=out)  # type: ignore[arg-type]
    return apply(Operation.POWER, dtype, a, b, out=out)


def _compare(operation: Operation, swap: bool, a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    return apply(operation, common_dtype(a, b), *((b, a) if swap else (a, b)), out=out, gives=torch.bool)


def _bitwise(operation: Operation, a: Operand, b: Operand, *, out: Tensor) -> Tensor:
    dtype = common_dtype(a, b)
    require(not dtype.is_floating_point)
    return apply(operation, dtype, a, b, out=out)


def _bitwise_not(a: Tensor, *, out: Tensor) -> Tensor:
    require(not a.is_floating_point() and out.dtype is a.dtype)
    return apply(Operation.XOR, a.dtype, a, -1, out=out)


def _logical(operation: Operation, a: Operand, b: Operand = True, *, out: Tensor) -> Tensor:
    return apply(operation, torch.bool, a, b, out=out)


def clamp(a: Operand, low: Operand | None = None, high: Operand | None = None, *, out: Tensor | None = None) -> Tensor:
    bounds = [each for each in (low, high) if each is not None]
    dtype = common_dtype(a, *bounds)
    require(bounds and all(isinstance(each, Tensor) or each == each for each in bounds), "a bound is NaN")
    if dtype.is_floating_point or dtype is torch.bool:
        least, most = (-math.inf, math.inf) if dtype.is_floating_point else (False, True)
    else:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        require(all(isinstance(each, Tensor) or least <= each <= most for each in bounds))
    return apply(Operation.CLAMP, dtype, a, least if low is None else low, most if high is None else high, out=out)


def _at_most(a: Operand, high: Operand, *, out: Tensor) -> Tensor:
    return clamp(a, None, high, out=out)


def _of_same_dtype(operation: Operation, *constants: float, a: Tensor, out: Tensor) -> Tensor:
    require(out.dtype is a.dtype and (a.dtype is not torch.bool or operation is Operation.SIGNUM))
    return apply(operation, a.dtype, a, *constants, out=out)


def _unary(operation: Operation, *constants: float) -> Any:
    return lambda a, *, out: _of_same_dtype(operation, *constants, a=a, out=out)


def _of_floats(operation: Operation, a: Tensor, b: Operand = 1, *, out: Tensor) -> Tensor:
    return apply(operation, _floating(common_dtype(a, b) if isinstance(b, Tensor) else a.dtype), a, b, out=out)


def _sinc(a: Tensor) -> Tensor:
    angle = a.to(torch.promote_types(_floating(a.dtype), torch.float32)) * math.pi
    return torch.where(angle == 0, 1, angle.sin() / angle).to(_floating(a.dtype))


def _rsqrt(a: Tensor, *, out: Tensor) -> Tensor:
    return torch.reciprocal(a.sqrt(), out=out)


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
    return apply(Operation.WHERE, dtype, a, b, condition if condition.dim() else condition.to(device), out=out)


def _masked_fill_(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require(broadcast(input.shape, mask.shape) == input.shape and not (isinstance(value, Tensor) and value.dim()))
    if isinstance(value, Tensor) and not value.is_cpu:
        return _where(mask, value.to(input.dtype), input, out=input)
    require(mask.dtype is torch.bool)
    number = torch.empty((), dtype=input.dtype, device="cpu").fill_(value)  # torch's own checks
    return apply(Operation.WHERE, input.dtype, number, input, mask.to(input.device), out=input)


def _isnan(a: Tensor) -> Tensor:
    return a != a


def _isinf(a: Tensor) -> Tensor:
    return a.abs() == math.inf if a.is_floating_point() else torch.zeros_like(a, dtype=torch.bool)


def _is_infinity(infinity: float, a: Tensor, *, out: Tensor) -> Tensor:
    require(out.dtype is torch.bool)
    return _compare(Operation.EQUAL, False, a, infinity, out=out)


def _rsub(a: Tensor, b: Operand, alpha: float = 1) -> Tensor:
    return _sub(b, a, alpha=alpha)


def _add_product(combine: Any, input: Tensor, a: Tensor, b: Tensor, *, value: float = 1, out: Tensor) -> Tensor:
    dtype = common_dtype(input, a, b)
    require(dtype is not torch.bool and (combine is torch.mul or a.is_floating_point() or b.is_floating_point()))
    wide = torch.float32 if dtype is torch.float16 else dtype
    require(torch.can_cast(dtype, out.dtype))
    return torch.add(input.to(wide), combine(a.to(wide) * number_as(value, wide), b.to(wide)), out=out)


def _lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """From the nearer end, as on the CPU. Adam calls it on every parameter's gradient."""
    require(start.is_floating_point() and end.dtype is start.dtype and getattr(weight, "dtype", end.dtype) is end.dtype)
    a, b = start.float(), end.float()
    if not isinstance(weight, Tensor):
        near = abs(weight) < 0.5
        return torch.add(a if near else b, b - a, alpha=weight if near else weight - 1).to(start.dtype)
    is_near, weight = weight.abs() < 0.5, weight.float()
    return (torch.where(is_near, a, b) + (b - a) * torch.where(is_near, weight, weight - 1)).to(start.dtype)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def broadcast_shape(call: Call) -> tuple[int, ...] | None:
    return broadcast(*(each.shape for each in call.inputs().values()))


def _has_tame_numbers(call: Call) -> bool:
    """numbers that are 0 or of ordinary size, and `alpha` only in float32."""
    numbers = [x for x in call.arguments.values() if isinstance(x, (int, float)) or getattr(x, "is_cpu", False)]
    most = 1e4 if call.out.dtype is torch.float16 else 1e30
    if any(isinstance(x, bool) or getattr(x, "dtype", torch.float32) not in _NUMBER_DTYPES for x in numbers):
        return False
    if call.arguments.get("alpha", 1) != 1 and call.out.dtype is not torch.float32:
        return False
    return all(x == 0 or 1 / most <= abs(float(x)) <= most for x in numbers)


def _keeps_other(call: Call) -> bool:
    """numbers that are 0 or of ordinary size, `alpha` only in float32, and an `out` that is not `other`."""
    is_on_the_gpu = isinstance(call.other, Tensor) and not call.other.is_cpu
    return _has_tame_numbers(call) and not (is_on_the_gpu and allocation(call.other) == allocation(call.out))


def _compares_float32(call: Call) -> bool:
    """a finite number."""
    return isinstance(call.other, Tensor) or abs(call.other) <= _LARGEST


def _is_the_carrier(call: Call) -> bool:
    """the one-element call that our kernels take the place of."""
    return all(each.shape == (1,) for _, each in call.tensors())


UNARY = Envelope(strided=["self", "out"], in_place=True, shape=broadcast_shape)
_ARITHMETIC = Envelope(
    strided=["self", "other", "out"], numbers=["other"], in_place=True, shape=broadcast_shape, when=_has_tame_numbers
)
_SUM = replace(_ARITHMETIC, when=_keeps_other)  # torch-directml would make x -= x double x
_COMPARISON = Envelope(
    dtypes=FLOAT32,
    other_dtypes={"out": torch.bool},
    strided=["self", "other"],
    shape=broadcast_shape,
    when=_compares_float32,
)
CARRIER = Envelope(dtypes=FLOAT32, other_dtypes={"condition": torch.bool}, when=_is_the_carrier)
_INEXACT = "Takes integers through float32, swaps a first operand from the CPU, and misreads two dtypes"
_MISREADS = "Misreads two dtypes, and drops a number's fraction beside integers"
_SMALL = "Loses a small argument"


def _function(ops: Any, operation: Operation, why: str) -> Rule:
    return Rule(ops, instead=partial(_of_floats, operation), why=why)


def _comparison(ops: list[Any], operation: Operation, swap: bool = False) -> Rule:
    return Rule(ops, stock=_COMPARISON, instead=partial(_compare, operation, swap), why=_MISREADS)


RULES = [
    Rule(aten.add.out, stock=_SUM, instead=_add, why=_INEXACT),
    Rule(aten.sub.out, stock=_SUM, instead=_sub, why=_INEXACT),
    Rule(aten.mul.out, stock=replace(_ARITHMETIC, numbers=["self", "other"]), instead=_mul, why=_INEXACT),
    Rule(aten.div.out, stock=_ARITHMETIC, instead=_div, why=_INEXACT),
    Rule(aten.div.out_mode, instead=_div, why="Misses exact multiples"),
    Rule(
        [aten.floor_divide.default, aten.floor_divide.out, aten.floor_divide_.Tensor],
        instead=partial(_divided, Operation.FLOOR_DIVIDE),
        why="Misses exact multiples",
    ),
    Rule(aten.remainder.Tensor_out, instead=partial(_divided, Operation.REMAINDER), why="Wrong for a large quotient"),
    Rule(aten.fmod.Tensor_out, instead=partial(_divided, Operation.FMOD), why="Has no kernel"),
    Rule([aten.rsub.Tensor, aten.rsub.Tensor_out, aten.rsub.Scalar, aten.rsub.Scalar_out], instead=_rsub, why=_INEXACT),
    Rule([aten.pow.Tensor_Tensor_out, aten.pow.Tensor_Scalar_out, aten.pow.Scalar_out], instead=_pow, why=_MISREADS),
    Rule(aten.addcmul.out, instead=partial(_add_product, torch.mul), why=_MISREADS),
    Rule(aten.addcdiv.out, instead=partial(_add_product, torch.div), why=_MISREADS),
    Rule([aten.lerp.Scalar_out, aten.lerp.Tensor_out], instead=_lerp, why="Has no kernel"),
    _comparison([aten.eq.Tensor_out, aten.eq.Scalar_out], Operation.EQUAL),
    _comparison([aten.ne.Tensor_out, aten.ne.Scalar_out], Operation.UNEQUAL),
    _comparison([aten.lt.Tensor_out, aten.lt.Scalar_out], Operation.LESS),
    _comparison([aten.le.Tensor_out, aten.le.Scalar_out], Operation.AT_MOST),
    _comparison([aten.gt.Tensor_out, aten.gt.Scalar_out], Operation.LESS, swap=True),
    _comparison([aten.ge.Tensor_out, aten.ge.Scalar_out], Operation.AT_MOST, swap=True),
    Rule(aten.equal.default, instead=_equal, why=_MISREADS),
    Rule([aten.isnan.default, aten.isnan.out], instead=_isnan, why="It is one comparison"),
    Rule([aten.isinf.default, aten.isinf.out], instead=_isinf, why="It is one comparison"),
    Rule(aten.isposinf.out, instead=partial(_is_infinity, math.inf), why="Has no kernel"),
    Rule(aten.isneginf.out, instead=partial(_is_infinity, -math.inf), why="Has no kernel"),
    Rule(aten.bitwise_and.Tensor_out, instead=partial(_bitwise, Operation.AND), why="Wrong with a number"),
    Rule(aten.bitwise_or.Tensor_out, instead=partial(_bitwise, Operation.OR), why="As `bitwise_and`"),
    Rule(aten.bitwise_xor.Tensor_out, instead=partial(_bitwise, Operation.XOR), why="As `bitwise_and`"),
    Rule(aten.bitwise_not.out, instead=_bitwise_not, why="Raises on a tensor without elements"),
    Rule(aten.logical_and.out, instead=partial(_logical, Operation.AND), why="The shader takes every dtype"),
    Rule(aten.logical_or.out, instead=partial(_logical, Operation.OR), why="The shader takes every dtype"),
    Rule(
        [aten.logical_xor.out, aten.logical_not.out],
        instead=partial(_logical, Operation.XOR),
        why="The shader takes every dtype",
    ),
    Rule(
        [aten.clamp.out, aten.clamp.Tensor_out, aten.clamp_min.out, aten.clamp_min.Tensor_out, aten.maximum.out],
        instead=clamp,
        why="Loses NaN and infinity",
    ),
    Rule([aten.clamp_max.out, aten.clamp_max.Tensor_out, aten.minimum.out], instead=_at_most, why="As `clamp`"),
    Rule(aten.where.self, stock=CARRIER, instead=_where, only_moves=True, why="Raises on two dtypes"),
    Rule(aten.where.self_out, instead=_where, only_moves=True, why="Raises on two dtypes"),
    Rule(
        [aten.masked_fill_.Scalar, aten.masked_fill_.Tensor],
        instead=_masked_fill_,
        only_moves=True,
        why="Gives the tensor new memory, which its base and views never see",
    ),
    Rule(aten.abs.out, stock=UNARY, instead=_unary(Operation.ABS), why="Takes integers through float32"),
    Rule(aten.neg.out, stock=UNARY, instead=_unary(Operation.MULTIPLY, -1), why="Takes integers through float32"),
    Rule([aten.sign.out, aten.sgn.out], stock=UNARY, instead=_unary(Operation.SIGNUM), why="Tried only with floats"),
    Rule(aten.rsqrt.out, instead=_rsqrt, why="Gives 0 for 0"),
    Rule(aten.trunc.out, instead=_trunc, why="Has no kernel"),
    Rule(
        [aten.floor.out, aten.ceil.out, aten.round.out],
        stock=UNARY,
        repairs=[contiguous, flatten],
        instead=_whole_already,
        why="Aborts on six axes",
    ),
    _function(aten.log1p.out, Operation.LOG1P, _SMALL),
    _function(aten.expm1.out, Operation.EXPM1, _SMALL),
    _function(aten.sinh.out, Operation.SINH, _SMALL),
    _function(aten.tanh.out, Operation.TANH, _SMALL),
    _function(aten.atanh.out, Operation.ATANH, _SMALL),
    _function(aten.erf.out, Operation.ERF, _SMALL),
    _function(aten.erfc.out, Operation.ERFC, "Loses a small result"),
    _function(aten.asinh.out, Operation.ASINH, "Wrong far below 0"),
    _function(aten.acosh.out, Operation.ACOSH, "As `asinh`"),
    _function(aten.sin.out, Operation.SIN, "Loses a large angle"),
    _function(aten.cos.out, Operation.COS, "Loses a large angle"),
    _function(aten.tan.out, Operation.TAN, "Loses a large angle"),
    _function(aten.asin.out, Operation.ASIN, "Has only four digits"),
    _function(aten.acos.out, Operation.ACOS, "Has only four digits"),
    _function([aten.atan.out, aten.atan2.out], Operation.ATAN2, "Loses NaN"),
    Rule(aten.sinc.out, instead=_sinc, why="Misreads strides"),
    Rule(
        [
            *(aten.sqrt.out, aten.reciprocal.out, aten.exp.out, aten.exp2.out, aten.cosh.out, aten.sigmoid.out),
            *(aten.log.out, aten.log2.out, aten.log10.out),
        ],
        stock=UNARY,
        repairs=[promote, contiguous, flatten],
        why="Wrong or raises for integers, and aborts on six axes",
    ),
    Rule(
        [aten.frac.out, aten.nan_to_num.out, aten.logit.default, aten.logit.out, aten.xlogy.OutTensor],
        instead=decomposed,
        why="Has no kernel",
    ),
]

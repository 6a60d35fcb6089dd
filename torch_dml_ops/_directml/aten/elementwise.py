"""One shader for the copies, casts, comparisons and arithmetic that torch-directml gets wrong."""

import math
import struct
from collections.abc import Iterator
from enum import IntEnum

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import on_adapter
from .strided import TYPES, Walk, constants, walk

Operand = Tensor | float  # a number is within the range of the common dtype


class Operation(IntEnum):
    """On the operands a, b and c, as in csrc/shaders/aten/elementwise.hlsl."""

    MOVE = 0  # a, bit for bit
    CAST = 1
    WHERE = 2  # a if c, or else b
    RANK = 3  # an int32 that is ordered as the float a is, with NaN last
    CLAMP = 4
    THRESHOLD = 5  # c if a <= b, or else a
    GATE = 6  # 0 if a <= b, or else c
    ABS = 7
    SIGNUM = 8
    ADD = 9  # a + c * b
    MULTIPLY = 10
    DIVIDE = 11
    POWER = 12
    HARDSIGMOID = 13
    LOG1P = 14
    EXPM1 = 15
    SINH = 16
    TANH = 17
    ASINH = 18
    ATANH = 19
    ERF = 20
    ERFC = 21
    ACOSH = 22
    SIN = 23
    COS = 24
    TAN = 25
    ATAN2 = 26
    ASIN = 27
    ACOS = 28
    TRUNC_DIVIDE = 29
    FLOOR_DIVIDE = 30
    FMOD = 31
    REMAINDER = 32
    AND = 33
    OR = 34
    XOR = 35
    EQUAL = 36  # from here on, the result is a bool
    UNEQUAL = 37
    LESS = 38
    AT_MOST = 39


def _bits(number: float, dtype: torch.dtype) -> int:
    if dtype is torch.float64:
        return int.from_bytes(struct.pack("<d", number), "little")
    if dtype.is_floating_point:
        return int.from_bytes(struct.pack("<f", number), "little")
    return int(number) % 2**64


def _steps(adapter: Adapter, operation: int, dtype: torch.dtype, out: Walk, *operands: Walk | int) -> list[Packed]:
    fields: dict[str, int | None] = {"output": 0, "operation": operation, "common_type": TYPES[dtype]}
    walks = []
    for i, (name, buffer) in enumerate(zip("abc", ("input", "second", "third"), strict=True)):
        operand = operands[i] if i < len(operands) else 0
        bits = operand if isinstance(operand, int) else 0
        walks.append(None if isinstance(operand, int) else operand)
        fields |= {buffer: i + 1 if walks[i] else None, f"{name}_low": bits % 2**32, f"{name}_high": bits >> 32}
    steps = []
    for part in constants(out.shape, out, *walks):
        is_packed = all(part[f"out{i}"] == math.prod(part[f"size{j}"] for j in range(i)) for i in range(part["axes"]))
        per_thread = max(4 // out.dtype.itemsize, 1) if is_packed else 1
        threads = part["count"] // per_thread + 2  # the first and last words may be shared
        steps.append(adapter.shader("elementwise", threads, **fields, **part, per_thread=per_thread))
    return steps


@on_adapter
def _record(adapter: Adapter, out: Tensor, operation: Operation, dtype: torch.dtype, *operands: Operand) -> None:
    walks = [walk(each) if isinstance(each, Tensor) else _bits(each, dtype) for each in operands]
    plan = adapter.plan(_steps, operation, dtype, walk(out), *walks)
    plan.on_views(*(getattr(each, "_cdata", None) for each in (out, *operands)))


def compute(out: Tensor, operation: Operation, dtype: torch.dtype, *operands: Operand) -> Tensor:
    """The operands broadcast to `out`, and are cast to `dtype`. One that overlaps `out` lies just as it does."""
    if out.numel():
        _record(out, operation, dtype, *operands)
    return out


@on_adapter
def flipped(adapter: Adapter, input: Tensor, axes: list[int]) -> Tensor:
    out, forwards = torch.empty_like(input), walk(input)
    if out.numel():
        start = forwards.start + sum((input.shape[axis] - 1) * input.stride(axis) for axis in axes)
        strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(forwards.strides))
        backwards = forwards._replace(start=start, strides=strides)
        adapter.plan(_steps, Operation.MOVE, input.dtype, walk(out), backwards).on_views(out._cdata, input._cdata)
    return out


@probes("elementwise", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    """Small, because nearly every program runs it."""
    floats, integers = noise((2, 2)) * 300, (noise((2, 2), torch.float64) * 2**62).long()
    divisors = integers[0] >> 25 | 1
    for operation, expected, *operands in (
        (Operation.CAST, floats.half(), floats),
        (Operation.FMOD, floats.fmod(floats[0]), floats, floats[0]),
        (Operation.LESS, floats < floats[0], floats, floats[0]),
        (Operation.MULTIPLY, integers * divisors, integers, divisors),
        (Operation.FLOOR_DIVIDE, integers // divisors, integers, divisors),
    ):
        out = torch.empty_like(expected, device=adapter.device)
        compute(out, operation, operands[0].dtype, *(each.to(adapter.device) for each in operands))
        yield out.cpu(), expected

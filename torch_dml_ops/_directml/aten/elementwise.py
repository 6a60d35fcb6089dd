"""Elementwise operations: by a small program where there is one, and otherwise by one that takes any dtypes."""

import math
import struct
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime import shader
from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed
from ..runtime.fallback import Unsupported
from ..runtime.probes import HALF_AND_SINGLE, Pair, noise, probes, taken
from ..runtime.route import on_adapter
from . import pointwise
from .operations import OPERATIONS
from .strided import TYPES, Walk, constants, walk

Operand = Tensor | float  # an integer is within the range of the common dtype


def _bits(number: float, dtype: torch.dtype) -> int:
    """A float that a shader computes with is left to the plan's numbers."""
    if dtype is torch.float64:
        return int.from_bytes(struct.pack("<d", number), "little")
    return 0 if dtype.is_floating_point else int(number) % 2**64


def _steps(adapter: Adapter, operation: str, dtype: torch.dtype, out: Walk, *operands: Walk | int) -> list[Packed]:
    fields: dict[str, Any] = {"output": 0, "OPERATION": operation, "common_type": TYPES[dtype]}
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
        steps.append(
            adapter.shader("elementwise", threads, **fields, **part, per_thread=per_thread, takes_numbers=True)
        )
    return steps


@on_adapter
def _record(adapter: Adapter, out: Tensor, operation: str, dtype: torch.dtype, operands: Any, walks: Any) -> bool:
    """False if no program takes these operands."""
    impls = [getattr(each, "_cdata", None) for each in (out, *operands, None, None)]
    if variant := pointwise.variant_for(operation, dtype, walk(out), *walks):
        plan = adapter.plan(pointwise.steps, variant, dtype is torch.float16, walk(out), *walks[:3])
        plan.on_views(*impls, numbers=pointwise.numbers_of(operation, operands))
    elif f"elementwise OPERATION={operation.upper()}" in shader.programs("elementwise"):
        forms = [each or _bits(operand, dtype) for each, operand in zip(walks, operands, strict=True)]
        numbers = [0 if each else operand for each, operand in zip(walks, operands, strict=True)]
        plan = adapter.plan(_steps, operation, dtype, walk(out), *forms)
        plan.on_views(*impls, numbers=numbers if dtype in HALF_AND_SINGLE else ())
    else:
        return False
    return True


def compute(out: Tensor, operation: str, dtype: torch.dtype, *operands: Operand) -> Tensor:
    """The operands broadcast to `out`, and are cast to `dtype`. One that overlaps `out` lies just as it does."""
    walks = [walk(each) if isinstance(each, Tensor) else None for each in operands]
    if not out.numel() or _record(out, operation, dtype, operands, walks):
        return out
    if dtype not in HALF_AND_SINGLE:
        raise Unsupported("it has a route on the GPU only for floats")
    plain = [x.expand(out.shape).to(torch.float32).contiguous() if isinstance(x, Tensor) else x for x in operands]
    if operation == "dropout":
        plain[2] = plain[2].bool()  # type: ignore[union-attr]
    return out.copy_(compute(out.new_empty(out.shape, dtype=torch.float32), operation, torch.float32, *plain))


def flipped(input: Tensor, axes: list[int]) -> Tensor:
    out, forwards = torch.empty_like(input), walk(input)
    if out.numel():
        start = forwards.start + sum((input.shape[axis] - 1) * input.stride(axis) for axis in axes)
        strides = tuple(-stride if axis in axes else stride for axis, stride in enumerate(forwards.strides))
        _record(out, "move", input.dtype, [input], [forwards._replace(start=start, strides=strides)])
    return out


@on_adapter
def upload_bits(adapter: Adapter, out: Tensor, flags: Tensor) -> Tensor:
    """Fills a dense tensor of bools, in the order of its memory, from a line on the CPU. Each travels as one bit."""
    line = walk(out)._replace(shape=flags.shape, strides=(1,))
    plan = adapter.plan(pointwise.steps, pointwise.FROM_BITS, False, line, line._replace(start=0))
    bits = pointwise.packed_bits(flags).to(out.device)
    plan.on_views(out._cdata, bits._cdata, None, None)
    return out


_OF_INTEGERS = "and or xor abs add subtract multiply floor_divide trunc_divide fmod remainder less cast move where"


@probes("elementwise")
def _(adapter: Adapter, operation: str) -> Iterator[Pair]:
    count, on_cpu, options = OPERATIONS[operation]
    floats, integers = noise((3, 9)), (noise((3, 9), torch.float64) * 2**62).long()
    floats[0, 0], integers[1] = math.nan, integers[1] >> 25 | 1
    floats[0] += 2 * (operation == "acosh")
    kinds = [floats] * (operation not in ("and", "or", "xor")) + [integers] * (operation in _OF_INTEGERS.split())
    for values in kinds:
        expected, uploaded = on_cpu(*values[:count], *options), [x.clone().to(adapter.device) for x in values[:count]]
        out = torch.empty_like(expected, device=adapter.device)
        forms = *map(walk, uploaded), *(_bits(each, values.dtype) for each in options)
        plan = adapter.plan(_steps, operation, values.dtype, walk(out), *forms)
        plan(out, *(*uploaded, None, None)[:3], numbers=[0] * count + list(options) if values is floats else ())
        # The halves of an integer, since a float64 would round it.
        yield (
            (taken(out).view(torch.int32), expected.view(torch.int32))
            if expected.itemsize == 8
            else (taken(out), expected)
        )

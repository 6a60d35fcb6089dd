"""Small programs for the elementwise calls that detectors make most."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime import shader
from ..runtime.adapter import LANES, Adapter
from ..runtime.bridge import Packed
from ..runtime.probes import Pair, noise, probes, taken
from .operations import OPERATIONS
from .strided import Walk, check_reach, merged_axes

Variant = tuple[tuple[str, Any], ...]
_BY_SIZE = {4: torch.float32, 2: torch.float16, 1: torch.uint8}
_MOST_AXES, _ELEMENTS = 4, 4  # as in pointwise.hlsl
_ENOUGH_THREADS, _MOST_ROUNDS = 2**11, 16
FROM_BITS: Variant = ("INPUT", "bit"), ("OPERATION", "move"), ("OUTPUT", torch.bool), ("RAW", 1)


def variant_for(operation: str, dtype: torch.dtype, out: Walk, *operands: Walk | None) -> Variant | None:
    """If there is one. None stands for a number."""
    count = OPERATIONS[operation].operands
    a, b, c = (*(each and each.dtype for each in operands[:count]), None, None)[:3]
    input = a or b or dtype
    if operation == "move":
        fields: dict[str, Any] = {"INPUT": _BY_SIZE.get(input.itemsize), "RAW": 1}
    else:
        is_as_given = input is dtype or operation == "cast" or (input, dtype) == (torch.float16, torch.float32)
        if any(operands[count:]) or (b or input) is not input or not is_as_given:
            return None
        others = {"OUTPUT": out.dtype, "THIRD": c or input}
        fields = {"INPUT": input} | {key: each for key, each in others.items() if each is not input}
    fields["OPERATION"] = operation
    exists = shader.program_of("pointwise", fields) in shader.programs("pointwise")
    return tuple(fields.items()) if exists and len(merged_axes(out.shape, [out, *operands])) <= _MOST_AXES else None


def steps(adapter: Adapter, variant: Variant, rounds_numbers: bool, out: Walk, *operands: Walk | None) -> list[Packed]:
    """On the output and three operands. The plan's numbers are those operands that are numbers, and two options."""
    walks = out, *(*operands, None, None)[:3]
    check_reach(out.shape, axes := merged_axes(out.shape, walks), walks)
    (length, *step), *outer = axes + [[1, 0, 0, 0, 0]] * _MOST_AXES
    per_word = 4 // out.dtype.itemsize
    is_long = length >= LANES * _ELEMENTS or len(axes) == 1
    ends = out.start, *(axis[1] for axis in outer), 0 if is_long else length
    per_thread = per_word if step[0] == 1 and not any(each % per_word for each in ends) else 1
    if is_long:
        columns, limit, pitch = LANES, length, LANES * per_thread
        copy = [stride * pitch for stride in step]
    else:
        columns, (limit, *copy), pitch = length // per_thread, outer.pop(0), 1
    blocks = -(-limit // (pitch * _ELEMENTS // per_word))
    rounds = max(min(math.prod(out.shape) // (_ELEMENTS * _ENOUGH_THREADS), _MOST_ROUNDS, blocks // 2), 1)
    sizes = columns, -(-blocks // rounds), *(axis[0] for axis in outer[:3])
    start = [each.start if each else 0 for each in walks]
    vectors = {"start": start, "step": step, "copy": copy} | {f"stride{i + 2}": outer[i][1:] for i in range(3)}
    fields: dict[str, Any] = {name: [each % 2**32 for each in vector] for name, vector in vectors.items()}
    fields |= {f"size{i}": size for i, size in enumerate(sizes)}
    fields |= dict.fromkeys(("a_number", "b_number", "c_number", "first_option", "second_option"), 0)
    fields |= {"output": 0, "input": 1, "second": 2, "third": 3, "per_thread": per_thread, "limit": limit}
    fields |= {"rounds": rounds, "takes_numbers": True}
    fields |= {"is_long": is_long, "are_tensors": sum(1 << i for i, each in enumerate(operands) if each)}
    return [adapter.shader("pointwise", math.prod(sizes), **dict(variant), **fields, rounds_numbers=rounds_numbers)]


def numbers_of(operation: str, operands: Sequence[Any]) -> list[float]:
    count = OPERATIONS[operation].operands
    numbers = [0 if isinstance(each, Tensor) else each for each in operands]
    return [*numbers[:count], *[0] * (3 - count), *numbers[count:]]


@probes("pointwise")
def _(
    adapter: Adapter, operation: str, input: Any, output: Any = None, third: Any = None, raw: int = 0
) -> Iterator[Pair]:
    count, on_cpu, options = OPERATIONS[operation]
    output, values = output or input, noise((3, 140)) * 4
    values[0, 5] = math.nan  # which a driver may assume away
    dtypes = [output if input == "bit" else input] * 2 + [third or input]
    given = [
        each > 0 if dtype is torch.bool else each.to(dtype) if dtype.is_floating_point else noise([140], dtype)
        for each, dtype in zip(values, dtypes[:count], strict=False)
    ]
    walks, tensors = [Walk(each.dtype, 0, (140,), (1,)) for each in given], given[:]
    if operation.startswith("standardise"):
        walks[2] = walks[2]._replace(strides=(0,))
    if input == "bit":
        tensors[0] = packed_bits(given[0])
    named = {"OPERATION": operation, "INPUT": input, "OUTPUT": output, "THIRD": third, "RAW": raw}
    variant = tuple((key, each) for key, each in named.items() if each and (key == "INPUT" or each is not input))
    result = torch.empty(140, dtype=output, device=adapter.device)
    plan = adapter.plan(steps, variant, False, Walk(output, 0, (140,), (1,)), *walks)
    uploaded = [each.to(adapter.device) for each in tensors]
    plan(result, *(*uploaded, None, None)[:3], numbers=numbers_of(operation, [*given, *options]))
    yield taken(result), on_cpu(*(x.float() if x.is_floating_point() else x for x in given), *options).to(output)


def packed_bits(flags: Tensor) -> Tensor:
    """A line of bools on the CPU, as FROM_BITS reads them."""
    return torch.from_numpy(np.packbits(flags.numpy(), bitorder="little"))

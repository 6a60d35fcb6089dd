"""Describes tensors of any dtype and strides to the shaders that include csrc/shaders/aten/operands.hlsli."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.memory import ALIGNMENT
from ..runtime.route import check_size

# As in csrc/shaders/aten/strided.hlsli. A float64 is only ever moved, as an int64.
TYPES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bool: 2,
    torch.uint8: 3,
    torch.int8: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.float64: 7,
}
NUMBER = 8
_MOST_AXES = 6


class Walk(NamedTuple):
    """How a shader goes through a tensor. `start` counts elements from the aligned address at which it is bound."""

    dtype: torch.dtype
    start: int
    shape: Sequence[int]
    strides: Sequence[int]


def walk(tensor: Tensor) -> Walk:
    start = int(tensor.storage_offset()) % (ALIGNMENT // tensor.itemsize)
    return Walk(tensor.dtype, start, tensor.shape, tensor.stride())


def _strides_over(shape: Sequence[int], each: Walk | None) -> list[int]:
    own = [stride * (size > 1) for size, stride in zip(each.shape, each.strides, strict=True)] if each else []
    return [0] * (len(shape) - len(own)) + own


def merged_axes(shape: Sequence[int], walks: Sequence[Walk | None], in_order: bool = False) -> list[list[int]]:
    """Each axis's size and then its strides, the fastest first. Axes that continue each other become one."""
    axes = [list(axis) for axis in zip(shape, *(_strides_over(shape, each) for each in walks), strict=True)][::-1]
    merged: list[list[int]] = []
    for size, *strides in axes if in_order else sorted(axes, key=lambda axis: axis[1]):
        if merged and strides == [stride * merged[-1][0] for stride in merged[-1][1:]]:
            merged[-1][0] *= size
        elif size > 1:
            merged.append([size, *strides])
    return merged or [[1] * (1 + len(walks))]


def check_reach(shape: Sequence[int], axes: list[list[int]], walks: Sequence[Walk | None]) -> None:
    reach = [sum((axis[0] - 1) * abs(axis[1 + i]) for axis in axes) for i in range(len(walks))]
    check_size(max(math.prod(shape), *reach) * max(each.dtype.itemsize for each in walks if each))


def constants(shape: Sequence[int], *walks: Walk | None, in_order: bool = False) -> Iterator[dict[str, Any]]:
    """For the output and three operands, any of which is None if it is not walked: one dispatch's, or with too many
    axes those of several. `in_order` numbers the elements as the CPU does.
    """
    axes = merged_axes(shape, walks, in_order)
    check_reach(shape, axes, walks)
    starts = [[each.start if each else 0 for each in walks]]
    for size, *strides in axes[_MOST_AXES:]:
        starts = [[a + i * b for a, b in zip(start, strides, strict=True)] for i in range(size) for start in starts]
    axes = axes[:_MOST_AXES]
    fields = {"count": math.prod(axis[0] for axis in axes), "axes": len(axes)}
    for i in range(_MOST_AXES):
        values = axes[i] if i < len(axes) else [0] * 5
        fields |= {f"{name}{i}": n % 2**32 for name, n in zip(("size", "out", "a", "b", "c"), values, strict=True)}
    for start in starts:
        for name, each, first in zip(("out", "a", "b", "c"), walks, start, strict=True):
            fields |= {f"{name}_type": TYPES[each.dtype] if each else NUMBER, f"{name}_start": first}
        yield dict(fields)

"""Small things that the rules do with shapes and tensors."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch.autograd import forward_ad

from .._directml.aten.lines import Lines
from .._directml.runtime import memory
from .._directml.runtime.fallback import Unsupported

Value = TypeVar("Value")
_NO_ROUTE = "these arguments have no route on the GPU"


def require(condition: object, reason: str = _NO_ROUTE) -> None:
    """Or else the call goes through the CPU, which raises its own error if the arguments are bad."""
    if not condition:
        raise Unsupported(reason)


def required(value: Value | None, reason: str = _NO_ROUTE) -> Value:
    if value is None:
        raise Unsupported(reason)
    return value


@lru_cache(1024)
def broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    rank = max(map(len, shapes))
    axes = [{shape[axis] for shape in shapes if len(shape) >= -axis} - {1} for axis in range(-rank, 0)]
    return None if any(len(sizes) > 1 for sizes in axes) else tuple(max(sizes, default=1) for sizes in axes)


def axis_of(tensor: Tensor, dim: int) -> int:
    """Counted from the front. A 0-D tensor has one axis for this purpose."""
    rank = max(tensor.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def axes_of(tensor: Tensor, dims: Sequence[int] | int | None) -> list[int]:
    """Those that a reduction runs along, in order. None or none means all."""
    axes = sorted(axis_of(tensor, dim) for dim in ([dims] if isinstance(dims, int) else dims or range(tensor.dim())))
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {dims}")
    return axes if tensor.dim() else []


def reduced_shape(tensor: Tensor, dims: Sequence[int] | int | None, keepdim: bool) -> tuple[int, ...]:
    axes = axes_of(tensor, dims)
    return tuple(1 if axis in axes else size for axis, size in enumerate(tensor.shape) if keepdim or axis not in axes)


def lines(tensor: Tensor, dims: Sequence[int] | int | None) -> Tensor:
    """As a contiguous [outer, length, inner], whose middle axis runs over `dims`."""
    axes = axes_of(tensor, dims)
    others, last = [axis for axis in range(tensor.dim()) if axis not in axes], max(axes, default=0)
    groups = [axis for axis in others if axis < last], axes, [axis for axis in others if axis > last]
    shape = [math.prod(tensor.shape[axis] for axis in group) for group in groups]
    return tensor.permute([axis for group in groups for axis in group]).contiguous().view(shape)


def as_lines(tensor: Tensor, dims: Sequence[int] | int | None) -> tuple[Tensor, Lines]:
    """As `lines`, but it makes no view of a tensor that lies so already. That lets a call be repeated."""
    axes, shape = axes_of(tensor, dims), tensor.shape
    if axes and axes[-1] - axes[0] < len(axes) and tensor.is_contiguous():
        bounds = 0, axes[0], axes[-1] + 1, len(shape)
        return tensor, Lines(*(math.prod(shape[start:end]) for start, end in pairwise(bounds)))
    return (tensor := lines(tensor, dims)), Lines(*tensor.shape)


def is_differentiated(*tensors: Tensor) -> bool:
    """For a rule that stands above autograd."""
    return (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)) or forward_ad._current_level >= 0


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def lie_alike(a: Tensor, b: Tensor) -> bool:
    """Of two tensors in one allocation."""
    axes = [[axis for axis in zip(x.shape, x.stride(), strict=True) if axis[0] != 1] for x in (a, b)]
    return (a.storage_offset(), a.itemsize, axes[0]) == (b.storage_offset(), b.itemsize, axes[1])


def extent(tensor: Tensor) -> tuple[int, int]:
    """Its first byte in its allocation, and the one after its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + last + 1) * tensor.itemsize


def apart_from(target: Tensor, source: Tensor) -> Tensor:
    """The source, or a copy of it if writing the target could change it."""
    if source.is_cpu or not source.numel() or memory.allocation(source) != memory.allocation(target):
        return source
    (start, end), (other_start, other_end) = extent(target), extent(source)
    return source.clone() if start < other_end and other_start < end else source


def readable_while_writing(target: Tensor, source: Tensor) -> Tensor:
    """For elementwise operators, which may write each element just where they read it."""
    if source is target or memory.allocation(source) != memory.allocation(target) or lie_alike(target, source):
        return source
    apart = apart_from(target, source)
    if apart is not source and all(end - start == x.nbytes for x in (target, source) for start, end in [extent(x)]):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )
    return apart


def check_writable(target: Tensor) -> None:
    strides = target.stride()
    if 0 in strides and target.numel() and any(n > 1 and not s for n, s in zip(target.shape, strides, strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def strides_after(shape: Sequence[int], inputs: Sequence[Tensor]) -> tuple[int, ...]:
    """Those that the CPU gives an elementwise result."""
    if all(each.is_contiguous() for each in inputs):
        return torch.empty(shape, device="meta").stride()
    twins = (torch.empty_strided(x.shape, x.stride(), device="meta").expand(shape) for x in inputs)
    order: Any = compute_elementwise_output_logical_to_physical_perm(*twins)
    return torch.empty_permuted(shape, order, device="meta").stride()


def resize(out: Tensor, shape: Sequence[int], inputs: Sequence[Tensor]) -> None:
    """For the result of an elementwise operator."""
    out.resize_(shape)
    if out.stride() != (strides := strides_after(shape, inputs)):
        out.as_strided_(shape, strides)


def prepared(out: Tensor | None, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Where a result goes: `out`, resized if need be, or a new tensor."""
    if out is None:
        return like.new_empty(shape, dtype=dtype)
    require(out.dtype is dtype and out.device == like.device, "`out` has another dtype or device than the result")
    out = out if out.shape == shape else out.resize_(shape)
    check_writable(out)
    return out


def write(out: Tensor, result: Tensor) -> Tensor:
    return prepared(out, result, result.shape, result.dtype).copy_(result)


def in_place(out: Tensor, kernel: Callable[[Tensor], object], *, reads: bool = False) -> Tensor:
    """Runs a kernel that can write only a contiguous, aligned tensor. If `out` is not one, it gets a copy."""
    if out.is_contiguous() and memory.is_aligned(out):
        kernel(out)
        return out
    kernel(plain := copy_of(out) if reads else out.new_empty(out.shape))
    return out.copy_(plain)

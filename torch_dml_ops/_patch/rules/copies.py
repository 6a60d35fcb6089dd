"""Copies and casts, and the operators that only rearrange elements."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet

from ..._directml.aten.elementwise import compute, flipped
from ..._directml.aten.strided import TYPES
from ..._directml.runtime import fallback, memory
from ..._directml.runtime.fallback import Unsupported
from ..call import Call
from ..envelope import FLOATS, MOST_AXES, Envelope
from ..rule import CPUS, GENERIC, Repeated, Rule, decomposed
from ..tensors import (
    apart_from,
    axes_of,
    axis_of,
    check_writable,
    copy_of,
    prepared,
    readable_while_writing,
    require,
    required,
)
from .indexing import add_at, select_at
from .views import retyped

aten = torch.ops.aten


def _is_one_number(tensor: Tensor) -> bool:
    """torch-directml uploads it by compiling a fill, which it keeps."""
    return tensor.numel() == 1 and tensor.itemsize > 1


def _is_plain_copy(call: Call) -> bool:
    """one shape; floats on the device, and whole allocations to and from the host, but for one number."""
    if call.self.shape != call.src.shape or call.non_blocking or call.self.is_neg() or call.src.is_neg():
        return False
    if call.src.is_cpu and _is_one_number(call.src):
        return False
    if call.self.is_cpu or call.src.is_cpu:
        return (
            call.self.is_contiguous()
            and call.src.is_contiguous()
            and (call.src.is_cpu or not memory.is_partial(call.src))
        )
    return call.self.dtype in FLOATS and call.self.dim() <= 5


def _copy_by_the_cpu(target: Tensor, source: Tensor, reason: Unsupported) -> None:
    """For when the shader cannot, so it moves nothing but whole allocations."""

    def run(*wholes: Tensor) -> Tensor:
        views = [
            whole.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
            for whole, x in zip(wholes, (target, source), strict=True)
        ]
        views[0].copy_(views[1])
        return targets_bytes.copy_(wholes[0])

    targets_bytes = retyped(target, torch.uint8)
    fallback.through_cpu("copy_", reason, target.device, run, targets_bytes, retyped(source, torch.uint8))


def _copy_on_device(target: Tensor, source: Tensor) -> None:
    source = readable_while_writing(target, source)
    try:
        if source.dtype is target.dtype:
            compute(target, "move", target.dtype, source)
        else:
            require(torch.float64 not in (source.dtype, target.dtype), "DirectML has no exact float64")
            compute(target, "cast", target.dtype, source)
    except Unsupported as reason:
        _copy_by_the_cpu(target, source, reason)


def _is_whole(tensor: Tensor) -> bool:
    """Whether it can move to or from the host as it is."""
    return tensor.is_contiguous() and not memory.is_partial(tensor) and tensor.dim() <= MOST_AXES


def _downloaded(source: Tensor) -> Tensor:
    staged = source if _is_whole(source) else source.new_empty(source.numel())
    if staged is not source:
        staged.view(source.shape).copy_(source)
    return torch.empty(staged.shape, dtype=source.dtype, device="cpu").copy_(staged).view(source.shape)


def _uploaded(source: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(source.numel()).copy_(source.to(like.dtype).contiguous().view(-1)).view(source.shape)


def _copy_(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    """Never `non_blocking`: torch-directml has no way to wait, and writes to the host even after it is freed."""
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=torch.float64 if isinstance(source, float) else None, device="cpu")
    if source.size() != target.size():  # a lazy parameter has no `shape`
        source.expand(target.shape)  # raises if it does not fit
    if not target.numel() or target is source:
        return target
    check_writable(target)
    if target.is_neg() or source.is_neg():  # as `z.conj().imag` is: its memory holds the negated values
        values = torch._neg_view(source).neg() if source.is_neg() else source
        (torch._neg_view(target) if target.is_neg() else target).copy_(-values if target.is_neg() else values)
        return target
    if not source.is_cpu and source.device != target.device:
        source = _downloaded(source)
    if target.is_cpu:
        return target.copy_(source)
    if source.is_cpu and _is_whole(target):
        values = source.expand(target.shape).to(target.dtype).contiguous()
        if _is_one_number(values):
            retyped(target, torch.uint8)[: values.itemsize].copy_(values.as_strided([1], [1]).view(torch.uint8))
            return target
        return target.copy_(values)
    _copy_on_device(target, _uploaded(source, target) if source.is_cpu else source)
    return target


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    return target.resize_(source.shape).copy_(source)


def _item(input: Tensor) -> float:
    return aten._local_scalar_dense(input.cpu())


def _cat_shape(call: Call) -> tuple[int, ...] | None:
    parts = call.arguments["tensors"]
    return _joined(parts, call.dim) if parts and 0 <= call.dim < parts[0].dim() else None


def _joined(parts: list[Tensor], axis: int) -> tuple[int, ...] | None:
    others = {(part.shape[:axis], part.shape[axis + 1 :], part.dim()) for part in parts}
    before, after, _ = others.pop()
    return None if others else (*before, sum(part.shape[axis] for part in parts), *after)


def _cat(parts: list[Tensor], dim: int = 0, *, out: Tensor) -> Tensor:
    require(parts and all(part.dim() and (part.device == out.device or not part.numel()) for part in parts))
    require(torch.can_cast(reduce(torch.promote_types, [part.dtype for part in parts]), out.dtype))
    parts = [part for part in parts if part.shape != (0,)] or parts  # torch ignores these, whatever the others' rank
    axis = axis_of(parts[0], dim) if parts[0].shape != (0,) else 0
    shape = required(_joined(parts, axis))
    parts = [apart_from(out, part) for part in parts]
    targets = prepared(out, out, shape, out.dtype).split([part.shape[axis] for part in parts], axis)
    for target, part in zip(targets, parts, strict=True):
        target.copy_(part)
    return out


def _flip(input: Tensor, dims: list[int]) -> Tensor:
    return flipped(input, axes_of(input, dims) if dims else [])


def _repeat(input: Tensor, repeats: list[int]) -> Tensor:
    require(len(repeats) >= input.dim() and min(repeats, default=0) >= 0)
    sizes = [1] * (len(repeats) - input.dim()) + list(input.shape)
    out = input.new_empty([times * size for times, size in zip(repeats, sizes, strict=True)])
    tiles = out.view([n for pair in zip(repeats, sizes, strict=True) for n in pair])
    tiles.copy_(input.view([n for size in sizes for n in (1, size)]))
    return out


def _shuffle_channels(input: Tensor, groups: int) -> Tensor:
    require(input.dim() > 2 and input.numel() and groups > 0 and not input.shape[1] % groups)
    return copy_of(input.unflatten(1, (groups, -1)).transpose(1, 2)).view(input.shape)


def _with_part(view: Any, input: Tensor, part: Tensor, *args: Any) -> Tensor:
    """A copy of the input, with `part` in place of this view of it."""
    target = view(result := input.clone(), *args)
    require(target.shape == part.shape)
    target.copy_(part)
    return result


def _with_strided_part(input: Tensor, part: Tensor, *geometry: Any) -> Tensor:
    """The geometry counts within the input's whole allocation."""
    input = input.clone() if 0 in input.stride() else input
    whole = retyped(input, input.dtype).clone()
    result = whole.as_strided(input.shape, input.stride(), input.storage_offset())
    target = result.as_strided(*geometry)
    require(target.shape == part.shape)
    target.copy_(part)
    return result


def _triangle(keep: Any, input: Tensor, diagonal: int = 0, *, out: Tensor) -> Tensor:
    require(input.dim() >= 2)
    rows, columns = (torch.arange(size, dtype=torch.int32, device=input.device) for size in input.shape[-2:])
    kept = keep(columns - rows[:, None], max(-(2**31), min(diagonal, 2**31 - 1)))
    return torch.where(kept, input, input.new_zeros(()), out=prepared(out, input, input.shape, input.dtype))


def _sources(on_cpu: Any, input: Tensor, padding: list[int]) -> Tensor:
    """For each cell of a padded plane, the number of the cell that it repeats. torch's own kernel works it out."""
    axes = len(padding) // 2
    require(input.dim() - axes in (1, 2) and input.numel() and input.dtype is not torch.bool)
    cells = torch.arange(math.prod(input.shape[-axes:]), device="cpu").view(1, *input.shape[-axes:])
    return on_cpu(cells, padding)[0].to(input.device)


def _pad(on_cpu: Any, input: Tensor, padding: list[int]) -> Tensor:
    sources = _sources(on_cpu, input, padding)
    return select_at(input.flatten(-sources.dim()), -1, sources.view(-1)).unflatten(-1, sources.shape)


def _pad_backward(on_cpu: Any, grad: Tensor, input: Tensor, padding: list[int]) -> Tensor:
    sources = _sources(on_cpu, input, padding)
    require(grad.shape == input.shape[: -sources.dim()] + sources.shape)
    sums = grad.new_zeros(input.shape).flatten(-sources.dim())
    return add_at(sums, -1, sources.view(-1), grad.flatten(-sources.dim())).view(input.shape)


def _padding(ops: list[Any], on_cpu: Any) -> Rule:
    kernel = _pad_backward if "backward" in ops[0].name() else _pad
    why = "Wrong with unequal or negative padding"
    return Rule(
        ops, instead=partial(kernel, on_cpu), takes_float64=kernel is _pad, keeps_format=kernel is _pad, why=why
    )


_FORMAT = "torch's own kernel loses the memory format"
BY_LAYOUT = [
    Repeated(
        aten.copy_.default,
        stock=Envelope(
            dtypes=TYPES, axes=range(MOST_AXES + 1), strided=["self", "src"], on_host=True, when=_is_plain_copy
        ),
        instead=_copy_,
        takes_float64=True,
        why="Misreads a broadcast, overruns a view, keeps 32 bits of 64, and saturates casts",
    ),
    Rule(
        [aten._copy_from.default, aten._copy_from_and_resize.default],
        instead=_copy_from,
        takes_float64=True,
        why="Does not resize its target",
    ),
    Rule(aten._local_scalar_dense.default, instead=_item, takes_float64=True, why="Reads a view's whole allocation"),
    Rule(
        aten.as_strided_scatter.default,
        instead=_with_strided_part,
        takes_float64=True,
        why="torch's own kernel needs a storage",
    ),
]
RULES = [
    *BY_LAYOUT,
    Rule(
        aten.cat.out,
        stock=Envelope(FLOATS, axes=range(1, 6), strided=["tensors"], shape=_cat_shape),
        instead=_cat,
        takes_float64=True,
        why="Raises on an empty part",
    ),
    Repeated(aten.flip.default, instead=_flip, takes_float64=True, why="Crashes on a negative axis"),
    Rule(aten.repeat.default, instead=_repeat, takes_float64=True, why="Raises on a tensor without elements"),
    Rule(aten.tril.out, instead=partial(_triangle, torch.le), takes_float64=True, why="Wrong with four axes"),
    Rule(aten.triu.out, instead=partial(_triangle, torch.ge), takes_float64=True, why="As `tril`"),
    Rule(aten.constant_pad_nd.default, borrowed=GENERIC, why="Wrong if it crops, and reuses an earlier call's value"),
    _padding([aten.reflection_pad1d.out], aten.reflection_pad1d),
    _padding([aten.reflection_pad1d_backward.grad_input], aten.reflection_pad1d),
    _padding([aten.reflection_pad2d.default, aten.reflection_pad2d.out], aten.reflection_pad2d),
    _padding(
        [aten.reflection_pad2d_backward.default, aten.reflection_pad2d_backward.grad_input], aten.reflection_pad2d
    ),
    _padding([aten.replication_pad1d.out], aten.replication_pad1d),
    _padding([aten.replication_pad1d_backward.grad_input], aten.replication_pad1d),
    _padding([aten.replication_pad2d.out], aten.replication_pad2d),
    _padding([aten.replication_pad2d_backward.default], aten.replication_pad2d),
    *(
        Rule(op, instead=partial(_with_part, view), takes_float64=True, why="torch's own kernel needs a storage")
        for op, view in (
            (aten.slice_scatter.default, aten.slice),
            (aten.select_scatter.default, aten.select),
            (aten.diagonal_scatter.default, aten.diagonal),
        )
    ),
    *(
        Rule(
            op,
            instead=partial(op.redispatch, DispatchKeySet(GENERIC)),
            takes_float64=True,
            keeps_format=True,
            why=_FORMAT,
        )
        for op in (aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
    ),
    Rule(aten.roll.default, borrowed=CPUS, why="Has no kernel"),
    Rule(
        aten.channel_shuffle.default,
        instead=_shuffle_channels,
        keeps_format=True,
        takes_float64=True,
        why="Has no kernel",
    ),
    Rule(
        [aten.im2col.default, aten.col2im.default, aten.unfold_backward.default],
        instead=decomposed,
        why="Has no kernel",
    ),
    Rule(
        [
            *(aten._copy_from.out, aten._copy_from_and_resize.out, aten.constant_pad_nd.out),
            *(aten.diag.out, aten.flip.out, aten.repeat.out),
        ],
        borrowed=GENERIC,
        why="The form without `out` does the work",
    ),
]

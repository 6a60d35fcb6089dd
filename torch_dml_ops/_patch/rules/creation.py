"""New tensors, fills, and random numbers, which all come from the CPU's generator."""

from typing import Any, NoReturn

import torch
import torch_directml
from torch import Tensor

from ..._directml.aten.elementwise import Operation, compute
from ..._directml.aten.strided import TYPES
from ..._directml.runtime.route import MOST_BYTES
from ..call import Call
from ..envelope import MOST_AXES, Envelope
from ..rule import GENERIC, Rule
from ..tensors import require

aten = torch.ops.aten


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in TYPES:
        raise NotImplementedError(f"DirectML has no {dtype}: cast the tensor, or keep it on the CPU")


def _can_allocate(call: Call) -> bool:
    """a dtype and an adapter that exist, under 2^31 elements, up to 8 axes, and no memory format."""
    strides = call.arguments.get("stride")
    if min([*call.size, *(strides or ())], default=0) < 0 or (strides is not None and len(strides) != len(call.size)):
        return False
    span = 1 + sum((size - 1) * stride for size, stride in zip(call.size, strides or (), strict=False))
    return (
        call.dtype in TYPES
        and len(call.size) <= MOST_AXES
        and call.device.index in range(torch_directml.device_count())
        and max(torch.Size(call.size).numel(), span, *call.size) <= MOST_BYTES
        and call.arguments.get("memory_format") in (None, torch.contiguous_format)
        and not call.pin_memory
    )


def _empty(*geometry: list[int], device: torch.device, dtype: Any = None, **options: Any) -> Tensor:
    allocate = torch.empty if len(geometry) == 1 else torch.empty_strided
    options = {name: value for name, value in options.items() if name != "pin_memory"}
    plan = allocate(*geometry, dtype=dtype, device="meta", **options)  # torch's own checks
    check_dtype(plan.dtype)
    if device.index is None:  # as from `x.new()`; the tensor would be on another device than its neighbours
        device = torch.empty(0, device="cpu").to(device).device
    if device.index >= torch_directml.device_count():
        raise RuntimeError(f"there is no {device}: DirectML has {torch_directml.device_count()} adapters")
    span = plan.untyped_storage().nbytes() // plan.itemsize
    if max(plan.numel(), span, *plan.shape) > MOST_BYTES or plan.dim() > 64:
        raise RuntimeError(
            f"a tensor on DirectML must have under 2^31 elements and at most 64 axes, not shape {list(plan.shape)}"
        )
    if plan.dim() > MOST_AXES:
        line = torch.empty_strided([span], [1], dtype=plan.dtype, device=device)
        return line.as_strided(plan.shape, plan.stride()).data
    return torch.empty_strided(plan.shape, plan.stride(), dtype=plan.dtype, device=device)


def _is_finite(call: Call) -> bool:
    """a finite value."""
    return abs(call.arguments.get("value", 0)) <= torch.finfo(call.self.dtype).max


def _fill_(input: Tensor, value: Tensor | float = 0) -> Tensor:
    once = input.as_strided(
        [size if step else min(size, 1) for size, step in zip(input.shape, input.stride(), strict=True)], input.stride()
    )
    if isinstance(value, Tensor) and not value.is_cpu:
        require(not value.dim())
        once.copy_(value.clone())
    else:
        number = torch.empty((), dtype=input.dtype, device="cpu").fill_(value).item()  # torch's own checks
        compute(once, Operation.CAST, input.dtype, number)
    return input


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    require(input.is_floating_point() and input.numel())
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input, dtype=torch.bool, device="cpu").bernoulli_(1 - p).to(input.device)
    return _scale_kept(input, kept, 1 / (1 - p) if p < 1 else 0), kept


def _scale_kept(input: Tensor, kept: Tensor, scale: float) -> Tensor:
    return input * kept * scale


def _zeros(size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


def _to_sparse(*args: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("DirectML has no sparse tensors: move the tensor to the CPU first")


ALLOCATIONS = [
    Rule(
        [aten.empty.memory_format, aten.empty_strided.default],
        stock=Envelope(dtypes=TYPES, when=_can_allocate),
        instead=_empty,
        why="Aborts on bfloat16 and complex numbers, and raises on a memory format",
    ),
]
RULES = [
    *ALLOCATIONS,
    Rule(
        [aten.full.default, aten.full.out, aten.ones_like.default, aten.ones_like.out],
        borrowed=GENERIC,
        why="A float gives float64",
    ),
    Rule(
        [aten.empty.out, aten.empty_strided.out, aten._efficientzerotensor.out],
        borrowed=GENERIC,
        why="The form without `out` does the work",
    ),
    Rule(aten._efficientzerotensor.default, instead=_zeros, why="Plain zeros serve as well"),
    Rule(
        [aten.fill_.Scalar, aten.zero_.default],
        stock=Envelope(when=_is_finite),
        instead=_fill_,
        only_moves=True,
        why="Keeps 32 bits of 64, and writes past the end of a view",
    ),
    Rule(aten.fill_.Tensor, instead=_fill_, only_moves=True, why="Keeps 32 bits of 64"),
    Rule(
        [aten.arange.start_out, aten.linspace.out],
        why="Counts in float32. The CPU makes the values, and nothing is read back",
    ),
    Rule(
        [
            *(aten.uniform_.default, aten.normal_.default, aten.exponential_.default, aten.bernoulli_.float),
            *(aten.random_.default, getattr(aten.random_, "from"), aten.random_.to, aten.randperm.generator_out),
        ],
        why="The CPU makes the values, and nothing is read back",
    ),
    Rule(
        [aten.bernoulli.out, aten.bernoulli_.Tensor, aten.multinomial.default, aten.multinomial.out],
        why="the CPU's generator needs the probabilities",
    ),
    Rule(aten.native_dropout.default, instead=_dropout, why="The CPU draws the mask"),
    Rule(aten.native_dropout_backward.default, instead=_scale_kept, why="It is two products"),
    Rule(
        [aten.native_dropout.out, aten.native_dropout_backward.out],
        borrowed=GENERIC,
        why="The form without `out` does the work",
    ),
    Rule([aten._to_sparse.default, aten._to_sparse.out], instead=_to_sparse, only_moves=True, why="Stays dense"),
]

"""New tensors, fills, and random numbers, which all come from the CPU's generator."""

from typing import Any, NoReturn

import torch
import torch_directml
from torch import Tensor

from ..._directml.aten.elementwise import compute, upload_bits
from ..._directml.aten.strided import TYPES
from ..._directml.runtime import memory
from ..._directml.runtime.bridge import lock
from ..._directml.runtime.route import MOST_ELEMENTS, check_shape
from .. import stock
from ..call import Call
from ..envelope import FLOATS, MOST_AXES, Envelope
from ..rule import GENERIC, Repeated, Rule
from ..tensors import require
from .elementwise import apply, filling

aten = torch.ops.aten


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in TYPES:
        raise NotImplementedError(f"DirectML has no {dtype}: cast the tensor, or keep it on the CPU")


def _fills_new_memory() -> bool:
    return torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory()


def _can_allocate(call: Call) -> bool:
    """a dtype and an adapter that exist, under 2^31 elements, up to 8 axes, no memory format, and no fill."""
    strides = call.arguments.get("stride")
    if min([*call.size, *(strides or ())], default=0) < 0 or (strides is not None and len(strides) != len(call.size)):
        return False
    span = 1 + sum((size - 1) * stride for size, stride in zip(call.size, strides or (), strict=False))
    return (
        call.dtype in TYPES
        and len(call.size) <= MOST_AXES
        and call.device.index in range(torch_directml.device_count())
        and max(torch.Size(call.size).numel(), span, *call.size) <= MOST_ELEMENTS
        and call.arguments.get("memory_format") in (None, torch.contiguous_format)
        and not call.pin_memory
        and not _fills_new_memory()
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
    check_shape(plan.shape, span)
    geometry = ([span], [1]) if plan.dim() > MOST_AXES else (plan.shape, plan.stride())  # type: ignore[assignment]
    new = stock.call(aten.empty_strided.default, *geometry, dtype=plan.dtype, device=device)
    is_ours = lock._is_owned() or not memory.has_true_views  # type: ignore[attr-defined]
    if _fills_new_memory() and not is_ours:
        new.as_strided([span], [1]).fill_(torch.empty((), dtype=plan.dtype, device="cpu"))
    return new.as_strided(plan.shape, plan.stride()).data if plan.dim() > MOST_AXES else new


def _fill_(input: Tensor, value: Tensor | float = 0) -> Tensor:
    once = input
    if 0 in input.stride():
        sizes = [size if step else min(size, 1) for size, step in zip(input.shape, input.stride(), strict=True)]
        once = input.as_strided(sizes, input.stride())
    if isinstance(value, Tensor) and not value.is_cpu:
        require(not value.dim())
        once.copy_(value.clone())
    else:
        compute(once, "cast", input.dtype, filling(value, input.dtype))
    return input


def _bernoulli_(input: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
    """The CPU draws in the order of the tensor's memory, so its twin has the same strides."""
    drawn = torch.empty_like(input, device="cpu")
    require(input.numel() and drawn.stride() == input.stride())
    flags = drawn.bernoulli_(p, generator=generator).as_strided([input.numel()], [1]).bool()
    kept = upload_bits(input if input.dtype is torch.bool else torch.empty_like(input, dtype=torch.bool), flags)
    return input.copy_(kept)


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    require(input.is_floating_point() and input.numel())
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return _scale_kept(input, kept, 1 / (1 - p) if p < 1 else 0), kept


def _scale_kept(input: Tensor, kept: Tensor, scale: float) -> Tensor:
    require(input.is_floating_point() and kept.dtype is torch.bool)
    return apply("dropout", torch.float32, input, 0, kept, scale, out=None, gives=input.dtype)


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
    Repeated(
        aten.zero_.default,
        stock=Envelope(FLOATS),
        instead=_fill_,
        takes_float64=True,
        why="Keeps 32 bits of 64, and writes past the end of a view",
    ),
    Repeated(
        [aten.fill_.Scalar, aten.fill_.Tensor],
        instead=_fill_,
        takes_float64=True,
        any_numbers=True,
        why="As `zero_`, and compiles a kernel for each number",
    ),
    Rule(
        [aten.arange.start_out, aten.linspace.out],
        why="Counts in float32. The CPU makes the values, and nothing is read back",
    ),
    Rule(
        [
            *(aten.uniform_.default, aten.normal_.default, aten.exponential_.default),
            *(aten.random_.default, getattr(aten.random_, "from"), aten.random_.to, aten.randperm.generator_out),
        ],
        why="The CPU makes the values, and nothing is read back",
    ),
    Rule(
        [aten.bernoulli.out, aten.bernoulli_.Tensor, aten.multinomial.default, aten.multinomial.out],
        why="the CPU's generator needs the probabilities",
    ),
    Rule(aten.bernoulli_.float, instead=_bernoulli_, takes_float64=True, why="The CPU draws, and sends a bit for each"),
    Rule(aten.native_dropout.default, instead=_dropout, why="The CPU draws the mask"),
    Repeated(aten.native_dropout_backward.default, instead=_scale_kept, why="Takes two dispatches"),
    Rule(
        [aten.native_dropout.out, aten.native_dropout_backward.out],
        borrowed=GENERIC,
        why="The form without `out` does the work",
    ),
    Rule([aten._to_sparse.default, aten._to_sparse.out], instead=_to_sparse, takes_float64=True, why="Stays dense"),
]

"""What all operators share: checks of tensors, and registration with the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from . import transforms

LIBRARY = torch.library.Library("dml", "DEF")
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
FLOATS_AND_UINT8 = (*FLOATS, torch.uint8)
REALS = (*FLOATS_AND_UINT8, torch.int64, torch.int32, torch.int16, torch.int8)

# The torch.export-based ONNX exporter has no registry for other packages, but traces the Autograd kernel.
ONNX_LOWERINGS: dict[str, Callable[..., Any]] = {}

_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_OUR_KEYS = (torch._C.DispatchKey.CPU.value, torch._C.DispatchKey.PrivateUse1.value)  # numbers compare faster


def check_tensor(op: str, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"dml::{op}: {name} must have one of the dtypes {list(dtypes)}, not {tensor.dtype}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"dml::{op}: {name} must be a dense tensor, not a sparse, nested or MKL-DNN one")


def check_companion(op: str, name: str, tensor: Tensor, input: Tensor) -> None:
    """Boxes, scales and biases may have any real dtype, and may stay on the CPU."""
    check_tensor(op, name, tensor, REALS)
    if not tensor.is_cpu and tensor.device != input.device:
        raise ValueError(f"dml::{op}: {name} is on {tensor.device}, but must be on the CPU or on {input.device}")


def _may_need_derivative(args: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for arg in args:
            if getattr(arg, "requires_grad", False):  # isinstance(arg, Tensor) is slow for a number
                return True
    return forward_ad._current_level >= 0  # a tangent shows in no attribute


class Operator(torch.autograd.function._SingleLevelFunction):
    """An operator. A subclass that gives a `schema` is registered.

    It also gives `run`, `fake`, `setup_context`, `backward`, and `tangent` unless it is `Linear`.
    `on_batch(batch, *args)` is the operator on each of batch[0], batch[1], ..., stacked; without it, vmap loops.
    """

    schema: ClassVar[str]
    op: ClassVar[Any]
    run: ClassVar[Callable[..., Any]]
    fake: ClassVar[Callable[..., Any]]
    apply: ClassVar[Callable[..., Any]]
    on_batch: ClassVar[Any] = None

    def __init_subclass__(cls) -> None:
        if "schema" not in vars(cls):
            return
        name = LIBRARY.define(cls.schema, tags=(torch.Tag.pt2_compliant_tag,))
        op = cls.op = getattr(torch.ops.dml, name).default
        # The dispatcher drops trailing arguments that have their default values.
        defaults = tuple(argument.default_value for argument in op._schema.arguments)

        def on_transform(*args: Any) -> Any:
            return transforms.through(cls, (*args, *defaults[len(args) :]))

        def on_autograd(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
            keys = keys & _BELOW_AUTOGRAD
            plain = keys.highestPriorityTypeId().value in _OUR_KEYS
            if not plain and name in ONNX_LOWERINGS and torch.onnx.is_in_onnx_export() and is_fake(args[0]):
                return ONNX_LOWERINGS[name](*args, *defaults[len(args) :])
            if _may_need_derivative(args):
                return cls.differentiate(*args, *defaults[len(args) :])
            if plain:  # nothing else to visit: skip the second dispatch
                return cls.run(*args)
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys, *args)

        # Disabled, or eager code inside torch.compile would have Dynamo trace the kernels, ctypes and all.
        LIBRARY.impl(name, torch._disable_dynamo(cls.run), "CompositeExplicitAutograd")
        LIBRARY.impl(name, torch._disable_dynamo(on_autograd), "Autograd", with_keyset=True)
        LIBRARY.impl(name, on_transform, "FuncTorchDynamicLayerFrontMode")
        torch.library.register_fake(op, cls.fake, lib=LIBRARY)

    @classmethod
    def differentiate(cls, *args: Any) -> Any:
        return cls.apply(*args)

    @classmethod
    def forward(cls, *args: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            return transforms.below_derivative(cls.op, args)
        with torch._C._AutoDispatchBelowAutograd():
            return cls.op(*args)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Any:
        # torch switches forward mode off here, which would hide this rule from an outer jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            return cls.tangent(ctx, [forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors], *tangents)

    @classmethod
    def tangent(cls, ctx: Any, saved: list[Tensor], *tangents: Any) -> Any:
        raise NotImplementedError(f"{cls.op} declares no forward-mode rule")


class Linear(Operator):
    """Linear in its first argument. `setup_context` saves the other tensors, and puts the rest in `ctx.constants`."""

    @classmethod
    def tangent(cls, ctx: Any, saved: list[Tensor], *tangents: Any) -> Any:
        return cls.op(tangents[0], *saved, *ctx.constants)

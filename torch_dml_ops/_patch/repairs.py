"""Ways to bring a call inside its envelope. Each changes the inputs and keeps the meaning."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._directml.runtime import memory
from .._directml.runtime.fallback import Unsupported
from .call import Call, outs
from .envelope import Envelope
from .tensors import broadcast, check_writable, copy_of, lines, require, required, resize

Repair = Callable[[Call], Call]


def _each(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    return call.replace({name: change(tensor) for name, tensor in call.inputs().items()})


def promote(call: Call) -> Call:
    """Casts integers to floats, and all operands to one dtype."""
    first, *others = operands = call.inputs().values()
    require(len(operands) == sum(str(each.type) == "Tensor" for each in call.op._schema.arguments) - 1)
    dtype = reduce(torch.promote_types, [torch.result_type(first, each) for each in others or [first]])
    device = call.arguments[outs(call.op)[0]].device
    require(all(each.device == device or not each.dim() for each in operands))
    return _each(call, lambda x: x.to(device, dtype if dtype.is_floating_point else torch.get_default_dtype()))


def contiguous(call: Call) -> Call:
    """Copies strided and misaligned inputs."""
    return _each(call, lambda x: x.contiguous() if memory.is_aligned(x) else copy_of(x))


def in_float32(call: Call) -> Call:
    """Widens float16."""
    if any(x.dtype is torch.float32 for x in call.inputs().values()):
        return call
    return _each(call, lambda x: x.float() if x.dtype is torch.float16 else x)


def flatten(call: Call) -> Call:
    """Broadcasts the operands, and merges all their axes."""
    shape = required(broadcast(*(x.shape for x in call.inputs().values())))
    return _each(call, lambda x: x.expand(shape).reshape(-1))


def merge_axes(call: Call) -> Call:
    """Leaves three axes, with `dim` as the middle one."""
    dim = 1 if isinstance(call.dim, int) else [1]
    return _each(call, lambda x: lines(x, call.dim)).replace({"dim": dim})


def _repaired(call: Call, envelope: Envelope, repairs: Sequence[Repair]) -> Call:
    """With as many of the repairs, in turn, as bring its inputs inside."""
    remaining = list(repairs)
    while reason := envelope.refusal(call, with_outs=False):
        if not remaining:
            raise Unsupported(reason)
        call = remaining.pop(0)(call)
    return call


def _first_input(call: Call) -> Tensor:
    return required(next(iter(call.inputs().values()), None))


def _returned(call: Call, envelope: Envelope, repairs: Sequence[Repair]) -> Any:
    dtype = _first_input(call).dtype
    return tree_map_only(Tensor, lambda result: result.to(dtype), _repaired(call, envelope, repairs).run())


def _written(call: Call, envelope: Envelope, repairs: Sequence[Repair]) -> Any:
    """The results go through temporaries if the repairs changed their form, or if `out` itself is outside."""
    shape_of, targets = required(envelope.shape), {name: call.arguments[name] for name in outs(call.op)}
    shape = required(shape_of(call), "the shapes do not fit")
    for name, out in targets.items():
        dtype = envelope.other_dtypes.get(name, _first_input(call).dtype)
        fits = out.is_floating_point() if promote in repairs else out.dtype is dtype
        require(fits and not out.is_cpu, "`out` has another dtype or device than the result")
        check_writable(out)
    inputs, call = list(call.inputs().values()), _repaired(call, envelope, repairs)
    for out in targets.values():
        if out.shape != shape:
            resize(out, shape, inputs if flatten in repairs else ())
    if envelope.refusal(call):
        like, inner_shape = _first_input(call), required(shape_of(call))
        call = call.replace(
            {name: like.new_empty(inner_shape, dtype=envelope.other_dtypes.get(name)) for name in targets}
        )
    for out, result in zip(targets.values(), tree_leaves(call.run()), strict=True):
        if result is not out:
            out.copy_(result.view(shape))
    return tuple(targets.values()) if len(targets) > 1 else next(iter(targets.values()))


def run_repaired(call: Call, envelope: Envelope, repairs: Sequence[Repair]) -> Any:
    """Raises `Unsupported` if the repairs do not bring it inside."""
    return (_written if outs(call.op) else _returned)(call, envelope, repairs)

"""Runs any of torch's operators on the CPU, and writes back what it wrote."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from .._directml.runtime import fallback
from .._directml.runtime.fallback import Unsupported
from .._directml.runtime.route import check_shape
from .call import Call, outs, written

aten = torch.ops.aten

# Their schemas do not say that they write to these arguments.
_UNDECLARED_WRITES = {
    aten.native_batch_norm: ("running_mean", "running_var"),
    aten.batch_norm_update_stats: ("running_mean", "running_var"),
    aten.rrelu_with_noise: ("noise",),
    aten.rrelu_with_noise_: ("noise",),
}
# These fill `self` without reading it.
_DRAWS = {
    *(aten.uniform_, aten.normal_, aten.bernoulli_, aten.random_),
    *(aten.exponential_, aten.geometric_, aten.cauchy_, aten.log_normal_),
}
# These factor the transpose of a contiguous `A`. Their derivatives ask the tensor on the device whether it was one.
_FACTORISATIONS = {aten._linalg_det, aten._linalg_slogdet, aten._linalg_solve_ex}


def device_of(*args: Any) -> torch.device:
    """The adapter that these arguments name."""
    devices = (each.device if isinstance(each, Tensor) else each for each in tree_leaves(args))
    return next(each for each in devices if isinstance(each, torch.device) and each.type != "cpu")


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def _with_tensors_for_numbers(call: Call) -> Call:
    """torch hands Python a number where C++ had a tensor that stood for one, and few operators take it back."""
    if torch._C._should_allow_numbers_as_tensors(call.op._opname):
        return call
    numbers = {
        each.name: value
        for each in call.op._schema.arguments
        if str(each.type) == "Tensor" and isinstance(value := call.arguments[each.name], (int, float))
    }
    like = next(call.tensors())[1] if numbers else torch.empty(0, device="cpu")
    exact = {
        name: torch.tensor(n, dtype=torch.float64 if isinstance(n, float) else None) for name, n in numbers.items()
    }
    return call.replace({name: exact[name].to(torch.result_type(like, n)) for name, n in numbers.items()})


def _check_results(op: OpOverload, arguments: dict[str, Any]) -> None:
    """A large number may ask for a result that DirectML cannot hold. The host should not make it first."""
    if any(isinstance(each, (int, float)) and abs(each) >= 2**14 for each in tree_leaves(arguments)):
        twins = tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), arguments)
        results = []
        with suppress(Exception), warnings.catch_warnings():  # the CPU has the last word on the arguments
            warnings.simplefilter("ignore")
            twins = tree_map_only(torch.device, lambda _: torch.device("meta"), twins)
            results = tree_leaves(Call(op).replace(twins).run())
        for result in results:
            check_shape(getattr(result, "shape", ()))


def through_cpu(
    op: OpOverload, reason: Unsupported, args: Any, options: Any, kernel: Callable[..., Any] | None = None
) -> Any:
    """`kernel` stands in for an operator that the CPU lacks."""
    if any(each.alias_info and not each.alias_info.is_write for each in op._schema.returns):
        raise NotImplementedError(f"{op.name()} makes a view that DirectML cannot hold")
    device, given = device_of(args, options), Call(op, *args, **options).arguments
    _check_results(op, given)
    names = [*written(op), *_UNDECLARED_WRITES.get(op.overloadpacket, ())]
    targets = tree_leaves([given[name] for name in names if given[name] is not None])
    blanks = {name: tree_map_only(Tensor, _blank, given[name]) for name in outs(op)}
    if op.overloadpacket in _DRAWS:  # with the same strides, which decide the order of the draws
        blanks["self"] = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device="cpu")

    def run(arguments: dict[str, Any]) -> Any:
        if op.overloadpacket in _FACTORISATIONS and not given["A"].is_contiguous():
            arguments["A"] = arguments["A"].mT.contiguous().mT
        call = _with_tensors_for_numbers(Call(op).replace(arguments))
        results = kernel(*call.arguments.values()) if kernel else call.run()
        if returned and outs(op):  # some of the CPU's kernels leave `out` blank, and return another tensor
            arguments |= zip(outs(op), results if len(outs(op)) > 1 else [results], strict=True)
        copies = tree_leaves([arguments[name] for name in names if given[name] is not None])
        for target, copy in zip(targets, copies, strict=True):
            (target if target.shape == copy.shape else target.resize_(copy.shape)).copy_(copy)
        return None if returned else results

    # The results of an `out=` or in-place form are its arguments.
    returned = [given[name] for name in written(op)] if any(each.alias_info for each in op._schema.returns) else []
    on_host = tree_map_only(torch.device, lambda _: torch.device("cpu"), given | blanks)
    results = fallback.through_cpu(op.overloadpacket.__name__, reason, device, run, on_host)
    returned = returned[-len(op._schema.returns) :]
    return results if not returned else returned[0] if len(returned) == 1 else tuple(returned)

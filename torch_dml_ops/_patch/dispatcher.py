"""Puts the table of rules into torch's dispatcher."""

import atexit
import ctypes
import sys
import threading
import time
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

from .._directml.runtime import dispatch, fallback, memory
from .._directml.runtime.fallback import FORCE_VARIABLE, Unsupported
from .._directml.runtime.repeat import repeating
from .._registry import overload, register
from . import printing, stock
from .call import Call, written
from .repairs import run_repaired
from .rule import Kernel, Repeated, Rule
from .rules import NEVER_FORCED, table, vision
from .rules.elementwise import CARRIER
from .through_cpu import device_of, through_cpu
from .torchvision import KERNELS

DIRECTML, _SPARE = DispatchKey.PrivateUse1, DispatchKey.PrivateUse3  # no tensor has the second
_ABOVE_AUTOGRAD = "AutogradPrivateUse1", "CompositeImplicitAutograd"
_NO_KERNEL = Rule((), why="torch-directml has no kernel for it")
_MOST_NESTED = 3  # calls of one operator within each other; more would be a composition that never ends
_INSIDE = torch.empty(0, device="cpu")

forced: set[OpOverload] = set()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.serving: list[OpOverload] = []


_thread = _Thread()
_start_lock = threading.RLock()
_is_starting = False
first_device: torch.device | None = None  # of the user's first tensor


def _start(device: torch.device) -> None:
    """This waits for the user's first tensor, because making one would start an adapter that they may not want."""
    global first_device, _is_starting
    with _start_lock:
        if not first_device and not _is_starting:
            try:
                _is_starting = True
                memory.start_true_views(device)
                # Autograd's thread frees gradients after handing them over, and aborts if Python is ending by then.
                atexit.register(time.sleep, 0.05)
                first_device = device
            finally:
                _is_starting = False


def _hidden_from_dynamo(kernel: Kernel) -> Kernel:
    """torch's own wrapper imports Dynamo on its first call, which takes over a second."""
    disabled = torch._disable_dynamo(kernel)

    def hidden(*args: Any, **options: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else kernel)(*args, **options)

    torch._C._dynamo.eval_frame.skip_code(hidden.__code__)  # type: ignore[attr-defined]
    return hidden


def _is_channels_last(args: tuple[Any, ...]) -> bool:
    return any(isinstance(x, Tensor) and suggest_memory_format(x) is torch.channels_last for x in args[:2])


def _as_channels_last(result: Tensor) -> Tensor:
    return result.contiguous(memory_format=torch.channels_last) if result.dim() == 4 else result


def _judge(rule: Rule, op: OpOverload) -> Kernel:
    """The guard asks this about each call that is unlike those that it has seen."""
    envelope, results = rule.stock, len(op._schema.returns)
    assert envelope

    def judge(*args: Any, **options: Any) -> Any:
        with DisableTorchFunction():
            if not first_device:
                _start(device_of(args, options))
            is_open = (op not in forced or envelope is CARRIER) and not (rule.keeps_format and _is_channels_last(args))
            verdict = _INSIDE if is_open and not envelope.refusal(Call(op, *args, **options)) else None
        return verdict if results == 1 else (verdict,) * results

    return _hidden_from_dynamo(judge)


def _outside(rule: Rule, op: OpOverload) -> Kernel:
    """The kernel for calls outside the envelope."""
    instead = rule.kernel(op)

    def on_the_gpu(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if op in forced:
            raise Unsupported(f"{FORCE_VARIABLE} names it")
        for each in () if rule.takes_float64 else args:
            if getattr(each, "dtype", None) is torch.float64 and not each.is_cpu:
                raise Unsupported("DirectML has no exact float64")
        if rule.keeps_format and not written(op) and _is_channels_last(args):
            is_inside = rule.stock and not rule.stock.refusal(Call(op, *args, **options))
            return tree_map_only(
                Tensor, _as_channels_last, stock.call(op, *args) if is_inside else route(args, options)
            )
        return route(args, options)

    def route(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if rule.stock and rule.repairs:
            try:
                return run_repaired(Call(op, *args, **options), rule.stock, rule.repairs)
            except Unsupported:
                if not instead:
                    raise
        if instead and _thread.serving.count(op) <= _MOST_NESTED:
            return instead(*args, **options)
        raise Unsupported((rule.stock and rule.stock.refusal(Call(op, *args, **options))) or rule.why)

    def outside(*args: Any, **options: Any) -> Any:
        # A subclass such as tv_tensors.Image must not see the calls made here.
        with DisableTorchFunction():
            if not first_device:
                _start(device_of(args, options))
            depth = len(_thread.serving)
            try:
                _thread.serving.append(op)
                return on_the_gpu(args, options)
            except Unsupported as error:
                reason = error.with_traceback(None)
            finally:
                del _thread.serving[depth:]
            return through_cpu(op, reason, args, options, rule.on_cpu)

    return _hidden_from_dynamo(outside)


def _registered(name: str, key: DispatchKey, kernel: Kernel) -> Any:
    register(name, key, kernel)
    return dispatch.kernel_in_force(dispatch.entry_of(name), key)


def install_rule(rule: Rule, op: OpOverload) -> None:
    name, arguments = op.name(), [each.name for each in op._schema.arguments]
    entry, theirs = dispatch.entry_of(name), stock.kernel(name)
    is_above_autograd = any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _ABOVE_AUTOGRAD)
    kernel = outside = _registered(name, DIRECTML, _outside(rule, op))
    leaves_open = isinstance(rule, Repeated) and rule.any_numbers
    if isinstance(rule, Repeated):
        kernel = outside = repeating(op, outside, above_autograd=is_above_autograd, leaves_open=leaves_open)
    if rule.view:
        kernel = dispatch.guard(rule.view, outside=outside, arguments=len(arguments))
    elif rule.borrowed and op not in forced:
        kernel = dispatch.kernel_in_force(entry, rule.borrowed)
    elif rule.stock:
        kernel = dispatch.guard(
            "empty" if op is torch.ops.aten.empty.memory_format else None,
            stock=theirs,
            leaves_open=leaves_open,
            judge=_registered(name, _SPARE, _judge(rule, op)),
            outside=outside,
            arguments=len(arguments),
            results=len(op._schema.returns),
            first_written=arguments.index(written(op)[0]) if written(op) else -1,
            allocates=op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default),
            training=arguments.index("training") if "training" in arguments else -1,
        )
    dispatch.overwrite_kernel(entry, DIRECTML, kernel)
    # torch-directml also registers nms above autograd, and takes the derivatives of reshape and diag away.
    if is_above_autograd:
        register(name, DispatchKey.AutogradPrivateUse1, _outside(rule, op))
        dispatch.overwrite_kernel(entry, DispatchKey.AutogradPrivateUse1, kernel)


def _entries() -> dict[int, str]:
    return {dispatch.entry_of(name): name for name in torch._C._dispatch_get_all_op_names() if _has_schema(name)}


def _has_schema(name: str) -> bool:
    return "schema: (none)" not in torch._C._dispatch_dump(name)


_names: dict[int, str] = {}  # of the operators, by their entries


@cache
def _kernel_without_a_rule(entry: int) -> Any:
    if entry not in _names:
        _names.update(_entries())
    return _registered(_names[entry], _SPARE, _outside(_NO_KERNEL, overload(_names[entry])))


# An operator, because a ctypes callback would lose an exception, such as Ctrl-C's.
_finder = torch.library.Library("dml_patch", "DEF")
_finder.define("find_kernel(int entry) -> int")


def _install_fallback() -> None:
    """For the operators that have no kernel on DirectML, also those that are defined later."""
    lacking, finder = "aten::_ctc_loss", "dml_patch::find_kernel"
    finding = _registered(finder, _SPARE, lambda entry: ctypes.addressof(_kernel_without_a_rule(entry)))
    kernel = dispatch.guard(outside=finding, finder=dispatch.entry_of(finder))
    dispatch.overwrite_kernel(dispatch.entry_of(lacking), DIRECTML, kernel)
    _names.update(_entries())
    for entry in _names:
        dispatch.refresh(entry, DIRECTML)


def _named_by_the_user() -> set[OpOverload]:
    """A name stands for all forms of an operator: "add" for `add.out` and `add_.Tensor`."""
    forms: dict[str, set[OpOverload]] = {}
    for op in table().keys() - NEVER_FORCED:
        forms.setdefault(op._opname.rstrip("_"), set()).add(op)
    names = {name.rpartition("::")[2].partition(".")[0].rstrip("_") for name in fallback.forced()}
    if (
        unknown := names
        - forms.keys()
        - {"1", "resample", "value_scale_2d", *(name.partition("::")[2] for name in KERNELS)}
    ):
        raise ValueError(f"{FORCE_VARIABLE} names {sorted(unknown)}, but takes only the operators in docs/rules.md")
    return {op for name in names for op in forms.get(name, ())}


def install() -> None:
    forced.update(_named_by_the_user())
    # torch-directml's kernels would misread true views, so those start last. Other threads' calls wait for that.
    with _start_lock:
        for op, rule in table().items():
            install_rule(rule, op)
        _install_fallback()
        with DisableTorchFunction():
            if earlier := memory.live_tensors():
                _start(earlier[0].device)
    printing.format_on_the_cpu()


def install_torchvisions() -> None:
    rules = vision.add_torchvisions()
    table.cache_clear()
    forced.update(_named_by_the_user())
    for rule in rules:
        install_rule(rule, *rule.operators())

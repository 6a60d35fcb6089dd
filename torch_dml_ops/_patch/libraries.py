"""Puts our kernels behind functions of other libraries, for patch().

A function keeps its identity and is given other code. So the change also reaches the modules that imported it by name
and the models that hold it, as D-FINE does, and those still pickle.
"""

import importlib
import inspect
import threading
import traceback
import warnings
from functools import cache, partial
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import torch
import wrapt

from . import attention, detectors
from .swap import Swap

LIBRARIES = attention.SWAPS | detectors.SWAPS


def _is_exporting() -> bool:
    """Before torch 2.7, only the stack tells an export from a compilation."""
    return any(frame.f_globals.get("__name__") == "torch.export" for frame, _ in traceback.walk_stack(None))


_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]  # or marking it would import Dynamo


def _is_being_saved() -> bool:
    """A traced or exported program should not come to need this package because a patch was in force."""
    return torch.jit.is_tracing() or (torch.compiler.is_compiling() and _is_exporting())


class _Replacement:
    def __init__(self, function: Any, swap: Swap) -> None:
        self.function, self.serve = function, swap.serve
        self.original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        self.original.__annotations__ = function.__annotations__
        # The new code finds us among the library's globals. It keeps the parameters, which torch.compile remembers.
        name, parameters = f"_torch_dml_ops_{function.__name__}", ", ".join(inspect.signature(function).parameters)
        function.__globals__[name] = self.call
        self.relay = eval(f"lambda {parameters}: {name}({parameters})").__code__.replace(co_name=function.__name__)

    def call(self, *args: Any) -> Any:
        is_watched = _is_being_saved() or any(isinstance(each, torch.fx.Proxy) for each in args)
        result = None if is_watched else self.serve(self.original, *args)
        return self.original(*args) if result is None else result

    def switch(self, on: bool) -> None:
        if on:
            self.function.__wrapped__ = self.original  # for inspect, and so for TorchScript
        else:
            vars(self.function).pop("__wrapped__", None)
        self.function.__code__ = self.relay if on else self.original.__code__


def _agrees(function: Any, swap: Swap, args: Any) -> bool:
    try:
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            bound = inspect.signature(function).bind(*args)
            bound.apply_defaults()
            torch.testing.assert_close(swap.serve(function, *bound.args), function(*args), rtol=1e-5, atol=1e-5)
    except Exception:  # it is someone else's code, on an input that it may not expect
        return False
    return True


def _why_left_alone(function: Any, swap: Swap) -> str | None:
    if type(function) is not FunctionType or function.__closure__ or hasattr(function, "__wrapped__"):
        return "something else has wrapped it"
    theirs, ours = (list(inspect.signature(each).parameters.values()) for each in (function, swap.form))
    lacking = ours[len(theirs) :]  # an older version has fewer options
    if [(x.name, x.kind) for x in [*theirs, *lacking]] != [(x.name, x.kind) for x in ours] or any(
        each.default is each.empty for each in lacking
    ):
        return "it has other parameters than the versions that we know"
    with torch.device("cpu"):
        if not any(_agrees(function, swap, args) for args in swap.examples()):
            return "it does not give the result that we know"
    return None


_lock = threading.RLock()
_on = False
_unchecked: list[ModuleType] = []
_replacements: list[_Replacement] = []


def _check(module: ModuleType) -> None:
    for name, swap in LIBRARIES[module.__name__].items():
        try:
            function = attrgetter(name)(module)
        except AttributeError:
            continue
        if reason := _why_left_alone(function, swap):
            warnings.warn(f"torch_dml_ops: patch() leaves {module.__name__}.{name} as it is: {reason}", stacklevel=2)
        else:
            _replacements.append(_Replacement(function, swap))


def _bring_up_to_date() -> None:
    while _on and _unchecked:
        _check(_unchecked.pop())
    for replacement in _replacements:
        replacement.switch(_on)


def _on_import(name: str, awaited: ModuleType) -> None:
    module = awaited if awaited.__name__ == name else importlib.import_module(name)
    with _lock:
        _unchecked.append(module)
        _bring_up_to_date()


@cache
def _watch_imports() -> None:
    for name in LIBRARIES:
        # torchvision's examples need all of it, and it imports all these modules itself.
        awaited = "torchvision" if name in detectors.SWAPS else name
        wrapt.register_post_import_hook(partial(_on_import, name), awaited)


def switch(on: bool) -> None:
    """Replace the functions of the libraries that are imported, now or later; or give them their own code back."""
    global _on
    with _lock:
        _watch_imports()
        _on = on
        _bring_up_to_date()

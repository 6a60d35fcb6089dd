"""Kernels that stand in for torch-directml's wrong ones. Each module holds one kind of fault, in `KERNELS`.

A mend reaches the kernel that it replaces with `_originals.original("aten::name.overload")(*args)`.
"""

import importlib
import pkgutil
import threading
import warnings
from typing import Any

import torch

from .._directml import aliases
from .._originals import Kernel, kernel_before, library, overload
from . import views

_on = False


class _Thread(threading.local):
    mending = False


_thread = _Thread()


def kernels() -> dict[str, Kernel]:
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {name: kernel for module in modules for name, kernel in getattr(module, "KERNELS", {}).items()}


def _switched(mend: Kernel, stock: Kernel) -> Kernel:
    """Mends build on each other, so one that has begun keeps them all in force on its thread until it returns."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _thread.mending:
            return mend(*args, **kwargs)
        if not _on:
            return stock(*args, **kwargs)
        aliases.add_users(1)
        try:
            _thread.mending = True
            return mend(*args, **kwargs)
        finally:
            _thread.mending = False
            aliases.add_users(-1)

    return kernel


def _switched_quickly(mend: Kernel, stock: Kernel) -> Kernel:
    """For views, which are many, and build on no other mend."""
    return lambda *args: (mend if _on or _thread.mending else stock)(*args)


def register(name: str, mend: Kernel) -> None:
    """Override a kernel for good. `switch` says whether a call goes to the mend or to the original."""
    op, switched = overload(name), _switched_quickly if name in views.KERNELS else _switched
    above_autograd = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutogradPrivateUse1)  # as nms is
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("PrivateUse1", "AutogradPrivateUse1") if above_autograd else ("PrivateUse1",):
            library(op.namespace).impl(op, switched(mend, kernel_before(name, key)), key)


def switch(on: bool) -> None:
    global _on
    if on != _on:
        aliases.add_users(1 if on else -1)
        _on = on
    if not on:
        views.stop_replaying()

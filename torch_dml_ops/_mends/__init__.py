"""Kernels that stand in for torch-directml's wrong ones. Each module holds one kind of fault, in `KERNELS`.

A mend reaches the kernel that it replaces with `_originals.original("aten::name.overload")(*args)`.
"""

import importlib
import pkgutil
import threading
from typing import Any

import torch

from .._directml import aliases
from .._originals import Kernel, kernel_before, library, overload, overriding
from . import views, without_elements

# These stay mended after undo(), because torch-directml's kernel no longer serves once Python stands in its way.
_LASTING = {
    "aten::rsub.Scalar",  # it calls `sub` with a kind of tensor that cannot pass into Python
    "aten::remainder.Tensor_out",  # Python cannot hand it a number
    "aten::nll_loss_forward.output",  # these two corrupt the heap when Python calls them
    "aten::nll_loss2d_forward.output",
}
_on = False


class _Thread(threading.local):
    mending = False


_thread = _Thread()


def kernels() -> dict[str, Kernel]:
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    mends = {name: kernel for module in modules for name, kernel in getattr(module, "KERNELS", {}).items()}
    return mends | without_elements.around(mends)


def _switched(mend: Kernel, stock: Kernel | None) -> Kernel:
    """Mends build on each other, so one that has begun keeps them all in force on its thread until it returns."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _thread.mending:
            return mend(*args, **kwargs)
        if stock and not _on:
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
    op = overload(name)
    above_autograd = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutogradPrivateUse1)  # as nms is
    for key in ("PrivateUse1", "AutogradPrivateUse1") if above_autograd else ("PrivateUse1",):
        stock = kernel_before(name, key)
        if name in views.KERNELS:
            kernel = _switched_quickly(mend, stock)
        else:
            kernel = _switched(mend, None if name in _LASTING else stock)
        with overriding():
            library(op.namespace).impl(op, kernel, key)


def switch(on: bool) -> None:
    global _on
    if on != _on:
        aliases.add_users(1 if on else -1)
        _on = on
    if not on:
        views.stop_replaying()

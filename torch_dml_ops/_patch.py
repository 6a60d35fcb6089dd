"""Overrides torchvision's and torch-directml's kernels in the dispatcher, where all callers meet them."""

import importlib
import threading
import warnings

import torch

from . import _mends, _torchvision

_lock = threading.Lock()
_handles: set["_Handle"] = set()
_libraries: list[torch.library.Library] = []


def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def _override() -> None:
    # Imported now, because on a later import they would register their kernels over ours.
    has_torchvision, on_directml = _imports("torchvision"), _imports("torch_directml")
    if has_torchvision:
        _libraries.append(vision := torch.library.Library("torchvision", "IMPL"))
        for key in ("CPU", "PrivateUse1") if on_directml else ("CPU",):
            for name, kernel in _torchvision.KERNELS.items():
                vision.impl(name, kernel, key)
    if on_directml:
        _libraries.append(aten := torch.library.Library("aten", "IMPL"))
        for name, kernel in _mends.kernels().items():
            aten.impl(name, kernel, "PrivateUse1")


class _Handle:
    def undo(self) -> None:
        """Withdraw this call of patch(). The original kernels return when every call is withdrawn."""
        with _lock:
            _handles.discard(self)
            while _libraries and not _handles:
                _libraries.pop()._destroy()

    def __enter__(self) -> "_Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> _Handle:
    """Send torchvision's roi_pool, and on DirectML torch's nearest and linear resizes, to this package's kernels.

    Returns a handle with `undo()`, which is also a context manager.
    """
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if not _handles:
            _override()
        _handles.add(handle := _Handle())
    return handle

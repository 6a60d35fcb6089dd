"""Overrides torchvision's and torch-directml's kernels in the dispatcher, where all callers meet them.

torch crashes if a kernel is removed while another thread calls it. So ours are registered once and for good, and
hand each call on to the original while no patch is in force.
"""

import importlib
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from . import _torchvision
from ._directml.bridge import why_untested
from ._originals import library, overload

_lock = threading.Lock()
_handles: set["_Handle"] = set()


def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def _divert_on_the_cpu(op: torch._ops.OpOverload, kernel: Callable[..., Any]) -> None:
    """On BackendSelect, the last key before the backends' own, so that their kernels stay within reach."""
    backends = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

    def choose(keys: DispatchKeySet, *args: Any) -> Any:
        keys &= backends
        if _handles and keys.highestPriorityTypeId() == DispatchKey.CPU:
            return kernel(*args)
        return op.redispatch(keys, *args)

    library(op.namespace).impl(op, choose, "BackendSelect", with_keyset=True)


@cache
def _register() -> Callable[[bool], None]:
    """Returns the switch of DirectML's kernels."""
    # Imported now, because on a later import they would register their kernels over ours.
    vision = _torchvision.KERNELS if _imports("torchvision") else {}
    for name, kernel in vision.items():
        _divert_on_the_cpu(overload(name), kernel)
    if not _imports("torch_directml"):
        return lambda on: None

    from . import _mends

    if refusal := why_untested():
        message = f"torch_dml_ops: patch() leaves DirectML as it is: {refusal}"
        return lambda on: warnings.warn(message, stacklevel=3) if on else None
    for name, kernel in (_mends.kernels() | vision).items():
        _mends.register(name, kernel)
    return _mends.switch


class _Handle:
    def undo(self) -> None:
        """Withdraw this call of patch(). The original kernels return when every call is withdrawn."""
        with _lock:
            _handles.discard(self)
            _register()(bool(_handles))

    def __enter__(self) -> "_Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> _Handle:
    """Send torchvision's roi_pool, roi_align and nms to this package's kernels, and mend torch-directml's faults.

    It holds on every thread, and reaches code that was imported earlier. It imports torchvision and torch-directml if
    they are installed.

    Returns:
        A handle with `undo()`, which is also a context manager. Other threads may be running when either is called.

    Warns:
        UserWarning: If torch-directml is not the tested version. Only the CPU's operators are replaced then.

    Example:
        >>> import torchvision
        >>> boxes, scores = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 3]]), torch.tensor([0.4, 0.9])
        >>> with patch():
        ...     torchvision.ops.nms(boxes, scores, 0.5)
        tensor([1])
    """
    with _lock:
        _register()(True)
        _handles.add(handle := _Handle())
    return handle

"""patch(): it overrides torchvision's and torch-directml's kernels in the dispatcher, where all callers meet them.

torch crashes if a kernel is removed while another thread calls it. So ours are registered once and for good, and those
for the CPU hand each call on to the original while no patch is in force.
"""

import importlib
import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import wrapt
from torch._C import DispatchKey, DispatchKeySet

from .._directml.runtime.layout import why_untested
from .._registry import overload, register
from . import libraries, torchvision

_lock = threading.Lock()
_handles: set["_Handle"] = set()


def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


@cache
def _divert_on_the_cpu(name: str, kernel: Callable[..., Any]) -> None:
    """On BackendSelect, the last key before the backends' own, so that their kernels stay within reach."""
    op, backends = overload(name), torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

    def choose(keys: DispatchKeySet, *args: Any) -> Any:
        keys &= backends
        if _handles and keys.highestPriorityTypeId() == DispatchKey.CPU:
            return kernel(*args)
        return op.redispatch(keys, *args)

    register(name, DispatchKey.BackendSelect, choose, with_keyset=True)


def _serve_torchvision(is_mended: bool, module: object) -> None:
    """After its import, which takes seconds, and which would register its kernels over ours."""
    torchvision.widen_batched_nms()
    for name, kernel in torchvision.KERNELS.items():
        _divert_on_the_cpu(name, kernel)
    if is_mended:
        from . import autocast, dispatcher

        dispatcher.install_torchvisions()
        autocast.install_kernels("torchvision::")


@cache
def _install() -> str | None:
    """Returns why DirectML is left as it is, if it is. Each step can be repeated, in case Ctrl-C stops it."""
    refusal = why_untested() if (has_directml := _imports("torch_directml")) else None
    if is_mended := has_directml and not refusal:
        from . import autocast, checkpoints, device_module, dispatcher, parameters, storage

        for part in dispatcher, storage, checkpoints, parameters, autocast, device_module:
            part.install()
    wrapt.register_post_import_hook(partial(_serve_torchvision, is_mended), "torchvision")
    return refusal


class _Handle:
    def undo(self) -> None:
        """Withdraw this call of patch(). When all are withdrawn, the CPU gets torchvision's kernels back."""
        with _lock:
            _handles.discard(self)
            libraries.switch(bool(_handles))

    def __enter__(self) -> "_Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> _Handle:
    """Make torch's operators right on DirectML, and send torchvision's detection operators to this package's kernels.

    It holds on every thread, and reaches code that is imported earlier or later. It imports torch-directml if that is
    installed. DirectML stays mended for good: `undo()` gives back only what is there for speed.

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
        if refusal := _install():
            warnings.warn(f"torch_dml_ops: patch() leaves DirectML as it is: {refusal}", stacklevel=2)
        libraries.switch(True)
        _handles.add(handle := _Handle())
    return handle

"""The allocations behind tensors on DirectML, and true views of them."""

import gc
from collections.abc import Iterable
from ctypes import PYFUNCTYPE, c_int32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from . import com
from .layout import known_tensor, native, use_torch

ALIGNMENT = 16  # DirectML binds memory only at a multiple of this many bytes
_WRAPPERS = (
    *(DispatchKey.Python, DispatchKey.Functionalize),
    *(DispatchKey.FuncTorchBatched, DispatchKey.FuncTorchGradWrapper),
)

has_true_views = False  # and with them, memory formats


def _native(name: str, returns: Any, *arguments: Any) -> Any:
    return PYFUNCTYPE(returns, *arguments)((f"dml_{name}", native))


_allocation, _capacity = _native("allocation", c_void_p, c_void_p), _native("capacity", c_uint64, c_void_p)
_is_partial, _adopt = _native("is_partial", c_int32, c_void_p), _native("adopt", None, c_void_p)
_size, _exchange = _native("size", c_uint64, c_void_p), _native("exchange", None, c_void_p, c_void_p)
_move_into = _native("move_into", None, c_void_p, c_void_p, c_uint64)


def start_true_views(device: torch.device) -> None:
    """From now on tensors report their offsets and memory formats, and all views share their bases' memory."""
    global has_true_views
    tensor = known_tensor(device)
    for end in "first", "last":
        com.make_writable(_native(f"{end}_replaced_method", c_void_p, c_void_p)(tensor._cdata))
    use_torch()
    _adopt_all(live_tensors())
    native.dml_replace_methods(c_void_p(tensor._cdata))
    has_true_views = True
    native.dml_forget_repeats()


def live_tensors() -> list[Tensor]:
    """All that Python has on DirectML. It walks the whole heap, so only the first patch() calls it."""
    is_frozen = gc.get_freeze_count()
    gc.unfreeze()  # or the walk would miss those objects
    found = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    if is_frozen:
        gc.freeze()
    keys = zip(found, map(torch._C._dispatch_keys, found), strict=True)
    # A subclass that dispatches in Python, or a wrapper of torch.func's, has no memory of its own.
    return [each for each, its in keys if its.has(DispatchKey.PrivateUse1) and not any(map(its.has, _WRAPPERS))]


def _adopt_all(tensors: Iterable[Tensor]) -> None:
    """Makes true views of those that torch-directml made: its copies, and its aliases of those."""
    by_allocation: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_allocation.setdefault(allocation(tensor), []).append(tensor)
    for sharers in by_allocation.values():  # one handle for each allocation, before any copy joins it
        largest = max(sharers, key=Tensor.numel)
        for tensor in sharers:
            move_into(tensor, largest)
    for address, sharers in by_allocation.items():
        for tensor in sharers:
            _adopt(tensor._cdata)
        if moved := [tensor for tensor in sharers if allocation(tensor) != address]:
            for tensor in sharers:
                move_into(tensor, moved[0])


def allocation(tensor: Tensor) -> int:
    """A number that is the same for tensors that share memory."""
    return _allocation(tensor._cdata)


def capacity(tensor: Tensor) -> int:
    """The size of its allocation, in bytes."""
    return _capacity(tensor._cdata)


def is_partial(tensor: Tensor) -> bool:
    """Whether it is a view of a part of its allocation."""
    return bool(_is_partial(tensor._cdata))


def size(tensor: Tensor) -> int:
    """The bytes that were asked for, which its allocation rounds up to whole words."""
    return _size(tensor._cdata)


def exchange(tensor: Tensor, other: Tensor) -> None:
    """It and all its views take the other's allocation, and the other takes the old one."""
    _exchange(tensor._cdata, other._cdata)


def is_aligned(tensor: Tensor) -> bool:
    return not tensor.storage_offset() * tensor.itemsize % ALIGNMENT


def move_into(tensor: Tensor, other: Tensor, offset: int = 0) -> None:
    """Makes it start this many bytes after the other's start. The caller makes sure that it fits."""
    _move_into(tensor._cdata, other._cdata, offset)

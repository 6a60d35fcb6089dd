"""Switches csrc/directml/aliases.cpp, which links each new view to the tensor whose buffer it shares."""

import ctypes
import threading
from ctypes import c_int32, c_void_p

from torch import Tensor

from .._native import library_path
from . import com
from .bridge import _CORE_OFFSET

_native = ctypes.PyDLL(library_path("_directml/carrier-native"))
_native.dml_prepare_aliases.argtypes, _native.dml_prepare_aliases.restype = [c_void_p], c_void_p
_native.dml_link_aliases.argtypes, _native.dml_link_aliases.restype = [c_int32], None
_native.dml_is_alias.argtypes, _native.dml_is_alias.restype = [c_void_p], c_int32
_lock = threading.RLock()
_users = 0
prepared = False


def _core(tensor: Tensor) -> c_void_p:
    return c_void_p.from_address(tensor._cdata + _CORE_OFFSET)


def is_alias(tensor: Tensor) -> bool:
    """Whether it is linked to another tensor's buffer."""
    return bool(_native.dml_is_alias(_core(tensor)))


def prepare(tensor: Tensor) -> None:
    """This waits for a tensor of the user's, because making one would start an adapter that they may not want."""
    global prepared
    with _lock:
        if not prepared:
            com.make_writable(_native.dml_prepare_aliases(_core(tensor)))
            _native.dml_link_aliases(_users > 0)
            prepared = True


def add_users(count: int) -> None:
    """New views are linked while there is a user."""
    global _users
    with _lock:
        _users += count
        if prepared:
            _native.dml_link_aliases(_users > 0)

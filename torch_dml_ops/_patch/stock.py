"""torch-directml's own kernels, which stay within reach when ours have taken their places."""

from functools import cache
from typing import Any

from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from .._directml.runtime import dispatch

_KEY = DispatchKey.IPU  # type: ignore[attr-defined]


@cache
def kernel(name: str) -> Any:
    return dispatch.kernel_in_force(dispatch.entry_of(name), DispatchKey.PrivateUse1)


@cache
def _keys_for(name: str) -> DispatchKeySet:
    dispatch.put_kernel(name, _KEY, kernel(name))  # under a key that no tensor here has
    return DispatchKeySet(_KEY)


def call(op: OpOverload, *args: Any, **options: Any) -> Any:
    """Past the guard, so the caller makes sure that the kernel is right for it."""
    return op.redispatch(_keys_for(op.name()), *args, **options)

"""Puts csrc/directml/repeat.cpp before kernels in Python, so that a call like an earlier one need not reach them."""

from functools import cache, reduce
from typing import Any

from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from ..._registry import overload
from . import dispatch

_DEVICE, _AUTOGRAD = DispatchKey.PrivateUse1, DispatchKey.AutogradPrivateUse1
_PLAIN = _DEVICE, _AUTOGRAD, DispatchKey.ADInplaceOrView, DispatchKey.BackendSelect
# Their routes rest on nothing but the signature, as tests/directml/test_repeats.py checks.
REPEATED = (
    *("roi_pool", "_roi_pool_backward", "_roi_pool_gather", "roi_align", "_roi_align_backward"),
    *("resample", "_resample_backward", "value_scale_2d", "value_scale_2d_tensor", "_normalize"),
)


def repeating(op: OpOverload, kernel: Any, *, above_autograd: bool = False, leaves_open: bool = False) -> Any:
    """A native kernel in front of this one, if the operator takes a tensor and gives one."""
    arguments, results = ([str(each.type) for each in part] for part in (op._schema.arguments, op._schema.returns))
    if results != ["Tensor"] or "Tensor" not in arguments or len(arguments) > dispatch.MOST_ARGUMENTS:
        return kernel
    plain_keys = dispatch.bits_of(reduce(DispatchKeySet.__or__, map(DispatchKeySet, _PLAIN))) * above_autograd
    fields = dispatch.Repeater(python=kernel, plain_keys=plain_keys, arguments=len(arguments), leaves_open=leaves_open)
    return dispatch.native_kernel(fields)


@cache
def repeat_our_operators() -> None:
    for name in (f"dml::{stem}" for stem in REPEATED):
        op, entry = overload(name), dispatch.entry_of(name)
        for key in _DEVICE, _AUTOGRAD:
            kernel = repeating(op, dispatch.kernel_in_force(entry, key), above_autograd=key == _AUTOGRAD)
            dispatch.put_kernel(name, key, kernel)

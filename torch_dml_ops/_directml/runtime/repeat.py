"""Puts csrc/directml/repeat.cpp before kernels in Python, so that a call like an earlier one need not reach them."""

from functools import cache, reduce
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from ..._registry import overload
from . import dispatch

_DEVICE, _AUTOGRAD = DispatchKey.PrivateUse1, DispatchKey.AutogradPrivateUse1
_PLAIN = _DEVICE, _AUTOGRAD, DispatchKey.ADInplaceOrView, DispatchKey.BackendSelect


def repeating(op: OpOverload, kernel: Any, plain_keys: int = 0) -> Any:
    """A native kernel in front of this one, if the operator takes a tensor and gives one."""
    arguments, results = ([str(each.type) for each in part] for part in (op._schema.arguments, op._schema.returns))
    if results != ["Tensor"] or "Tensor" not in arguments or len(arguments) > dispatch.MOST_ARGUMENTS:
        return kernel
    return dispatch.native_kernel(dispatch.Repeater(python=kernel, plain_keys=plain_keys, arguments=len(arguments)))


@cache
def repeat_our_operators() -> None:
    plain_keys = dispatch.bits_of(reduce(DispatchKeySet.__or__, map(DispatchKeySet, _PLAIN)))
    for name in (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("dml::")):
        op, entry = overload(name), dispatch.entry_of(name)
        for key in _DEVICE, _AUTOGRAD:
            kernel = repeating(op, dispatch.kernel_in_force(entry, key), plain_keys if key == _AUTOGRAD else 0)
            dispatch.put_kernel(name, key, kernel)

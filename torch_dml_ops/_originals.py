"""Keeps torch-directml's kernels within reach once they are overridden, which torch 2.4 has no call for."""

import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_uint16, c_uint32, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

Kernel = Callable[..., Any]

# Each kernel is copied to its operator's entry for a key that no tensor has.
_SPARE_KEYS = {"PrivateUse1": "PrivateUse3", "AutogradPrivateUse1": "AutogradPrivateUse3"}
# A c10::KernelFunction is a pointer to a counted functor, and three ways to call that.
_KERNEL_BYTES, _COUNT_OFFSET = 32, 8
# torch's symbols, on Linux and on Windows.
_DISPATCHER = "_ZN3c1010Dispatcher13realSingletonEv", "?realSingleton@Dispatcher@c10@@SAAEAV12@XZ"
_KERNEL_IN_FORCE = (
    "_ZNK3c104impl13OperatorEntry25computeDispatchTableEntryERKNS_10DispatcherENS_11DispatchKeyE",
    "?computeDispatchTableEntry@OperatorEntry@impl@c10@@AEBAAEBVKernelFunction@3@AEBVDispatcher@3@W4DispatchKey@3@@Z",
)


def overload(name: str) -> OpOverload:
    """The operator for a name such as "aten::add.Tensor"."""
    space, _, rest = name.partition("::")
    packet, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), variant or "default")


@cache
def library(namespace: str) -> torch.library.Library:
    """For registrations that are never removed."""
    return torch.library.Library(namespace, "IMPL")


@contextmanager
def overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


@cache
def original(name: str) -> Kernel:
    """What served DirectML's tensors before patch(): torch-directml's kernel, a composite, or the CPU's."""
    return kernel_before(name, "PrivateUse1")


@cache
def kernel_before(name: str, key: str) -> Kernel:
    """The kernel that is in force for the key when this is first called."""
    op, spare = overload(name), getattr(DispatchKey, _SPARE_KEYS[key])
    library(op.namespace).impl(op, torch.library.fallthrough_kernel, spare.name)
    source = _address_of_kernel(op, getattr(DispatchKey, key))
    ctypes.memmove(_address_of_kernel(op, spare), source, _KERNEL_BYTES)
    if functor := c_void_p.from_address(source).value:
        c_uint32.from_address(functor + _COUNT_OFFSET).value += 1
    # The dispatch table takes up the copy when a kernel above it comes and goes.
    with overriding():
        torch._C._dispatch_library("IMPL", op.namespace, "").impl(name, spare.name, torch.library.fallthrough_kernel)

    if torch._C._should_allow_numbers_as_tensors(op._opname):
        call = partial(op._op_dk, spare)  # slower, but it takes a number for a tensor
    else:
        call = partial(op._handle.redispatch_boxed, DispatchKeySet(spare))
    if not any(map(_is_written, op._schema.returns)):
        return call
    targets = [(i, each.name) for i, each in enumerate(op._schema.arguments) if _is_written(each)]
    return partial(_follow_targets, call, targets)


def _is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _address_of_kernel(op: OpOverload, key: DispatchKey) -> int:
    windows = os.name == "nt"
    native = ctypes.PyDLL(
        str(Path(torch.__file__).parent / "lib" / ("torch_cpu.dll" if windows else "libtorch_cpu.so"))
    )
    dispatcher = ctypes.PYFUNCTYPE(c_void_p)((_DISPATCHER[windows], native))
    in_force = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_uint16)((_KERNEL_IN_FORCE[windows], native))
    # pybind11's object points to an OperatorHandle, and that to the OperatorEntry.
    handle = op._handle
    entry = ctypes.POINTER(c_void_p).from_address(id(handle) + object.__basicsize__)[0]
    return in_force(entry, dispatcher(), key.value)


def _follow_targets(call: Kernel, places: list[tuple[int, str]], *args: Any, **kwargs: Any) -> Any:
    """Some kernels assign a new tensor to the C++ variable that they should write to, which Python never sees."""
    results = call(*args, **kwargs)
    targets = tuple(args[i] if i < len(args) else kwargs[name] for i, name in places)
    for target, result in zip(targets, results if isinstance(results, tuple) else [results], strict=True):
        if result is not target:
            target.data = result
    return targets if isinstance(results, tuple) else targets[0]

"""The private layouts of torch and torch-directml, with csrc/directml/layout.h. No other module knows them."""

import ctypes
import gc
from collections.abc import Iterable
from ctypes import PYFUNCTYPE, c_int32, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from .._native import library_path, structure
from .._registry import overload, register
from . import com
from .com import DirectMLError

TESTED_VERSIONS = ("2.4.1", "0.2.5.dev240914")  # of torch and torch-directml
MOST_ARGUMENTS = 16  # of an operator with a native kernel
ALIGNMENT = 16  # DirectML binds memory only at a multiple of this many bytes

_WRAPPERS = (
    *(DispatchKey.Python, DispatchKey.Functionalize),
    *(DispatchKey.FuncTorchBatched, DispatchKey.FuncTorchGradWrapper),
)

# torch's symbols, on Linux and on Windows.
_DISPATCHER = "_ZN3c1010Dispatcher13realSingletonEv", "?realSingleton@Dispatcher@c10@@SAAEAV12@XZ"
_KERNEL_IN_FORCE = (
    "_ZNK3c104impl13OperatorEntry25computeDispatchTableEntryERKNS_10DispatcherENS_11DispatchKeyE",
    "?computeDispatchTableEntry@OperatorEntry@impl@c10@@AEBAAEBVKernelFunction@3@AEBVDispatcher@3@W4DispatchKey@3@@Z",
)
_REFRESH_TABLE = (
    "_ZN3c104impl13OperatorEntry20updateDispatchTable_ERKNS_10DispatcherENS_11DispatchKeyE",
    "?updateDispatchTable_@OperatorEntry@impl@c10@@AEAAXAEBVDispatcher@3@W4DispatchKey@3@@Z",
)
# Those that the native code calls, by its names for them.
_FUNCTIONS = {
    "tensor_data": ("_ZNK2at10TensorBase11tensor_dataEv", "?tensor_data@TensorBase@at@@QEBA?AV12@XZ"),
    "copy": ("_ZN2at4_ops5copy_4callERNS_6TensorERKS2_b", "?call@copy_@_ops@at@@SAAEAVTensor@3@AEAV43@AEBV43@_N@Z"),
    "call_boxed": (
        "_ZNK3c1010Dispatcher9callBoxedERKNS_14OperatorHandleEPSt6vectorINS_6IValueESaIS5_EE",
        "?callBoxed@Dispatcher@c10@@QEBAXAEBVOperatorHandle@2@"
        "PEAV?$vector@UIValue@c10@@V?$allocator@UIValue@c10@@@std@@@std@@@Z",
    ),
    "cached_cast": (
        "_ZN2at8autocast11cached_castEN3c1010ScalarTypeERKNS_6TensorENS1_10DeviceTypeE",
        "?cached_cast@autocast@at@@YA?AVTensor@2@W4ScalarType@c10@@AEBV32@W4DeviceType@5@@Z",
    ),
    "set_autocast_enabled": (
        "_ZN2at8autocast20set_autocast_enabledEN3c1010DeviceTypeEb",
        "?set_autocast_enabled@autocast@at@@YAXW4DeviceType@c10@@_N@Z",
    ),
    "empty_strided": (
        "_ZN2at4_ops13empty_strided4callEN3c108ArrayRefINS2_6SymIntEEES5_St8optionalINS2_10ScalarTypeEES6_INS2_6LayoutEE"
        "S6_INS2_6DeviceEES6_IbE",
        "?call@empty_strided@_ops@at@@SA?AVTensor@3@V?$ArrayRef@VSymInt@c10@@@c10@@0V?$optional@W4ScalarType@c10@@@std@@"
        "V?$optional@W4Layout@c10@@@8@V?$optional@UDevice@c10@@@8@V?$optional@_N@8@@Z",
    ),
}

Torch = structure("Torch", **dict.fromkeys((*_FUNCTIONS, "dispatcher"), c_void_p))
Kernel = structure("Kernel", **dict.fromkeys(("functor", "boxed", "unboxed", "symbolic"), c_void_p))
KernelFinder = ctypes.CFUNCTYPE(c_void_p, c_void_p)  # from an operator's entry to the address of a `Kernel`
_COUNTED: dict[str, Any] = {"methods": c_void_p, "references": c_uint32, "weak_references": c_uint32}
Guard = structure(
    "Guard",
    **_COUNTED,
    **dict.fromkeys(("stock", "judge", "outside"), Kernel),
    view=c_void_p,
    find_kernel=KernelFinder,
    **dict.fromkeys(("arguments", "results", "first_written", "allocates", "training"), c_int32),
)
Autocast = structure("Autocast", **_COUNTED, **dict.fromkeys(("policy", "arguments", "results", "dtype"), c_int32))
Repeater = structure("Repeater", **_COUNTED, python=Kernel, plain_keys=c_uint64, arguments=c_int32)

native = ctypes.PyDLL(library_path("_directml/carrier-native"))


def _native(name: str, returns: Any, *arguments: Any) -> Any:
    return PYFUNCTYPE(returns, *arguments)((f"dml_{name}", native))


_allocation, _capacity = _native("allocation", c_void_p, c_void_p), _native("capacity", c_uint64, c_void_p)
_is_partial, _adopt = _native("is_partial", c_int32, c_void_p), _native("adopt", None, c_void_p)
_move_into = _native("move_into", None, c_void_p, c_void_p, c_uint64)


@cache
def _of_torch(symbols: tuple[str, str], returns: Any = c_void_p, *arguments: Any) -> Any:
    name = "torch_cpu.dll" if com.WINDOWS else "libtorch_cpu.so"
    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / name))
    return PYFUNCTYPE(returns, *arguments)((symbols[com.WINDOWS], library))


@cache
def _use_torch() -> None:
    functions = {name: ctypes.cast(_of_torch(symbols), c_void_p) for name, symbols in _FUNCTIONS.items()}
    native.dml_use_torch(ctypes.byref(Torch(**functions, dispatcher=_of_torch(_DISPATCHER)())))


def why_untested() -> str | None:
    """It checks all that can be checked without starting an adapter."""
    versions = torch.__version__.split("+")[0], metadata.version("torch-directml")
    if versions != TESTED_VERSIONS:
        return f"torch and torch-directml are at {versions}, and only {TESTED_VERSIONS} are tested"
    number = torch.tensor([0, 2.5], dtype=torch.float64, device="cpu")[1]
    lines = [torch.empty([1] * (rank - 1) + [3, 7], device="cpu")[..., 0] for rank in (2, 6)]
    if not native.dml_knows_host_tensor(py_object(number), c_void_p(number._cdata)) or not all(
        native.dml_knows_geometry(c_void_p(each._cdata), c_uint64(each.dim())) for each in lines
    ):
        return "this build of torch does not lay out its tensors as the tested one does"
    return None


def _known_tensor(device: torch.device) -> Tensor:
    tensor = torch.empty_strided((2, 3), (1, 4), dtype=torch.int16, device=device)
    if not native.dml_knows_device_tensor(c_void_p(tensor._cdata)):
        raise DirectMLError("this build of torch-directml does not lay out its tensors as the tested one does")
    return tensor


def check(device: torch.device) -> None:
    if reason := why_untested():
        raise DirectMLError(reason)
    _known_tensor(device)


# Memory


def start_true_views(device: torch.device) -> None:
    """From now on tensors report their offsets and memory formats, and all views share their bases' memory."""
    tensor = _known_tensor(device)
    for end in "first", "last":
        com.make_writable(_native(f"{end}_replaced_method", c_void_p, c_void_p)(tensor._cdata))
    _use_torch()
    _adopt_all(live_tensors())
    native.dml_replace_methods(c_void_p(tensor._cdata))


def live_tensors() -> list[Tensor]:
    """All that Python has on DirectML. It walks the whole heap."""
    found = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    keys = zip(found, map(torch._C._dispatch_keys, found), strict=True)
    # A subclass that dispatches in Python, or a wrapper of torch.func's, has no memory of its own.
    return [each for each, its in keys if its.has(DispatchKey.PrivateUse1) and not any(map(its.has, _WRAPPERS))]


def _adopt_all(tensors: Iterable[Tensor]) -> None:
    """Makes true views of those that torch-directml made: its copies, and its aliases of those."""
    by_allocation: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_allocation.setdefault(allocation(tensor), []).append(tensor)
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


def is_shared(tensor: Tensor) -> bool:
    """Whether another view of its allocation may exist."""
    if not capacity(tensor):
        return False
    com.call(allocation(tensor), "IUnknown::AddRef")
    return com.call(allocation(tensor), "IUnknown::Release") > 1


def move_into(tensor: Tensor, other: Tensor, offset: int = 0) -> None:
    """Makes it start this many bytes after the other's start. The caller makes sure that it fits."""
    _move_into(tensor._cdata, other._cdata, offset)


# The dispatcher


def entry_of(name: str) -> int:
    """The address of the dispatcher's entry for an operator such as "aten::add.Tensor"."""
    packet, _, variant = name.partition(".")
    handle = torch._C._dispatch_find_schema_or_throw(packet, variant)
    # pybind11's object points to an OperatorHandle, and that to the entry.
    return ctypes.POINTER(c_void_p).from_address(id(handle) + object.__basicsize__)[0]


def _on_entry(symbols: tuple[str, str], entry: int, key: DispatchKey) -> int:
    return _of_torch(symbols, c_void_p, c_void_p, c_void_p, c_uint16)(entry, _of_torch(_DISPATCHER)(), key.value)


def kernel_in_force(entry: int, key: DispatchKey) -> Any:
    """A copy, which can be called for ever."""
    kernel = Kernel.from_buffer_copy(Kernel.from_address(_on_entry(_KERNEL_IN_FORCE, entry, key)))
    native.dml_keep_kernel(ctypes.byref(kernel))
    return kernel


def overwrite_kernel(entry: int, key: DispatchKey, kernel: Any) -> None:
    """Overwrites the kernel that is in force: one registered for this key, or the fallback that all others share."""
    native.dml_keep_kernel(ctypes.byref(kernel))
    ctypes.memmove(_on_entry(_KERNEL_IN_FORCE, entry, key), ctypes.byref(kernel), ctypes.sizeof(kernel))
    refresh(entry, key)


def refresh(entry: int, key: DispatchKey) -> None:
    _on_entry(_REFRESH_TABLE, entry, key)


def put_kernel(name: str, key: DispatchKey, kernel: Any) -> None:
    """Gives the operator a native kernel for this key alone."""
    register(name, key, overload(name))  # only to make the place that is overwritten
    overwrite_kernel(entry_of(name), key, kernel)


def bits_of(keys: DispatchKeySet) -> int:
    return ctypes.POINTER(c_uint64).from_address(id(keys) + object.__basicsize__)[0]  # as in `entry_of`


def native_kernel(fields: Any) -> Any:
    """From a `Guard`, an `Autocast` or a `Repeater`."""
    _use_torch()
    native[f"dml_make_{type(fields).__name__.lower()}"](ctypes.byref(fields), ctypes.byref(kernel := Kernel()))
    return kernel


def guard(view: str | None = None, **fields: Any) -> Any:
    """`view` names a function of csrc/directml/views.cpp."""
    return native_kernel(Guard(view=view and ctypes.cast(native[f"dml_{view}"], c_void_p), **fields))

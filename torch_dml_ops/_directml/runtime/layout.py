"""Loads the native library, finds torch's private functions for it, and checks csrc/directml/layout.h."""

import ctypes
from ctypes import PYFUNCTYPE, c_uint64, c_void_p, py_object
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._native import library_path, structure
from . import com
from .com import DirectMLError

TESTED_VERSIONS = ("2.4.1", "0.2.5.dev240914")  # of torch and torch-directml


# torch's symbols, on Linux and on Windows.
DISPATCHER = "_ZN3c1010Dispatcher13realSingletonEv", "?realSingleton@Dispatcher@c10@@SAAEAV12@XZ"
_CONTEXT = "_ZN2at13globalContextEv", "?globalContext@at@@YAAEAVContext@1@XZ"
_DEFAULT_DTYPE = (
    "_ZN3c1031get_default_dtype_as_scalartypeEv",
    "?get_default_dtype_as_scalartype@c10@@YA?AW4ScalarType@1@XZ",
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
    "default_dtype": _DEFAULT_DTYPE,
    "is_deterministic": ("_ZNK2at7Context23deterministicAlgorithmsEv", "?deterministicAlgorithms@Context@at@@QEBA_NXZ"),
    "fills_if_deterministic": (
        "_ZNK2at7Context36deterministicFillUninitializedMemoryEv",
        "?deterministicFillUninitializedMemory@Context@at@@QEBA_NXZ",
    ),
}

Torch = structure("Torch", **dict.fromkeys((*_FUNCTIONS, "dispatcher", "context"), c_void_p))
native = ctypes.PyDLL(library_path("_directml/carrier-native"))


@cache
def of_torch(symbols: tuple[str, str], returns: Any = c_void_p, *arguments: Any) -> Any:
    stem = "c10" if symbols == _DEFAULT_DTYPE else "torch_cpu"
    name = f"{stem}.dll" if com.WINDOWS else f"lib{stem}.so"
    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / name))
    return PYFUNCTYPE(returns, *arguments)((symbols[com.WINDOWS], library))


@cache
def use_torch() -> None:
    functions = {name: ctypes.cast(of_torch(symbols), c_void_p) for name, symbols in _FUNCTIONS.items()}
    native.dml_use_torch(
        ctypes.byref(Torch(**functions, dispatcher=of_torch(DISPATCHER)(), context=of_torch(_CONTEXT)()))
    )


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


def known_tensor(device: torch.device) -> Tensor:
    tensor = torch.empty_strided((2, 3), (1, 4), dtype=torch.int16, device=device)
    if not native.dml_knows_device_tensor(c_void_p(tensor._cdata)):
        raise DirectMLError("this build of torch-directml does not lay out its tensors as the tested one does")
    return tensor


def check(device: torch.device) -> None:
    if reason := why_untested():
        raise DirectMLError(reason)
    known_tensor(device)

"""Overrides torchvision's and torch-directml's kernels in the dispatcher, where all callers meet them."""

import importlib
import threading
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

_lock = threading.Lock()
_handles: set["_Handle"] = set()
_libraries: list[torch.library.Library] = []

# ATen's name for each resize: its number of axes, mode and coordinates.
_RESIZES = {
    **{f"upsample_nearest{axes}d": (axes, "nearest", "asymmetric") for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": (axes, "nearest", "half_pixel") for axes in (1, 2, 3)},
    **{
        f"upsample_{prefix}linear{axes}d": (axes, "linear", "half_pixel")
        for axes, prefix in enumerate(("", "bi", "tri"), 1)
    },
}


def _roi_pool_backward(grad: Tensor, rois: Tensor, indices: Tensor, *sizes: Any) -> Tensor:
    images, _, height, width = sizes[-4:]
    return torch.ops.dml._roi_pool_backward(grad, rois, indices, images, height, width)


def _resize(
    axes: int, mode: str, coordinates: str, backward: bool, input: Tensor, size: list[int], *rest: Any
) -> Tensor:
    """ATen passes the input's size for a backward, then align_corners for linear, then any scales."""
    options = list(rest)
    input_size = (options.pop(0) if backward else input.shape)[-axes:]
    if mode == "linear" and options.pop(0):
        coordinates = "align_corners"
    given = [scale if scale and scale > 0 else 0.0 for scale in options] + [0.0] * (axes - len(options))
    scales = (
        [scale or new / old for scale, new, old in zip(given, size, input_size, strict=True)] if any(given) else None
    )
    if backward:
        return torch.ops.dml._resample_backward(input, scales, mode, input_size, coordinates)
    return torch.ops.dml.resample(input, scales, mode, size, coordinates)


def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def _override() -> None:
    # Imported now, because on a later import they would register their kernels over ours.
    has_torchvision, on_directml = _imports("torchvision"), _imports("torch_directml")
    if has_torchvision:
        _libraries.append(vision := torch.library.Library("torchvision", "IMPL"))
        for key in ("CPU", "PrivateUse1") if on_directml else ("CPU",):
            vision.impl("roi_pool", lambda *args: torch.ops.dml.roi_pool_with_indices(*args), key)
            vision.impl("_roi_pool_backward", _roi_pool_backward, key)
    if on_directml:
        _libraries.append(aten := torch.library.Library("aten", "IMPL"))
        for name, how in _RESIZES.items():
            aten.impl(name, partial(_resize, *how, False), "PrivateUse1")
            aten.impl(f"{name}_backward", partial(_resize, *how, True), "PrivateUse1")


class _Handle:
    def undo(self) -> None:
        """Withdraw this call of patch(). The original kernels return when every call is withdrawn."""
        with _lock:
            _handles.discard(self)
            while _libraries and not _handles:
                _libraries.pop()._destroy()

    def __enter__(self) -> "_Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> _Handle:
    """Send torchvision's roi_pool, and on DirectML torch's nearest and linear resizes, to this package's kernels.

    Returns a handle with `undo()`, which is also a context manager.
    """
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if not _handles:
            _override()
        _handles.add(handle := _Handle())
    return handle

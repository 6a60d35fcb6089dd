"""Copies of results on the CPU, and the error between two of them."""

import math
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .contents import CODE, PLAIN, contents
from .trips import download

Snapshot = dict[str, Any]  # by path: dense tensors, plain values and `Opaque`s


@dataclass
class Opaque:
    """Stands for an object that does not show what it holds."""

    kind: str


def _kinds(value: Any) -> set[type]:
    """Of the items in nested lists and tuples."""
    return {kind for each in value for kind in _kinds(each)} if type(value) in (list, tuple) else {type(value)}


def _as_array(value: Any) -> np.ndarray | None:
    """A list of floats is judged as a whole, as a tensor is: alone, one near 0 would be all rounding."""
    try:
        if type(value) in (float, complex) or hasattr(type(value), "__array_interface__") or _kinds(value) == {float}:
            return None if (array := np.asarray(value)).dtype.hasobject else array
    except (ValueError, RecursionError):  # rows of unequal lengths, or a list that holds itself
        pass
    return None


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = download(value)
        return value.dequantize() if value.is_quantized else value.to_dense()
    if (array := _as_array(value)) is not None:
        if array.dtype.kind in "fc":
            return torch.from_numpy(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, order="C"))
        return array.shape, array.tobytes()
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, CODE) and not (isinstance(value, FunctionType) and value.__closure__):
        return value.__name__
    return Opaque(type(value).__name__)


def snapshot(value: Any, path: str = "output") -> Snapshot:
    found: Snapshot = {}
    for place, each in contents(value, path, lambda x: isinstance(x, nn.Module) or _as_array(x) is not None):
        if isinstance(each, nn.Module):  # its other attributes hold compare's hooks
            found |= snapshot(dict(each.state_dict()), place)
        elif isinstance(each, Tensor) and each.is_nested:
            found |= snapshot(each.unbind(), place)
        elif each is not None and not isinstance(each, (torch.device, torch.Generator)):
            found[place] = _copied(each)
    return found


def largest(tensor: Tensor, order: float = math.inf) -> float:
    """The norm of its finite values."""
    wide = torch.promote_types(tensor.dtype, torch.float64)
    return float(torch.linalg.vector_norm(tensor.to(wide).nan_to_num(0, 0, 0), order)) if tensor.numel() else 0.0


def error(got: Any, want: Any, order: float = math.inf, least: float = 0.0) -> float:
    """Relative to `want` or to `least`, in this norm. All but finite floats must be equal."""
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        return 0.0 if type(got) is type(want) and got == want else math.inf
    if got.shape != want.shape:
        return math.inf
    differs = (got != want) & ~(got.isnan() & want.isnan())
    if not differs.any():
        return 0.0
    if not (want.is_floating_point() or want.is_complex()):
        return math.inf
    gaps = got[differs].to(torch.promote_types(want.dtype, torch.float64)) - want[differs]
    size = max(largest(want, order), least)
    return largest(gaps, order) / size if size and gaps.isfinite().all() else math.inf


def worst(found: Snapshot, expected: Snapshot, order: float = math.inf, least: float = 0.0) -> tuple[float, str]:
    """The largest error, and its path."""
    errors = [(error(found.get(path), expected.get(path), order, least), path) for path in expected | found]
    return max(errors, key=lambda pair: pair[0], default=(0.0, ""))

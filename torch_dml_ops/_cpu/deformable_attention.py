from ctypes import addressof, c_int64, c_void_p
from functools import lru_cache
from typing import Any

from torch import Tensor

from .._layout import compute_dtype
from .._native import structure
from .._planning.deformable import Levels
from .core import kernel

Attention = structure(
    "Attention",
    **dict.fromkeys(("value", "locations", "weights", "levels"), c_void_p),
    **dict.fromkeys(("images", "cells", "heads", "depth", "queries", "points"), c_int64),
)
_forward = kernel("deformable_attention", attention=Attention, output=c_void_p)
_backward = kernel(
    "deformable_attention_backward",
    attention=Attention,
    **dict.fromkeys(("grad", "grad_value", "grad_locations", "grad_weights"), c_void_p),
)


def _attention(inputs: list[Tensor], levels: Any) -> Any:
    value, locations, weights = inputs
    images, cells, heads, depth = value.shape
    return Attention(
        value=value.data_ptr(),
        locations=locations.data_ptr(),
        weights=weights.data_ptr(),
        levels=addressof(levels),
        images=images,
        cells=cells,
        heads=heads,
        depth=depth,
        queries=weights.shape[1],
        points=weights.shape[3],
    )


@lru_cache(maxsize=256)
def _table(levels: Levels) -> Any:
    return (c_int64 * (3 * len(levels)))(*(number for level in levels for number in level))


def _widened(value: Tensor, *others: Tensor) -> list[Tensor]:
    dtype = compute_dtype(value.dtype)
    return [(each if each.dtype is dtype else each.to(dtype)).contiguous() for each in (value, *others)]


def deformable_attention(value: Tensor, locations: Tensor, weights: Tensor, levels: Levels) -> Tensor:
    inputs, table = _widened(value, locations, weights), _table(levels)
    output = inputs[0].new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])
    _forward(output.dtype, attention=_attention(inputs, table), output=output.data_ptr())
    return output.to(value.dtype)


def deformable_attention_backward(
    grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, levels: Levels
) -> tuple[Tensor, Tensor, Tensor]:
    (*inputs, grad), table = _widened(value, locations, weights, grad), _table(levels)
    grad_value, grad_locations, grad_weights = (each.new_empty(each.shape) for each in inputs)
    _backward(
        grad.dtype,
        attention=_attention(inputs, table),
        grad=grad.data_ptr(),
        grad_value=grad_value.data_ptr(),
        grad_locations=grad_locations.data_ptr(),
        grad_weights=grad_weights.data_ptr(),
    )
    return grad_value.to(value.dtype), grad_locations.to(locations.dtype), grad_weights.to(weights.dtype)

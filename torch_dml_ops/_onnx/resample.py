"""resample in ONNX's terms."""

from typing import Any

import numpy as np
import torch

from .._cpu.resample import place_samples
from .._layout import compute_dtype
from .._ops.resample import axes_of, rule_of
from .._sampling import Axis, Coordinates, Rule
from .graphs import Graph


def _resize_agrees(axis: Axis, rule: Rule) -> bool:
    """Whether Resize, which divides by a float32 scale where torch multiplies by its inverse, gives our samples."""
    cells, samples = np.float32(axis.cells), np.float32(axis.samples)
    scale = np.float32(axis.scale) or samples / cells
    if axis.scale and (int(cells * scale) != axis.samples or (axis.is_copy(rule) and scale != 1)):
        return False
    if rule.linear:
        return True
    if rule.coordinates is Coordinates.align_corners or (axis.cells == axis.samples and not axis.is_copy(rule)):
        return False
    centre = np.float32(0.5 if rule.coordinates is Coordinates.half_pixel else 0)
    positions = (np.arange(axis.samples, dtype=np.float32) + centre) / scale - centre + centre
    return np.array_equal(np.floor(positions).clip(0, cells - 1), place_samples(axis, rule)[0])


def _from_table(graph: Graph, input: Any, dim: int, axis: Axis, rule: Rule) -> Any:
    cells, fractions = place_samples(axis, rule, graph.dtype(input))
    shape = list(graph.shape(input))
    shape[dim] = axis.samples

    def pick(cells: np.ndarray, weights: np.ndarray) -> Any:
        picked = graph.node("Gather", [input, graph.constant(cells.tolist(), torch.int64)], shape, axis=dim)
        column = weights.reshape(-1, *[1] * (-1 - dim)).tolist()
        return graph.node("Mul", [picked, graph.constant(column, graph.dtype(input))], shape) if rule.linear else picked

    first = pick(cells, 1 - fractions)
    return (
        graph.node("Add", [first, pick((cells + 1).clip(0, axis.cells - 1), fractions)], shape)
        if rule.linear
        else first
    )


def resample(
    graph: Graph, input: Any, scales: list[float] | None, mode: str, size: list[Any] | None, coordinates: str
) -> Any:
    shape, dtype, rule = graph.shape(input), graph.dtype(input), rule_of(mode, coordinates)
    values = graph.cast(input, compute_dtype(dtype)) if rule.linear else input
    # TorchScript's exporter has None for an unknown size, which cannot be scaled.
    axes = axes_of(shape, scales, size or ([None] * len(scales or ()) if None in shape[-len(scales or ()) :] else None))
    fixed = [isinstance(axis.cells, int) and isinstance(axis.samples, int) for axis in axes]
    # ONNX Runtime's linear Resize takes at most the spatial axes of a 3-, 4- or 5-D tensor.
    spatial = [dim >= 2 or not rule.linear for dim in range(len(shape) - len(axes), len(shape))]
    usable = [
        axis.scale == 1 or (is_spatial and (not is_fixed or _resize_agrees(axis, rule)))
        for axis, is_fixed, is_spatial in zip(axes, fixed, spatial, strict=True)
    ]
    if all(usable) and len(shape) <= 5 and not (scales and size):
        if scales:
            inputs = [values, None, graph.constant([1.0] * (len(shape) - len(axes)) + scales, torch.float32)]
        else:
            inputs = [values, None, None, graph.sizes(values, [axis.samples for axis in axes])]
        rounding = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
        attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        values = graph.node("Resize", inputs, [*shape[: -len(axes)], *(axis.samples for axis in axes)], **attributes)
    elif all(fixed):
        for dim, axis in enumerate(axes, -len(axes)):
            values = values if axis.is_copy(rule) else _from_table(graph, values, dim, axis, rule)
    else:
        raise ValueError("dml::resample: ONNX's Resize cannot express this call; export it with fixed sizes")
    if rule.linear and dtype is torch.uint8:
        values = graph.node("Add", [values, graph.constant(0.5, torch.float32)], graph.shape(values))
    return graph.cast(values, dtype)

"""resample in ONNX's terms."""

from typing import Any

import numpy as np
import torch

from .._layout import compute_dtype
from .._ops.resample import axes_of, rule_of
from .._planning.filters import table_of, tables_of
from .._planning.sampling import Axis, Rule
from .._planning.tables import Table
from .graphs import Graph, ScriptGraph

_MOST_TAPS = 8  # in a step, each of which costs three nodes
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest"},
    "linear": {"mode": "linear"},
    "cubic": {"mode": "cubic"},
    "linear-antialias": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "cubic-antialias": {"mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1},
}


def _resized_dims(graph: Graph, rank: int, rule: Rule) -> range:
    """Those on which ONNX Runtime's Resize has this rule."""
    if rule.mode not in _ATTRIBUTES or rank > 5:
        return range(0)
    if rule.mode in ("nearest", "linear"):
        return range(2 * (rule.mode == "linear"), rank)
    has_antialias = rule.coordinates == "half_pixel" and not (
        isinstance(graph, ScriptGraph) and graph.context.opset < 18
    )
    return range(2, 4) if rank == 4 and (rule.mode == "cubic" or has_antialias) else range(0)


def _resize_agrees(axis: Axis, rule: Rule) -> bool:
    """Whether Resize, which divides by a float32 scale where torch multiplies by its inverse, gives our samples."""
    cells, samples = np.float32(axis.cells), np.float32(axis.samples)
    scale = np.float32(axis.scale) or samples / cells
    if axis.scale and (int(cells * scale) != axis.samples or (cells == samples and scale != 1)):
        return False
    if rule.mode != "nearest":
        return True
    if rule.coordinates == "align_corners":
        return False
    centre = np.float32(0.5 if rule.coordinates == "half_pixel" else 0)
    positions = (np.arange(axis.samples, dtype=np.float32) + centre) / scale - centre + centre
    return np.array_equal(np.floor(positions).clip(0, cells - 1), table_of(axis, rule, False, torch.float32).first)


def _from_table(graph: Graph, input: Any, dim: int, table: Table, weighted: bool) -> Any:
    shape, total = list(graph.shape(input)), None
    shape[dim] = table.outputs
    for cells, weights in table.by_tap(padding=table.first):
        term = graph.node("Gather", [input, graph.constant(cells.tolist(), torch.int64)], shape, axis=dim)
        if weighted:
            column = graph.constant(weights.reshape(-1, *[1] * (-1 - dim)).tolist(), graph.dtype(input))
            term = graph.node("Mul", [term, column], shape)
        total = term if total is None else graph.node("Add", [total, term], shape)
    return total


def resample(
    graph: Graph, input: Any, scales: list[float] | None, mode: str, size: list[Any] | None, coordinates: str
) -> Any:
    shape, dtype, rule = graph.shape(input), graph.dtype(input), rule_of(mode, coordinates)
    weighted = mode != "nearest"
    values = graph.cast(input, compute_dtype(dtype)) if weighted or dtype is torch.bfloat16 else input
    # TorchScript's exporter has None for an unknown size, which cannot be scaled.
    axes = axes_of(shape, scales, size or ([None] * len(scales or ()) if None in shape[-len(scales or ()) :] else None))
    fixed = [isinstance(axis.cells, int) and isinstance(axis.samples, int) for axis in axes]
    has_resize = dtype is not torch.float64 and (dtype.is_floating_point or dtype is torch.uint8)
    dims = range(0) if not has_resize else _resized_dims(graph, len(shape), rule)
    usable = [
        axis.scale == 1 or (dim in dims and (not is_fixed or _resize_agrees(axis, rule)))
        for dim, (axis, is_fixed) in enumerate(zip(axes, fixed, strict=True), len(shape) - len(axes))
    ]
    if dims and all(usable) and not (scales and size):
        if scales:
            inputs = [values, None, graph.constant([1.0] * (len(shape) - len(axes)) + scales, torch.float32)]
        else:
            inputs = [values, None, None, graph.sizes(values, [axis.samples for axis in axes])]
        rounding = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
        attributes = {**_ATTRIBUTES[mode], "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        values = graph.node("Resize", inputs, [*shape[: -len(axes)], *(axis.samples for axis in axes)], **attributes)
    elif all(fixed):
        for dim, table in tables_of(axes, rule, False, dtype).items():
            for step in table.in_steps(_MOST_TAPS):
                values = _from_table(graph, values, dim, step, weighted)
    elif not has_resize:
        kind = str(dtype).removeprefix("torch.")
        raise ValueError(f"dml::resample: ONNX Runtime has no Resize in {kind}; export with fixed sizes, or in float32")
    else:
        remedy = "fixed sizes, or at opset 18 or later" if "antialias" in _ATTRIBUTES.get(mode, ()) else "fixed sizes"
        raise ValueError(f"dml::resample: ONNX's Resize cannot express this call; export it with {remedy}")
    if weighted and dtype is torch.uint8:
        for op, operand in (("Add", 0.5), ("Max", 0.0), ("Min", 255.0)):
            values = graph.node(op, [values, graph.constant(operand, torch.float32)], graph.shape(values))
    return graph.cast(values, dtype)

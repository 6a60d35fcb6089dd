"""dml::deformable_attention as a GridSample for each level."""

from typing import Any

import torch

from .. import _portable
from .._layout import compute_dtype
from .._ops.deformable_attention import checked_levels
from .graphs import ExportGraph, Graph, ScriptGraph


def deformable_attention(graph: Graph, value: Any, shapes: Any, locations: Any, weights: Any, points: list[int]) -> Any:
    if graph.opset() < 16:
        raise ValueError(f"dml::deformable_attention: GridSample needs ONNX opset 16 or later, not {graph.opset()}")
    if isinstance(graph, ExportGraph):  # which traces torch's operations, and knows them all
        levels = checked_levels(value, shapes, locations, weights, points)
        return _portable.deformable_attention(value, locations, weights, levels)
    return _as_nodes(graph, value, shapes, locations, weights, points)


def _as_nodes(graph: ScriptGraph, value: Any, shapes: Any, locations: Any, weights: Any, points: list[int]) -> Any:
    """Every size but the counts of points may be dynamic."""
    dtype = compute_dtype(graph.dtype(value))

    def node(op: str, *inputs: Any, **attributes: Any) -> Any:
        operands = [graph.constant(each, torch.int64) if isinstance(each, list) else each for each in inputs]
        return graph.node(op, operands, (), **attributes)

    def heads_among_images(tensor: Any, order: list[int]) -> Any:
        moved = node("Transpose", graph.cast(tensor, dtype), perm=order)
        return node("Reshape", moved, node("Concat", [-1], node("Shape", moved, start=2), axis=0))

    def side(place: int) -> Any:
        """`shapes` is a list of numbers, or a tensor where they were traced."""
        return [shapes[place]] if isinstance(shapes, list) else node("Gather", graph.cast(shapes, torch.int64), [place])

    maps = heads_among_images(value, [0, 2, 3, 1])
    doubled = node("Mul", heads_among_images(locations, [0, 2, 1, 3, 4]), graph.constant(2, dtype))
    grids = node("Sub", doubled, graph.constant(1, dtype))
    scales = node("Unsqueeze", heads_among_images(weights, [0, 2, 1, 3]), [1])
    sums, first_cell, first_point = [], [0], 0
    for level, count in enumerate(points):
        height, width = side(2 * level), side(2 * level + 1)
        end_cell, span = node("Add", first_cell, node("Mul", height, width)), ([first_point], [first_point + count])
        cells = node("Slice", maps, first_cell, end_cell, [2])
        cells = node("Reshape", cells, node("Concat", node("Shape", maps, end=2), height, width, axis=0))
        samples = node("GridSample", cells, node("Slice", grids, *span, [2]))
        sums.append(node("ReduceSum", node("Mul", samples, node("Slice", scales, *span, [3])), [3], keepdims=0))
        first_cell, first_point = end_cell, first_point + count
    leading = node("Shape", weights, end=2)
    images, queries = (node("Gather", leading, [axis]) for axis in (0, 1))
    by_channel = node("Reshape", node("Sum", *sums), node("Concat", images, [-1], queries, axis=0))
    return graph.cast(node("Transpose", by_channel, perm=[0, 2, 1]), graph.dtype(value))

"""Each operator in ONNX's terms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .._layout import compute_dtype, scaled_dtype
from .graphs import Graph
from .resample import resample


def _value(graph: Graph, value: Any, dtype: torch.dtype) -> Any:
    return graph.constant(value, dtype) if isinstance(value, (int, float, list)) else graph.cast(value, dtype)


def _check_opset(graph: Graph, op: str, node: str) -> None:
    if graph.opset() > 21:
        raise ValueError(f"dml::{op}: ONNX Runtime has no {node} in opset {graph.opset()}; export to 21 or less")


def _inverted_as_empty(graph: Graph, corners: Any, scale: float = 1.0) -> Any:
    """[K, 4] boxes, in which a side that would be negative at this scale is 0."""
    shape = graph.shape(corners)[0], 4
    starts = graph.node("Gather", [corners, graph.constant([0, 1, 0, 1], torch.int64)], shape, axis=1)
    return graph.node("Max" if scale >= 0 else "Min", [corners, starts], shape)


def _roi_pool(graph: Graph, input: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    _check_opset(graph, "roi_pool", "MaxRoiPool")
    # ONNX Runtime pools only in float32.
    inputs = [graph.cast(input, torch.float32), _value(graph, rois, torch.float32)]
    shape = graph.shape(inputs[1])[0], graph.shape(input)[1], height, width
    pooled = graph.node("MaxRoiPool", inputs, shape, pooled_shape=[height, width], spatial_scale=float(scale))
    return graph.cast(pooled, graph.dtype(input))


def _roi_align(
    graph: Graph, input: Any, rois: Any, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Any:
    _check_opset(graph, "roi_align", "RoiAlign")
    dtype = compute_dtype(graph.dtype(input))
    rois = _value(graph, rois, dtype)
    boxes = graph.shape(rois)[0]
    images = graph.node("Gather", [rois, graph.constant(0, torch.int64)], (boxes,), axis=1)
    corners = graph.node("Gather", [rois, graph.constant([1, 2, 3, 4], torch.int64)], (boxes, 4), axis=1)
    if aligned and ratio <= 0:  # ONNX Runtime raises for a negative number of samples
        corners = _inverted_as_empty(graph, corners, scale)
    attributes: dict[str, Any] = {"output_height": height, "output_width": width, "sampling_ratio": max(ratio, 0)}
    if graph.opset() >= 16:
        attributes["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    elif aligned:
        raise ValueError(f"dml::roi_align: aligned=True needs ONNX opset 16 or later, not {graph.opset()}")
    inputs = [graph.cast(input, dtype), corners, graph.cast(images, torch.int64)]
    shape = boxes, graph.shape(input)[1], height, width
    return graph.cast(
        graph.node("RoiAlign", inputs, shape, spatial_scale=float(scale), **attributes), graph.dtype(input)
    )


def _nan_first(graph: Graph, scores: Any) -> Any:
    """In float32, with NaN as the highest. ONNX gives it no place in the order."""
    largest, infinity = (graph.constant(each, torch.float32) for each in (torch.finfo(torch.float32).max, torch.inf))
    scores = graph.cast(scores, torch.float32)
    return graph.without_nan(graph.node("Min", [scores, largest], graph.shape(scores)), infinity)


def _suppressed(graph: Graph, boxes: Any, scores: Any, threshold: float, *least_score: Any) -> Any:
    """`scores` are [1, classes, N], and the result has the indices that each class keeps in turn."""
    if not 0 <= threshold <= 1:
        raise ValueError(f"dml::nms: ONNX needs an iou_threshold from 0 to 1, not {threshold}")
    # The CPU compares a float32 IoU with the threshold in float64, which is to round the threshold down.
    if graph.dtype(boxes) is not torch.float64 and float(nearest := np.float32(threshold)) > threshold:
        threshold = float(np.nextafter(nearest, np.float32(0)))
    boxes = _inverted_as_empty(graph, graph.cast(boxes, torch.float32))  # ONNX would swap their corners
    boxes = graph.node("Reshape", [boxes, graph.constant([1, -1, 4], torch.int64)], (1, graph.shape(boxes)[0], 4))
    limits = graph.constant([2**24], torch.int64), graph.constant([threshold], torch.float32), *least_score
    return graph.kept_boxes([boxes, scores, *limits])


def _nms(graph: Graph, boxes: Any, scores: Any, threshold: float) -> Any:
    inputs = [_nan_first(graph, scores), graph.constant([1, 1, -1], torch.int64)]
    return _suppressed(graph, boxes, graph.node("Reshape", inputs, (1, 1, graph.shape(scores)[0])), threshold)


def _batched_nms(graph: Graph, boxes: Any, scores: Any, idxs: Any, threshold: float) -> Any:
    """Each class has a row of scores, in which the boxes of other classes have none."""
    least = graph.constant([-torch.inf], torch.float32)
    lowest = graph.constant(torch.finfo(torch.float32).min, torch.float32)
    scores = graph.node("Max", [_nan_first(graph, scores), lowest], graph.shape(boxes)[:1])
    return graph.best_first(_suppressed(graph, boxes, graph.by_class(scores, idxs), threshold, least), scores)


def _per_channel(first: str, second: str, graph: Graph, input: Any, *operands: Any) -> Any:
    dtype, shape = compute_dtype(graph.dtype(input)), graph.shape(input)
    output = graph.cast(input, dtype)
    for op, values in zip((first, second), operands, strict=True):
        column = [_value(graph, values, dtype), graph.constant([-1, 1, 1], torch.int64)]
        count = int(np.prod(graph.shape(column[0])))
        output = graph.node(op, [output, graph.node("Reshape", column, (count, 1, 1))], shape)
    return graph.cast(output, scaled_dtype(graph.dtype(input)))


BY_OPERATOR: dict[str, Callable[..., Any]] = {
    "roi_pool": _roi_pool,
    "roi_align": _roi_align,
    "nms": _nms,
    "batched_nms": _batched_nms,
    "_normalize": partial(_per_channel, "Sub", "Div"),
    "resample": resample,
    "value_scale_2d": partial(_per_channel, "Mul", "Add"),
    "value_scale_2d_tensor": partial(_per_channel, "Mul", "Add"),
}

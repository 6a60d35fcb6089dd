"""Each operator in ONNX's terms."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._layout import compute_dtype, scaled_dtype
from .graphs import Graph
from .resample import resample


def _value(graph: Graph, value: Any, dtype: torch.dtype) -> Any:
    return graph.constant(value, dtype) if isinstance(value, (int, float, list)) else graph.cast(value, dtype)


def _roi_pool(graph: Graph, input: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    # ONNX Runtime pools only in float32.
    inputs = [graph.cast(input, torch.float32), _value(graph, rois, torch.float32)]
    shape = graph.shape(inputs[1])[0], graph.shape(input)[1], height, width
    pooled = graph.node("MaxRoiPool", inputs, shape, pooled_shape=[height, width], spatial_scale=float(scale))
    return graph.cast(pooled, graph.dtype(input))


def _value_scale_2d(graph: Graph, input: Any, scale: Any, bias: Any) -> Any:
    dtype, shape = compute_dtype(graph.dtype(input)), graph.shape(input)
    output = graph.cast(input, dtype)
    for op, values in (("Mul", scale), ("Add", bias)):
        column = [_value(graph, values, dtype), graph.constant([-1, 1, 1], torch.int64)]
        count = int(np.prod(graph.shape(column[0])))
        output = graph.node(op, [output, graph.node("Reshape", column, (count, 1, 1))], shape)
    return graph.cast(output, scaled_dtype(graph.dtype(input)))


BY_OPERATOR: dict[str, Callable[..., Any]] = {
    "roi_pool": _roi_pool,
    "resample": resample,
    "value_scale_2d": _value_scale_2d,
    "value_scale_2d_tensor": _value_scale_2d,
}

"""Teaches both of torch's ONNX exporters to write the operators as standard nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.onnx

from .._ops.operator import ONNX_LOWERINGS
from . import lowerings
from .graphs import ExportGraph, ScriptGraph


def _symbolic(lowering: Callable[..., Any]) -> Callable[..., Any]:
    # torch 2.4.1 needs the first annotation to be a class, which Any is not on Python 3.10.
    def symbolic(context: object, *args: Any) -> Any:
        graph = ScriptGraph(context)
        return lowering(graph, *graph.arguments(args))

    return symbolic


for _name, _lowering in lowerings.BY_OPERATOR.items():
    torch.onnx.register_custom_op_symbolic(f"dml::{_name}", _symbolic(_lowering), 11)
    ONNX_LOWERINGS[_name] = partial(_lowering, ExportGraph())

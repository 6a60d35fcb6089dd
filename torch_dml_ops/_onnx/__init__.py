"""Teaches both of torch's ONNX exporters to write the operators as standard nodes, once something imports them."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from .._ops.operator import ONNX_LOWERINGS
from . import lowerings
from .deformable_attention import deformable_attention
from .graphs import ExportGraph, ScriptGraph


def _symbolic(lowering: Callable[..., Any]) -> Callable[..., Any]:
    # torch 2.4.1 needs the first annotation to be a class, which Any is not on Python 3.10.
    def symbolic(context: object, *args: Any) -> Any:
        graph = ScriptGraph(context)
        return lowering(graph, *graph.arguments(args))

    return symbolic


def _register(onnx: ModuleType) -> None:
    for name, lowering in {**lowerings.BY_OPERATOR, "deformable_attention": deformable_attention}.items():
        onnx.register_custom_op_symbolic(f"dml::{name}", _symbolic(lowering), 11)
        ONNX_LOWERINGS[name] = partial(lowering, ExportGraph())


wrapt.register_post_import_hook(_register, "torch.onnx")  # importing it ourselves can take seconds

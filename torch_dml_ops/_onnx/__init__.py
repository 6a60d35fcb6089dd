"""Teaches both of torch's ONNX exporters to write the operators as standard nodes, once something imports them."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._ops.operator import ONNX_LOWERINGS
from . import lowerings
from .graphs import ExportGraph, ScriptGraph


def _symbolic(lowering: Callable[..., Any]) -> Callable[..., Any]:
    # torch 2.4.1 needs the first annotation to be a class, which Any is not on Python 3.10.
    def symbolic(context: object, *args: Any) -> Any:
        graph = ScriptGraph(context)
        return lowering(graph, *graph.arguments(args))

    return symbolic


def _register() -> None:
    from torch.onnx import register_custom_op_symbolic

    for name, lowering in lowerings.BY_OPERATOR.items():
        register_custom_op_symbolic(f"dml::{name}", _symbolic(lowering), 11)
        ONNX_LOWERINGS[name] = partial(lowering, ExportGraph())


class _RegisterOnImport(MetaPathFinder, Loader):
    """Stands between `torch.onnx` and its loader. Importing it ourselves can take seconds, and torch has no hook."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch.onnx":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader, spec.loader_state = self, (spec.loader, spec.loader_state)
                return spec
        return None

    def exec_module(self, module: Any) -> None:
        spec = module.__spec__
        spec.loader, spec.loader_state = spec.loader_state
        module.__loader__ = spec.loader
        spec.loader.exec_module(module)
        _register()


if "torch.onnx" in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _RegisterOnImport())

"""One way to build nodes for each exporter, so that each operator is lowered once."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Shape = Sequence[Any]  # a size that is not an int is known only at run time
_FIRST_EXPORT_OPSET = 18


class ExportGraph:
    """For torch.onnx.export(dynamo=True), which traces these tensor operations."""

    def opset(self) -> int:
        """The exporter tells what it traces nothing of its target, so this reads the argument of its call."""
        asked = (frame.f_locals.get("opset_version") for frame, _ in traceback.walk_stack(None))
        return next(filter(None, asked), _FIRST_EXPORT_OPSET)

    def shape(self, value: Tensor) -> Shape:
        return value.shape

    def dtype(self, value: Tensor) -> torch.dtype:
        return value.dtype

    def constant(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu")

    def cast(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        return value.to(dtype)

    def without_nan(self, value: Tensor, replacement: Tensor) -> Tensor:
        return torch.where(value.isnan(), replacement, value)

    def node(self, op: str, inputs: list[Any], shape: Shape, **attributes: Any) -> Tensor:
        """A node whose one output has this shape, and the dtype of its first input."""
        return torch.onnx.ops.symbolic(op, inputs, attributes, dtype=inputs[0].dtype, shape=shape)

    def kept_boxes(self, inputs: list[Any]) -> Tensor:
        """The indices that NonMaxSuppression keeps."""
        # The tracer takes an unknown length only from an operation of torch's, and the last one must find the true one.
        with torch._guards.detect_fake_mode(inputs).shape_env.ignore_fresh_unbacked_symbols():  # type: ignore[union-attr]
            unknown = inputs[1].nonzero().shape[0]
        kept = torch.onnx.ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=(unknown, 3))[:, 2]
        return kept[kept >= 0]

    def by_class(self, scores: Tensor, classes: Tensor) -> Tensor:
        """[1, classes, N], with -inf for the scores of other classes."""
        with torch._guards.detect_fake_mode(scores).shape_env.ignore_fresh_unbacked_symbols():  # type: ignore[union-attr]
            present = self.node("Unique", [classes], [classes.nonzero().shape[0]])
        return torch.where(present[None, :, None] == classes, scores, -torch.inf)

    def best_first(self, indices: Tensor, scores: Tensor) -> Tensor:
        return indices[scores[indices].topk(indices.shape[0]).indices]

    def sizes(self, input: Tensor, size: Shape) -> Tensor:
        """The input's shape, with its last axes replaced."""
        sides = *input.shape[: -len(size)], *size
        return torch.cat([torch.full((1,), side, dtype=torch.int64, device="cpu") for side in sides])


class ScriptGraph:
    """For torch.onnx.export(dynamo=False)."""

    def __init__(self, context: Any) -> None:
        self.context = context

    def opset(self) -> int:
        return self.context.opset

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """The operator's arguments as Python would pass them, as far as they are constant."""
        return list(map(self._argument, values, self.context.original_node.inputs()))

    def _argument(self, value: Any, original: Any) -> Any:
        # From the original graph, because the ONNX one has rounded the floats.
        if original.node().kind() == "prim::Constant":
            if not isinstance(constant := original.toIValue(), Tensor):
                return constant
            return value if constant.dim() else constant.item()  # the exporter has made tensors of the numbers
        if original.node().kind() == "prim::ListConstruct":
            return list(map(self._argument, torch.onnx.symbolic_helper._unpack_list(value), original.node().inputs()))
        return value

    def shape(self, value: Any) -> Shape:
        if (sizes := torch.onnx.symbolic_helper._get_tensor_sizes(value)) is None:
            raise ValueError("torch_dml_ops: the ONNX exporter does not know an input's rank; try dynamo=True")
        return sizes

    def dtype(self, value: Any) -> torch.dtype:
        types = torch.onnx.JitScalarType
        return types.from_value(value, types.FLOAT).dtype()

    def constant(self, values: Any, dtype: torch.dtype) -> Any:
        return self.context.op("Constant", value_t=torch.tensor(values, dtype=dtype, device="cpu"))

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        types = torch.onnx.JitScalarType
        if types.from_value(value, types.UNDEFINED) == types.from_dtype(dtype):
            return value
        return self.context.op("Cast", value, to_i=types.from_dtype(dtype).onnx_type())

    def without_nan(self, value: Any, replacement: Any) -> Any:
        return self.context.op("Where", self.context.op("IsNaN", value), replacement, value)

    def node(self, op: str, inputs: list[Any], shape: Shape, **attributes: Any) -> Any:
        inputs = [self._absent() if value is None else value for value in inputs]
        suffixes = {str: "s", float: "f", int: "i", list: "i"}
        return self.context.op(op, *inputs, **{f"{name}_{suffixes[type(v)]}": v for name, v in attributes.items()})

    def kept_boxes(self, inputs: list[Any]) -> Any:
        triples = self.context.op("NonMaxSuppression", *inputs)
        return self.context.op("Gather", triples, self.constant(2, torch.int64), axis_i=1)

    def by_class(self, scores: Any, classes: Any) -> Any:
        op, column = self.context.op, self.constant([1, -1, 1], torch.int64)
        is_own = op("Equal", op("Reshape", op("Unique", classes), column), classes)
        return op("Where", is_own, scores, self.constant(-torch.inf, torch.float32))

    def best_first(self, indices: Any, scores: Any) -> Any:
        op = self.context.op
        return op("Gather", indices, op("TopK", op("Gather", scores, indices), op("Shape", indices), outputs=2)[1])

    def _absent(self) -> Any:
        if self.context.opset < 13:  # Resize could not leave an input out
            return self.constant([], torch.float32)
        return torch.onnx.symbolic_helper._optional_input_placeholder_tensor(self.context)

    def sizes(self, input: Any, size: Shape) -> Any:
        ends = self.constant([0], torch.int64), self.constant([-len(size)], torch.int64)
        leading = self.context.op("Slice", self.context.op("Shape", input), *ends)
        one = self.constant([1], torch.int64)
        sides = [
            self.constant([side], torch.int64) if isinstance(side, int) else self.context.op("Reshape", side, one)
            for side in size
        ]
        return self.context.op("Concat", leading, *sides, axis_i=0)


Graph = ExportGraph | ScriptGraph

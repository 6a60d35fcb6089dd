"""Softmax and layer norm, which go over each line and write it in one dispatch. All tensors are contiguous."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Packed, Scratch
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import check_size, on_adapter, output_like
from .lines import Lines, type_of
from .norms import Planes, parameters_step

aten = torch.ops.aten
_BUFFERS = {name: i for i, name in enumerate(("output", "input", "second", "weights", "biases", "means", "factors"))}
_BAND_ROWS, _MOST_BANDS = 32, 4096


def _steps(
    adapter: Adapter, lines: Lines, task: str, dtype: torch.dtype, parameters: Any = torch.float32, *given: bool
) -> list[Packed]:
    """`given` says whether there are weights and biases, and whether their gradients are wanted."""
    has_weights, has_biases, are_wanted = given or (False, False, False)
    band_rows = max(_BAND_ROWS, -(-lines.outer // _MOST_BANDS))
    bands = -(-lines.outer // band_rows) * are_wanted
    pairs = Scratch(2 * bands * lines.length) if bands else None
    fields = {"TASK": task, "TYPE": dtype, "eps": 0, "parameter_type": type_of(parameters), "pairs": pairs}
    fields |= {"has_weights": has_weights, "has_biases": has_biases, "bands": bands, "band_rows": band_rows}
    steps = [
        lines.step(
            adapter, "rows", bands * lines.length, **_BUFFERS, **fields, row_threads=lines.threads, takes_numbers=True
        )
    ]
    if pairs:
        columns = Planes(1, lines.length, bands, 0, False)
        steps.append(parameters_step(adapter, columns, bands, parameters, input=pairs, weights=7, biases=8))
    return steps


@on_adapter
def softmax(adapter: Adapter, out: Tensor, lines: Lines, task: str, input: Tensor, result: Any = None) -> Tensor:
    """Or its logarithm. For a backward, `input` is the gradient."""
    check_size(input.nbytes)
    adapter.plan(_steps, lines, task, input.dtype)(out, input, result)
    return out


@on_adapter
def layer_norm(
    adapter: Adapter, input: Tensor, shape: Any, dtype: torch.dtype, weight: Any, bias: Any, eps: float
) -> tuple[Tensor, ...]:
    """The output, and the rows' means and factors in this shape and dtype."""
    output, *statistics = (
        output_like(input, input.shape, input.dtype),
        *(output_like(input, shape, dtype) for _ in "ab"),
    )
    lines = Lines(rows := statistics[0].numel(), input.numel() // rows)
    plan = adapter.plan(_steps, lines, "norm", input.dtype, dtype, weight is not None, bias is not None, False)
    plan(output, input, None, weight, bias, *statistics, numbers=[eps])
    return output, *statistics


@on_adapter
def layer_norm_backward(
    adapter: Adapter, grad: Tensor, input: Tensor, shape: Any, means: Tensor, factors: Tensor, weight: Any, both: bool
) -> tuple[Tensor | None, ...]:
    """The input's gradient, and if `both` are wanted those of a weight and a bias of this shape."""
    of_input, lines = output_like(input, input.shape, input.dtype), Lines(means.numel(), input.numel() // means.numel())
    of_parameters = [output_like(input, shape, means.dtype) if both else None for _ in range(2)]
    plan = adapter.plan(_steps, lines, "norm_backward", input.dtype, means.dtype, weight is not None, False, both)
    plan(of_input, grad, input, weight, None, means, factors, *of_parameters)
    return of_input, *of_parameters


@probes("rows")
def _(adapter: Adapter, task: str, type: torch.dtype) -> Iterator[Pair]:
    (x, grad), (weight, bias) = noise((2, 19, 70), type).float(), noise((2, 70))

    def up(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return tensor.to(dtype, copy=True).to(adapter.device)

    expected = _, means, factors = aten.native_layer_norm(x, [70], weight, bias, 0.1)
    if task == "norm":
        found: Any = layer_norm(up(x, type), (19, 1), torch.float32, up(weight), up(bias), 0.1)
    elif task == "norm_backward":
        found = layer_norm_backward(up(grad, type), up(x, type), [70], up(means), up(factors), up(weight), True)
        expected = aten.native_layer_norm_backward(grad, x, [70], means, factors, weight, bias, [True] * 3)
    else:
        found = [softmax(up(x, type), Lines(19, 70), task, up(grad, type), up(x, type))]
        backward = "backward" in task
        expected = [getattr(aten, f"_{task}_data")(grad, x, 1, x.dtype) if backward else getattr(grad, task)(1)]
    yield from ((taken(ours), right.to(ours.dtype)) for ours, right in zip(found, expected, strict=True))

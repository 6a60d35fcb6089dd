"""dml::deformable_attention, and its gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .._layout import compute_dtype
from .._planning.deformable import Level, Levels
from .operator import FLOATS, Operator, check_tensor

_OP = "deformable_attention"
_LONGEST_SIDE = 2**24  # float32 counts no further
_MOST_CELLS = 2**31 - 1  # of all levels: indices are int32

Inputs = Sequence[Any]  # value, locations and weights; or one thing for each, where None stands for zeros


def _check_tensors(value: Tensor, **others: Tensor) -> None:
    for name, tensor in {"value": value, **others}.items():
        check_tensor(_OP, name, tensor, FLOATS)
        if tensor.device != value.device:
            raise ValueError(f"dml::{_OP}: {name} is on {tensor.device}, but value is on {value.device}")


def checked_levels(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor, points: list[int]) -> Levels:
    _check_tensors(value, sampling_locations=locations, attention_weights=weights)
    if value.ndim != 4:
        raise ValueError(f"dml::{_OP}: value must have shape [N, cells, heads, depth], not {list(value.shape)}")
    if not shapes or len(shapes) % 2 or not all(1 <= side <= _LONGEST_SIDE for side in shapes):
        raise ValueError(f"dml::{_OP}: spatial_shapes needs a height and a width of 1 to 2^24 a level, not {shapes}")
    if 2 * len(points) != len(shapes) or min(points) < 0:
        raise ValueError(f"dml::{_OP}: num_points needs a count for each of {len(shapes) // 2} levels, not {points}")
    levels = tuple(map(Level, shapes[::2], shapes[1::2], points))
    images, cells, heads, _ = value.shape
    if (covered := sum(level.height * level.width for level in levels)) != cells:
        raise ValueError(f"dml::{_OP}: spatial_shapes covers {covered} cells, but value has {cells}")
    if cells > _MOST_CELLS:
        raise ValueError(f"dml::{_OP}: value may have {_MOST_CELLS} cells, not {cells}")
    if locations.ndim != 5 or locations.shape != (images, locations.shape[1], heads, sum(points), 2):
        raise ValueError(
            f"dml::{_OP}: sampling_locations has shape {list(locations.shape)} with its levels' points on one axis,"
            f" but value and num_points call for [{images}, queries, {heads}, {sum(points)}, 2]"
        )
    if weights.shape != locations.shape[:4]:
        raise ValueError(
            f"dml::{_OP}: attention_weights must have shape {list(locations.shape[:4])}, not {list(weights.shape)}"
        )
    return levels


def _output_shape(value: Tensor, weights: Tensor) -> tuple[int, ...]:
    return value.shape[0], weights.shape[1], value.shape[2] * value.shape[3]


def _total(terms: list[Tensor], like: Tensor) -> Tensor | None:
    return sum(terms[1:], terms[0]).to(like.dtype) if terms else None


class _Derivatives:
    """Forward-mode and second derivatives, in terms of the two operators, so that they can be differentiated again."""

    def __init__(self, ctx: Any, inputs: Inputs) -> None:
        self.shapes, self.points, self.inputs = ctx.shapes, ctx.points, inputs
        self.dtype = compute_dtype(inputs[0].dtype)
        self.value, self.locations, self.weights = (each.to(self.dtype) for each in inputs)

    def _output(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return _DeformableAttention.op(value.to(self.dtype), self.shapes, locations, weights, self.points)

    def _gradients(self, grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor) -> Inputs:
        return _DeformableAttentionBackward.op(grad, value.to(self.dtype), self.shapes, locations, weights, self.points)

    def _edges(self, step: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Between two cells a sample is linear, so its slope is the difference of samples that are moved onto them.

        For each axis and each of the two: the moved locations, their share of `step`, and 1 for the axis that stays.
        """
        levels = zip(self.shapes[::2], self.shapes[1::2], self.points, strict=True)
        by_point = [[width, height] for height, width, count in levels for _ in range(count)]
        sizes, x_axis, y_axis = (
            torch.tensor(each, dtype=self.dtype, device="cpu").view(-1, 2).to(step.device)
            for each in (by_point, [1, 0], [0, 1])
        )
        low = ((2 * self.locations.detach() - 1 + 1) * (sizes / 2) - 0.5).floor()
        for moves, stays in (x_axis, y_axis), (y_axis, x_axis):
            share = (step.to(self.dtype) * sizes * moves).sum(-1)
            for centre, signed in (0.5, -share), (1.5, share):
                yield (low + centre) / sizes * moves + self.locations * stays, signed, stays

    def of_output(self, steps: Inputs) -> Tensor | None:
        """The output's derivative along these steps of the inputs."""
        value, locations, weights = self.value, self.locations, self.weights
        terms = [] if steps[0] is None else [self._output(steps[0], locations, weights)]
        if steps[1] is not None:
            terms += [self._output(value, moved, weights * share) for moved, share, _ in self._edges(steps[1])]
        if steps[2] is not None:
            terms.append(self._output(value, locations, steps[2]))
        return _total(terms, self.inputs[0])

    def of_gradients(self, grad: Tensor, steps: Inputs) -> list[list[Tensor]]:
        """The terms of each gradient's derivative along these steps. It is symmetric, so it serves both modes."""
        value, locations, weights = self.value, self.locations, self.weights
        of_value, of_locations, of_weights = [], [], []
        if steps[0] is not None:
            _, by_locations, by_weights = self._gradients(grad, steps[0], locations, weights)
            of_locations.append(by_locations)
            of_weights.append(by_weights)
        if steps[1] is not None:
            for moved, share, stays in self._edges(steps[1]):
                by_value, by_locations, by_weights = self._gradients(grad, value, moved, weights * share)
                of_value.append(by_value)
                of_locations.append(by_locations * stays)
                of_weights.append(by_weights * share)
        if steps[2] is not None:
            by_value, by_locations, _ = self._gradients(grad, value, locations, steps[2])
            of_value.append(by_value)
            of_locations.append(by_locations)
        return [of_value, of_locations, of_weights]


class _DeformableAttention(Operator):
    schema = f"{_OP}(Tensor value, SymInt[] shapes, Tensor locations, Tensor weights, int[] points) -> Tensor"

    @staticmethod
    def run(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor, points: list[int]) -> Tensor:
        levels = checked_levels(value, shapes, locations, weights, points)
        if not (value.numel() and weights.numel()):
            return value.new_zeros(_output_shape(value, weights))
        return backend(value).deformable_attention(value, locations, weights, levels)

    @staticmethod
    def fake(value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor, points: list[int]) -> Tensor:
        checked_levels(value, shapes, locations, weights, points)
        return value.new_empty(_output_shape(value, weights))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *leading, ctx.shapes, locations, weights, ctx.points = inputs
        ctx.save_for_backward(*leading, locations, weights)
        ctx.save_for_forward(*leading, locations, weights)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * 5
        value, *others = ctx.saved_tensors
        of_value, *of_others = _DeformableAttentionBackward.op(grads[0], value, ctx.shapes, *others, ctx.points)
        return of_value, None, *of_others, None

    @classmethod
    def tangent(cls, ctx: Any, saved: list[Tensor], *tangents: Any) -> Any:
        return _Derivatives(ctx, saved).of_output([tangents[0], *tangents[2:4]])


class _DeformableAttentionBackward(Operator):
    schema = (
        f"_{_OP}_backward(Tensor grad, Tensor value, SymInt[] shapes, Tensor locations, Tensor weights, int[] points)"
        " -> (Tensor, Tensor, Tensor)"
    )
    setup_context = staticmethod(_DeformableAttention.setup_context)

    @staticmethod
    def _levels(
        grad: Tensor, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor, points: Any
    ) -> Levels:
        levels = checked_levels(value, shapes, locations, weights, points)
        _check_tensors(value, grad=grad)
        if grad.shape != (shape := _output_shape(value, weights)):
            raise ValueError(f"dml::{_OP}: grad must have shape {list(shape)}, not {list(grad.shape)}")
        return levels

    @staticmethod
    def run(grad: Tensor, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor, points: Any) -> Any:
        levels = _DeformableAttentionBackward._levels(grad, value, shapes, locations, weights, points)
        if not (value.numel() and weights.numel()):
            return tuple(each.new_zeros(each.shape) for each in (value, locations, weights))
        return backend(value).deformable_attention_backward(grad, value, locations, weights, levels)

    @staticmethod
    def fake(grad: Tensor, value: Tensor, shapes: list[int], locations: Tensor, weights: Tensor, points: Any) -> Any:
        _DeformableAttentionBackward._levels(grad, value, shapes, locations, weights, points)
        return tuple(each.new_empty(each.shape) for each in (value, locations, weights))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad, *inputs = ctx.saved_tensors
        derivatives, needs = _Derivatives(ctx, inputs), ctx.needs_input_grad
        terms = derivatives.of_gradients(grad, grads) if any(needs[1:]) else [[], [], []]
        of_value, of_locations, of_weights = map(_total, terms, inputs)
        return derivatives.of_output(grads) if needs[0] else None, of_value, None, of_locations, of_weights, None

    @classmethod
    def tangent(cls, ctx: Any, saved: list[Tensor], *tangents: Any) -> Any:
        grad, *inputs = saved
        terms = _Derivatives(ctx, inputs).of_gradients(grad, [tangents[1], *tangents[3:5]])
        along = torch.zeros_like(grad) if tangents[0] is None else tangents[0]
        linear = cls.op(along, inputs[0], ctx.shapes, *inputs[1:], ctx.points)
        return tuple(_total([first, *others], first) for first, others in zip(linear, terms, strict=True))


def _count_levels(spatial_shapes: Tensor | list[tuple[int, int]]) -> int:
    if isinstance(spatial_shapes, Tensor):
        if spatial_shapes.dim() != 2 or spatial_shapes.size(1) != 2 or spatial_shapes.is_floating_point():
            raise ValueError(
                "dml::deformable_attention: spatial_shapes must be a tensor of integers with shape [L, 2], not one of"
                f" {spatial_shapes.dtype} with shape {list(spatial_shapes.shape)}"
            )
        return int(spatial_shapes.size(0))
    if not torch.jit.is_scripting():
        for pair in spatial_shapes:
            if not hasattr(pair, "__len__") or len(pair) != 2:
                raise ValueError(f"dml::deformable_attention: spatial_shapes must hold (height, width), not {pair}")
    return len(spatial_shapes)


@torch.jit.script_if_tracing
def _with_shapes_in_a_tensor(
    value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor, points: list[int]
) -> Tensor:
    """A trace would bake in the sizes, if they went to the operator as a list."""
    sides: list[int] = shapes.reshape(-1).tolist()
    return torch.ops.dml.deformable_attention(value, sides, locations, weights, points)


def _with_flat_points(
    value: Tensor, shapes: Tensor | list[tuple[int, int]], locations: Tensor, weights: Tensor, points: list[int]
) -> Tensor:
    if isinstance(shapes, Tensor):
        return _with_shapes_in_a_tensor(value, shapes, locations, weights, points)
    sides: list[int] = []
    for height, width in shapes:
        sides += [height, width]
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a branch of exactly this form)
        if torch.jit.is_tracing() and any(isinstance(side, Tensor) for side in sides):
            traced = torch.stack([side if isinstance(side, Tensor) else torch.tensor(side) for side in sides])
            return _with_shapes_in_a_tensor(value, traced, locations, weights, points)
    return torch.ops.dml.deformable_attention(value, sides, locations, weights, points)


def deformable_attention(
    value: Tensor,
    spatial_shapes: Tensor | list[tuple[int, int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points: list[int] | None = None,
) -> Tensor:
    """Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples of every level.

    The arguments are those of mmcv, transformers and Ultralytics. All three tensors get gradients.

    Args:
        value: Floating-point features, [N, cells, heads, depth]. The cells are each level's rows, level after level.
        spatial_shapes: Each level's (height, width), as a list or an [L, 2] tensor.
        sampling_locations: [N, queries, heads, L, P, 2], as (x, y) from 0 to 1. A level is 0 beyond its edges.
        attention_weights: [N, queries, heads, L, P].
        num_points: A count for each level, as in RT-DETRv2 and D-FINE. The axes L and P are then one.

    Returns:
        [N, queries, heads * depth], contiguous, in the dtype of `value`.

    Raises:
        ValueError: For a wrong shape or device.
        TypeError: For a wrong dtype.

    Example:
        >>> ramp = torch.arange(4.0).view(1, 4, 1, 1)
        >>> locations = torch.tensor([[0.5, 0.5], [0.875, 0.5]]).view(1, 1, 1, 1, 2, 2)
        >>> deformable_attention(ramp, [(1, 4)], locations, torch.full((1, 1, 1, 1, 2), 0.5)).item()
        2.25
    """
    if has_torch_function_variadic(value, spatial_shapes, sampling_locations, attention_weights):
        return handle_torch_function(
            deformable_attention,
            (value, spatial_shapes, sampling_locations, attention_weights),
            value,
            spatial_shapes,
            sampling_locations,
            attention_weights,
            num_points,
        )
    levels, locations, weights = _count_levels(spatial_shapes), sampling_locations, attention_weights
    if num_points is not None:
        return _with_flat_points(value, spatial_shapes, locations, weights, num_points)
    if locations.dim() != 6 or locations.size(3) != levels:
        raise ValueError(
            f"dml::deformable_attention: without num_points, sampling_locations must have shape [N, queries, heads,"
            f" {levels}, points, 2] for the {levels} levels of spatial_shapes, not {list(locations.shape)}"
        )
    fits = weights.dim() == 5
    for axis in range(5):  # on Windows, torch 2.4 cannot compile a comparison of two shapes
        fits = fits and weights.size(axis) == locations.size(axis)
    if not fits:
        raise ValueError(
            f"dml::deformable_attention: attention_weights must have shape {list(locations.shape[:5])},"
            f" not {list(weights.shape)}"
        )
    points = [int(locations.size(4))] * levels
    return _with_flat_points(value, spatial_shapes, locations.flatten(3, 4), weights.flatten(3, 4), points)

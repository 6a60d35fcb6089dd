"""Calls that between them reach every operator and every DirectML kernel. The self-check and the tests run them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._directml.runtime.probes import noise

ops = torch.ops.dml
_ALSO_DIFFERENTIABLE = {
    ops.value_scale_2d_tensor: (0, 1),
    ops._normalize: (0, 1),
    ops.deformable_attention: (1, 2),
    ops._deformable_attention_backward: (0, 2, 3),
}


@dataclass(eq=False)
class Sample:
    name: str
    op: Any
    input: Tensor  # exact in float16
    rest: tuple[Any, ...]  # the other arguments
    also_differentiable: tuple[int, ...] = ()  # their places among those

    def leaves(self, input: Tensor) -> list[Tensor]:
        """The input, and on its device the other arguments that get gradients."""
        return [input, *(self.rest[place].to(input.device) for place in self.also_differentiable)]

    def __call__(self, input: Tensor, *leaves: Tensor) -> Tensor:
        """The first result for this input, and perhaps for other leaves, with the remaining tensors on its device."""
        given = dict(zip(self.also_differentiable, leaves, strict=False))
        rest = (given.get(place, arg) for place, arg in enumerate(self.rest))
        result = self.op(input, *(arg.to(input.device) if isinstance(arg, Tensor) else arg for arg in rest))
        return result if isinstance(result, Tensor) else result[0]


def _calls() -> Iterator[tuple[Any, ...]]:
    x, grad = noise((2, 3, 6, 8), torch.float16).float(), noise((3, 3, 2, 3), torch.float16).float()
    rois = x.new_tensor([[0, 2, 1, 13, 9], [0, 1, 5, 7, 7], [1, -9, 3, 20, 30]])  # plain, on halves, partly outside
    indices = noise(grad.shape, torch.uint8).int() // 8 - 1
    per_channel, shared = x.new_tensor([0.5, 1, 2]), x.new_tensor([0.25])
    corners = (noise((12, 2, 2), torch.float16) * 8).float().sort(1).values.flatten(1)
    value, weights = noise((2, 15, 2, 3), torch.float16).float(), noise((2, 4, 2, 3))
    attention = value, [3, 4, 1, 3], noise((2, 4, 2, 3, 2)) * 0.6 + 0.5, weights, [2, 1]  # some lie outside

    yield "", ops.roi_pool, x, rois, 0.5, 2, 3
    yield "", ops.roi_pool_with_indices, x, rois, 0.5, 2, 3
    yield "", ops._roi_pool_backward, grad, rois, indices, 2, 6, 8
    yield "", ops._roi_pool_gather, x, rois, indices
    yield "", ops.roi_align, x, rois, 0.5, 2, 3, 2, False
    yield "adaptive", ops.roi_align, x, rois, 0.5, 2, 3, -1, True
    yield "", ops._roi_align_backward, grad, rois, 0.5, 2, 6, 8, 2, True
    yield "", ops.nms, corners, noise([12]), 0.25
    yield "", ops.batched_nms, corners, noise([12]), noise([12], torch.uint8).long() % 3, 0.25
    yield "nearest", ops.resample, x, [2.0, 2.0]
    yield "cropped", ops.resample, x, [0.7, 2.0, 1.3], "linear", [2, 9, 5], "asymmetric"
    yield "linear", ops.resample, x, None, "linear", [9, 5], "half_pixel"
    yield "align_corners", ops.resample, x, None, "linear", [9, 5], "align_corners"
    yield "cubic", ops.resample, x, [1.5, 0.7], "cubic"
    yield "area", ops.resample, x, None, "area", [4, 11]
    yield "linear-antialias", ops.resample, x, None, "linear-antialias", [4, 3]
    yield "cubic-antialias", ops.resample, x, None, "cubic-antialias", [4, 3]
    yield "", ops._resample_backward, x, None, "linear", [5, 7], "half_pixel"
    yield "", ops.value_scale_2d, x, 0.3, [1.0, 2.0, 3.0]
    yield "", ops.value_scale_2d_tensor, x, per_channel, shared
    yield "", ops._normalize, x, shared, per_channel
    yield "", ops.deformable_attention, *attention
    yield "", ops._deformable_attention_backward, noise((2, 4, 6), torch.float16).float(), *attention


def samples() -> list[Sample]:
    return [
        Sample(f"{op.__name__} {form}".strip(), op.default, x, tuple(rest), _ALSO_DIFFERENTIABLE.get(op, ()))
        for form, op, x, *rest in _calls()
    ]

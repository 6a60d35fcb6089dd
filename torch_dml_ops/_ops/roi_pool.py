"""dml::roi_pool, dml::roi_pool_with_indices, and the scatter and gather that are their derivatives."""

from typing import Any

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .boxes import as_pair, check_bins, check_tensors, features_shape, for_backend, numbered, on_channels
from .operator import Linear, Operator, check_tensor


def _check(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> None:
    check_tensors("roi_pool", "input", input, rois)
    check_bins("roi_pool", scale, height, width)


def _check_indices(tensor: Tensor, name: str, rois: Tensor, indices: Tensor) -> None:
    check_tensors("roi_pool", name, tensor, rois)
    check_tensor("roi_pool", "indices", indices, (torch.int32,))
    if indices.device != tensor.device:
        raise ValueError(f"dml::roi_pool: indices is on {indices.device}, but {name} is on {tensor.device}")
    if indices.dim() != 4 or indices.shape[0] != rois.shape[0] or indices.shape[1] != tensor.shape[1]:
        raise ValueError(
            f"dml::roi_pool: indices has shape {list(indices.shape)}, but rois has {rois.shape[0]} rows"
            f" and {name} has {tensor.shape[1]} channels"
        )


def _pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool) -> Any:
    _check(input, rois, scale, height, width)
    rois = for_backend("roi_pool", rois, input, input.shape, scale)
    return backend(input).roi_pool(input, rois, scale, height, width, with_indices)


class _RoiPool(Operator):
    schema = (
        "roi_pool(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width) -> Tensor"
    )
    on_batch = classmethod(on_channels)

    @staticmethod
    def run(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Tensor:
        return _pool(input, rois, scale, height, width, False)[0]

    @staticmethod
    def fake(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Tensor:
        _check(input, rois, scale, height, width)
        return input.new_empty((rois.shape[0], input.shape[1], height, width))

    @classmethod
    def differentiate(cls, *args: Any) -> Tensor:
        return _RoiPoolWithIndices.op(*args)[0]


class _RoiPoolWithIndices(Operator):
    schema = _RoiPool.schema.replace("roi_pool", "roi_pool_with_indices").replace("-> Tensor", "-> (Tensor, Tensor)")
    on_batch = classmethod(on_channels)

    @staticmethod
    def run(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
        return _pool(input, rois, scale, height, width, True)

    @staticmethod
    def fake(*args: Any) -> tuple[Tensor, Tensor]:
        output = _RoiPool.fake(*args)
        return output, torch.empty_like(output, dtype=torch.int32)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)  # or every backward would first fill a gradient for the indices
        _save(ctx, args[0], args[1], output[1])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _RoiPoolGather.backward(ctx, grads[0])[0] if grads[0] is not None else None, None, None, None, None

    @classmethod
    def tangent(cls, ctx: Any, saved: list[Tensor], *tangents: Any) -> tuple[Tensor, None]:
        rois, indices = saved
        if tangents[0] is None:  # only the boxes have one
            return torch.zeros_like(indices, dtype=ctx.dtype), None
        return _RoiPoolGather.op(tangents[0], rois, indices), None


def _on_indexed_channels(operator: Any, batch: Tensor, rois: Tensor, indices: Tensor, *sizes: int) -> Tensor:
    return on_channels(operator, batch, rois, indices.repeat(1, len(batch), 1, 1), *sizes)


class _RoiPoolBackward(Linear):
    schema = (
        "_roi_pool_backward(Tensor grad, Tensor rois, Tensor indices, SymInt images, SymInt height, SymInt width)"
        " -> Tensor"
    )
    on_batch = classmethod(_on_indexed_channels)

    @staticmethod
    def _shape(grad: Tensor, rois: Tensor, indices: Tensor, images: int, height: int, width: int) -> tuple[int, ...]:
        _check_indices(grad, "grad", rois, indices)
        if grad.shape != indices.shape:
            raise ValueError(f"dml::roi_pool: grad has shape {list(grad.shape)}, but indices {list(indices.shape)}")
        return features_shape("roi_pool", grad, images, height, width)

    @staticmethod
    def run(grad: Tensor, rois: Tensor, indices: Tensor, *sizes: int) -> Tensor:
        shape = _RoiPoolBackward._shape(grad, rois, indices, *sizes)
        return backend(grad).roi_pool_backward(grad, for_backend("roi_pool", rois, grad, shape, 0.0), indices, shape)

    @staticmethod
    def fake(grad: Tensor, *args: Any) -> Tensor:
        return grad.new_empty(_RoiPoolBackward._shape(grad, *args))

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, *args[:3])
        ctx.constants = args[3:]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _RoiPoolGather.op(grads[0], *ctx.saved_tensors), None, None, None, None, None


class _RoiPoolGather(Linear):
    schema = "_roi_pool_gather(Tensor input, Tensor rois, Tensor indices) -> Tensor"
    on_batch = classmethod(_on_indexed_channels)

    @staticmethod
    def run(input: Tensor, rois: Tensor, indices: Tensor) -> Tensor:
        _check_indices(input, "input", rois, indices)
        return backend(input).roi_pool_gather(input, for_backend("roi_pool", rois, input, input.shape, 0.0), indices)

    @staticmethod
    def fake(input: Tensor, rois: Tensor, indices: Tensor) -> Tensor:
        _check_indices(input, "input", rois, indices)
        return input.new_empty(indices.shape)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, *args)
        ctx.constants = ()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        images, _, height, width = ctx.shape
        return _RoiPoolBackward.op(grads[0], *ctx.saved_tensors, images, height, width), None, None


def _save(ctx: Any, input: Tensor, rois: Tensor, indices: Tensor) -> None:
    ctx.shape, ctx.dtype = input.shape, input.dtype
    ctx.save_for_backward(rois, indices)
    ctx.save_for_forward(rois, indices)


def roi_pool(
    input: Tensor, boxes: Tensor | list[Tensor], output_size: BroadcastingList2[int], spatial_scale: float = 1.0
) -> Tensor:
    """Max-pool each box into a grid of bins, as torchvision.ops.roi_pool does.

    Args:
        input: Floating-point features, [N, C, H, W].
        boxes: [K, 5] rows of (batch index, x1, y1, x2, y2), or a list of one [L, 4] tensor per image.
        output_size: The number of bins, as an int or (height, width).
        spatial_scale: What takes the boxes' coordinates to cells of `input`.

    Returns:
        [K, C, height, width], contiguous.

    Raises:
        ValueError: For a wrong shape or size, or a bad box on the CPU. On a GPU a bad box gives NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> ramp = torch.arange(8.0).view(1, 1, 1, 8)
        >>> roi_pool(ramp, [torch.tensor([[0.0, 0, 7, 0]])], (1, 2)).flatten().tolist()
        [3.0, 7.0]
    """
    if has_torch_function_variadic(input, boxes):
        return handle_torch_function(roi_pool, (input, boxes), input, boxes, output_size, spatial_scale)
    size = as_pair("roi_pool", output_size)
    rois = boxes if isinstance(boxes, Tensor) else numbered("roi_pool", boxes)
    return torch.ops.dml.roi_pool(input, rois, spatial_scale, size[0], size[1])


class RoIPool(torch.nn.Module):
    """`roi_pool` as a module: a drop-in for torchvision.ops.RoIPool, with that function's arguments and errors.

    Example:
        >>> RoIPool(7, 1 / 16)(torch.rand(2, 8, 38, 63), torch.tensor([[1.0, 40, 30, 400, 300]])).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(self, output_size: BroadcastingList2[int], spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, float(self.spatial_scale))

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"

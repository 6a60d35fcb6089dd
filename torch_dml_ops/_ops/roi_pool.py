"""dml::roi_pool, dml::roi_pool_with_indices, and the scatter and gather that are their derivatives."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .._layout import compute_dtype
from .._planning.boxes import check_boxes
from .operator import FLOATS, Linear, Operator, check_companion, check_tensor

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_MOST_BINS = 2**16  # a side
_MOST_CELLS = 2**31 - 1  # a plane: indices are int32


def _check_tensors(input: Tensor, rois: Tensor, name: str = "input") -> None:
    check_tensor("roi_pool", name, input, FLOATS)
    check_companion("roi_pool", "rois", rois, input)
    if input.dim() != 4:
        raise ValueError(f"dml::roi_pool: {name} must have 4 dimensions (N, C, H, W), not shape {list(input.shape)}")
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(
            f"dml::roi_pool: rois has shape {list(rois.shape)}. Pass a [K, 5] tensor of (batch index, x1, y1, x2, y2),"
            " or give roi_pool() a list of one [L, 4] tensor per image"
        )


def _check(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> None:
    _check_tensors(input, rois)
    if not abs(scale) <= _LARGEST_FLOAT:
        raise ValueError(f"dml::roi_pool: spatial_scale must be finite in float32, not {scale}")
    if not (1 <= height <= _MOST_BINS and 1 <= width <= _MOST_BINS):
        raise ValueError(f"dml::roi_pool: each side of output_size must be 1 to {_MOST_BINS}, not {(height, width)}")


def _check_indices(tensor: Tensor, name: str, rois: Tensor, indices: Tensor) -> None:
    _check_tensors(tensor, rois, name)
    check_tensor("roi_pool", "indices", indices, (torch.int32,))
    if indices.device != tensor.device:
        raise ValueError(f"dml::roi_pool: indices is on {indices.device}, but {name} is on {tensor.device}")
    if indices.dim() != 4 or indices.shape[0] != rois.shape[0] or indices.shape[1] != tensor.shape[1]:
        raise ValueError(
            f"dml::roi_pool: indices has shape {list(indices.shape)}, but rois has {rois.shape[0]} rows"
            f" and {name} has {tensor.shape[1]} channels"
        )


def _geometry(rois: Tensor, features: Tensor, height: int, width: int) -> Tensor:
    """The boxes as every backend takes them, for a feature map of this size."""
    if max(height, width, height * width) > _MOST_CELLS:
        raise ValueError(f"dml::roi_pool: a plane of input may have {_MOST_CELLS} cells, not {height} x {width}")
    dtype = compute_dtype(features.dtype)
    return (rois if rois.dtype is dtype else rois.to(dtype)).contiguous()


def _pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool) -> Any:
    _check(input, rois, scale, height, width)
    images, _, rows, columns = input.shape
    rois = _geometry(rois, input, rows, columns)
    if not input.is_cpu and rois.is_cpu:
        check_boxes("roi_pool", rois, images, scale)
    return backend(input).roi_pool(input, rois, scale, height, width, with_indices)


class _Pool(Operator):
    schema = (
        "roi_pool(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width) -> Tensor"
    )

    @staticmethod
    def run(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Tensor:
        return _pool(input, rois, scale, height, width, False)[0]

    @staticmethod
    def fake(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Tensor:
        _check(input, rois, scale, height, width)
        return input.new_empty((rois.shape[0], input.shape[1], height, width))

    @classmethod
    def differentiate(cls, *args: Any) -> Tensor:
        return _PoolWithIndices.op(*args)[0]


class _PoolWithIndices(Operator):
    schema = _Pool.schema.replace("roi_pool", "roi_pool_with_indices").replace("-> Tensor", "-> (Tensor, Tensor)")

    @staticmethod
    def run(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
        return _pool(input, rois, scale, height, width, True)

    @staticmethod
    def fake(*args: Any) -> tuple[Tensor, Tensor]:
        output = _Pool.fake(*args)
        return output, torch.empty_like(output, dtype=torch.int32)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)  # or every backward would first fill a gradient for the indices
        _save(ctx, args[0], args[1], output[1])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _Gather.backward(ctx, grads[0])[0] if grads[0] is not None else None, None, None, None, None

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> tuple[Tensor, None]:
        rois, indices = ctx.saved_tensors
        if tangents[0] is None:  # only the boxes have one
            return torch.zeros_like(indices, dtype=ctx.dtype), None
        return _Gather.op(tangents[0], rois, indices), None

    @classmethod
    def on_batch(cls, batch: Tensor, *args: Any) -> tuple[Tensor, ...]:
        return tuple(_from_channels(result, batch) for result in cls.op(_to_channels(batch), *args))


class _Scatter(Linear):
    schema = (
        "_roi_pool_backward(Tensor grad, Tensor rois, Tensor indices, SymInt images, SymInt height, SymInt width)"
        " -> Tensor"
    )

    @staticmethod
    def _shape(grad: Tensor, rois: Tensor, indices: Tensor, images: int, height: int, width: int) -> tuple[int, ...]:
        _check_indices(grad, "grad", rois, indices)
        if grad.shape != indices.shape:
            raise ValueError(f"dml::roi_pool: grad has shape {list(grad.shape)}, but indices {list(indices.shape)}")
        if images < 0 or height < 0 or width < 0:
            raise ValueError(f"dml::roi_pool: images, height and width cannot be negative: {images, height, width}")
        return images, grad.shape[1], height, width

    @staticmethod
    def run(grad: Tensor, rois: Tensor, indices: Tensor, *sizes: int) -> Tensor:
        shape = _Scatter._shape(grad, rois, indices, *sizes)
        return backend(grad).roi_pool_backward(grad, _geometry(rois, grad, *shape[2:]), indices, shape)

    @staticmethod
    def fake(grad: Tensor, *args: Any) -> Tensor:
        return grad.new_empty(_Scatter._shape(grad, *args))

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
        _save(ctx, *args[:3])
        ctx.constants = args[3:]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _Gather.op(grads[0], *ctx.saved_tensors), None, None, None, None, None

    @classmethod
    def on_batch(cls, batch: Tensor, *args: Any) -> Tensor:
        rois, indices, *sizes = args
        return _from_channels(cls.op(_to_channels(batch), rois, indices.repeat(1, len(batch), 1, 1), *sizes), batch)


class _Gather(Linear):
    schema = "_roi_pool_gather(Tensor input, Tensor rois, Tensor indices) -> Tensor"

    @staticmethod
    def run(input: Tensor, rois: Tensor, indices: Tensor) -> Tensor:
        _check_indices(input, "input", rois, indices)
        return backend(input).roi_pool_gather(input, _geometry(rois, input, *input.shape[2:]), indices)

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
        return _Scatter.op(grads[0], *ctx.saved_tensors, images, height, width), None, None

    @classmethod
    def on_batch(cls, batch: Tensor, *args: Any) -> Tensor:
        rois, indices = args
        return _from_channels(cls.op(_to_channels(batch), rois, indices.repeat(1, len(batch), 1, 1)), batch)


def _save(ctx: Any, input: Tensor, rois: Tensor, indices: Tensor) -> None:
    ctx.shape, ctx.dtype = input.shape, input.dtype
    ctx.save_for_backward(rois, indices)
    ctx.save_for_forward(rois, indices)


def _to_channels(batch: Tensor) -> Tensor:
    return batch.transpose(0, 1).flatten(1, 2)


def _from_channels(result: Tensor, batch: Tensor) -> Tensor:
    return result.unflatten(1, (batch.shape[0], batch.shape[2])).transpose(0, 1)


def _number_boxes(boxes: list[Tensor]) -> Tensor:
    """One [K, 5] tensor from each image's [L, 4]."""
    if len(boxes) == 0:
        raise ValueError("dml::roi_pool: boxes is an empty list; for no boxes pass a [0, 5] tensor")
    rows = []
    for image, corners in enumerate(boxes):
        if not isinstance(corners, Tensor):
            raise TypeError(f"dml::roi_pool: boxes[{image}] must be a tensor, unless boxes itself is one")
        if corners.dim() != 2 or corners.size(1) != 4:
            raise ValueError(f"dml::roi_pool: boxes[{image}] must have shape [L, 4], not {list(corners.shape)}")
        exact = corners if corners.dtype == torch.float64 else corners.float()  # a half would round the index
        if corners.device.type != "privateuseone" or corners.size(0) > 0:  # torch-directml cannot cat an empty part
            rows.append(torch.cat([exact.new_full((exact.size(0), 1), image), exact], 1))
    return torch.cat(rows) if len(rows) > 0 else boxes[0].new_empty((0, 5))


def roi_pool(
    input: Tensor, boxes: Tensor | list[Tensor], output_size: BroadcastingList2[int], spatial_scale: float = 1.0
) -> Tensor:
    """Max-pool each box of `input` [N, C, H, W] to `output_size`, as torchvision.ops.roi_pool does.

    `boxes` is a [K, 5] tensor of (batch index, x1, y1, x2, y2), or a list of one [L, 4] tensor per image.
    `spatial_scale` takes their coordinates to cells of `input`.
    """
    if has_torch_function_variadic(input, boxes):
        return handle_torch_function(roi_pool, (input, boxes), input, boxes, output_size, spatial_scale)
    size: list[int] = output_size  # TorchScript has made a pair of it
    if not torch.jit.is_scripting():
        size = list(output_size) if isinstance(output_size, (list, tuple, np.ndarray)) else [output_size] * 2
    if len(size) != 2:
        raise ValueError(f"dml::roi_pool: output_size must be an int or (height, width), not {output_size}")
    rois = boxes if isinstance(boxes, Tensor) else _number_boxes(boxes)
    return torch.ops.dml.roi_pool(input, rois, spatial_scale, size[0], size[1])


class RoIPool(torch.nn.Module):
    """`roi_pool` as a module: a drop-in for torchvision.ops.RoIPool."""

    def __init__(self, output_size: BroadcastingList2[int], spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, float(self.spatial_scale))

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"

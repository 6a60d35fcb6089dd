"""dml::roi_align, and its adjoint."""

from typing import Any

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .boxes import as_pair, check_bins, check_tensors, features_shape, for_backend, numbered, on_channels
from .operator import Linear

_MOST_SAMPLES = 1024  # a bin's side


def check_ratio(op: str, ratio: int) -> None:
    if ratio > _MOST_SAMPLES:
        raise ValueError(f"dml::{op}: sampling_ratio may be at most {_MOST_SAMPLES}, not {ratio}")


def _check(name: str, tensor: Tensor, rois: Tensor, ratio: int) -> None:
    check_tensors("roi_align", name, tensor, rois)
    check_ratio("roi_align", ratio)


class _RoiAlign(Linear):
    schema = (
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width,"
        " int sampling_ratio, bool aligned) -> Tensor"
    )
    on_batch = classmethod(on_channels)

    @staticmethod
    def run(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
        _check("input", input, rois, ratio)
        check_bins("roi_align", scale, height, width)
        rois = for_backend("roi_align", rois, input, input.shape, scale)
        return backend(input).roi_align(input, rois, scale, height, width, max(ratio, 0), aligned)

    @staticmethod
    def fake(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
        _check("input", input, rois, ratio)
        check_bins("roi_align", scale, height, width)
        return input.new_empty((rois.shape[0], input.shape[1], height, width))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape, ctx.constants = inputs[0].shape, inputs[2:]
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (images, _, height, width), (scale, _, _, ratio, aligned) = ctx.shape, ctx.constants
        return _RoiAlignBackward.op(grads[0], *ctx.saved_tensors, scale, images, height, width, ratio, aligned), *[
            None
        ] * 6


class _RoiAlignBackward(Linear):
    schema = (
        "_roi_align_backward(Tensor grad, Tensor rois, float spatial_scale, SymInt images, SymInt height, SymInt width,"
        " int sampling_ratio, bool aligned) -> Tensor"
    )
    on_batch = classmethod(on_channels)
    setup_context = staticmethod(_RoiAlign.setup_context)

    @staticmethod
    def _shape(
        grad: Tensor, rois: Tensor, scale: float, images: int, height: int, width: int, ratio: int, aligned: bool
    ) -> tuple[int, ...]:
        _check("grad", grad, rois, ratio)
        check_bins("roi_align", scale, *grad.shape[2:])
        if grad.shape[0] != rois.shape[0]:
            raise ValueError(f"dml::roi_align: grad has shape {list(grad.shape)}, but rois has {rois.shape[0]} rows")
        return features_shape("roi_align", grad, images, height, width)

    @staticmethod
    def run(grad: Tensor, rois: Tensor, scale: float, *args: Any) -> Tensor:
        shape, (ratio, aligned) = _RoiAlignBackward._shape(grad, rois, scale, *args), args[-2:]
        rois = for_backend("roi_align", rois, grad, shape, scale)
        return backend(grad).roi_align_backward(grad, rois, scale, shape, max(ratio, 0), aligned)

    @staticmethod
    def fake(grad: Tensor, *args: Any) -> Tensor:
        return grad.new_empty(_RoiAlignBackward._shape(grad, *args))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        scale, *_, ratio, aligned = ctx.constants
        return _RoiAlign.op(grads[0], *ctx.saved_tensors, scale, *ctx.shape[2:], ratio, aligned), *[None] * 7


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Average bilinear samples of each box into a grid of bins, as torchvision.ops.roi_align does.

    Args:
        input: Floating-point features, [N, C, H, W].
        boxes: [K, 5] rows of (batch index, x1, y1, x2, y2), or a list of one [L, 4] tensor per image.
        output_size: The number of bins, as an int or (height, width).
        spatial_scale: What takes the boxes' coordinates to cells of `input`.
        sampling_ratio: Samples along each side of a bin, up to 1,024. 0 or less takes about one for each cell.
        aligned: Whether a cell's centre lies at 0.5, as in detectron2, and not at 0.

    Returns:
        [K, C, height, width], contiguous.

    Raises:
        ValueError: For a wrong shape or size, or a bad box on the CPU. On a GPU a bad box gives NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> ramp = torch.arange(8.0).view(1, 1, 1, 8)
        >>> roi_align(ramp, [torch.tensor([[2.0, 0, 6, 1]])], (1, 2), sampling_ratio=2).flatten().tolist()
        [3.0, 5.0]
    """
    if has_torch_function_variadic(input, boxes):
        return handle_torch_function(
            roi_align, (input, boxes), input, boxes, output_size, spatial_scale, sampling_ratio, aligned
        )
    size = as_pair("roi_align", output_size)
    rois = boxes if isinstance(boxes, Tensor) else numbered("roi_align", boxes)
    return torch.ops.dml.roi_align(input, rois, spatial_scale, size[0], size[1], sampling_ratio, aligned)


class RoIAlign(torch.nn.Module):
    """`roi_align` as a module: a drop-in for torchvision.ops.RoIAlign, with that function's arguments and errors.

    Example:
        >>> RoIAlign(7, 1 / 16, 2)(torch.rand(2, 8, 38, 63), torch.tensor([[1.0, 40, 30, 400, 300]])).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self, output_size: BroadcastingList2[int], spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, float(self.spatial_scale), self.sampling_ratio, self.aligned)

    def extra_repr(self) -> str:
        names = "output_size", "spatial_scale", "sampling_ratio", "aligned"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

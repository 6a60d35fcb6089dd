"""torchvision's operators in terms of ours, for patch()."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _profiler

from .._ops.boxes import check_tensors
from .deform_conv2d import deform_conv2d, deform_conv2d_backward


# torchvision's kernels raise RuntimeError for a bad argument, so their callers catch that.
class _BadValue(ValueError, RuntimeError):
    pass


class _BadType(TypeError, RuntimeError):
    pass


def _with_runtime_errors(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return kernel(*args)
        except (ValueError, TypeError) as error:
            kind = _BadValue if isinstance(error, ValueError) else _BadType
            raise kind(*error.args).with_traceback(error.__traceback__) from None

    return call


def _without_bins(op: str, input: Tensor, rois: Tensor, height: int, width: int) -> Tensor:
    """torchvision allows an output size of 0."""
    check_tensors(op, "input", input, rois)
    return input.new_empty((len(rois), input.shape[1], height, width))


def _roi_pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
    if height and width:
        return torch.ops.dml.roi_pool_with_indices(input, rois, scale, height, width)
    output = _without_bins("roi_pool", input, rois, height, width)
    return output, output.new_empty(output.shape, dtype=torch.int32)


def _roi_pool_backward(grad: Tensor, rois: Tensor, indices: Tensor, *sizes: Any) -> Tensor:
    images, _, height, width = sizes[-4:]
    return torch.ops.dml._roi_pool_backward(grad, rois, indices, images, height, width)


def _roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, *sampling: Any) -> Tensor:
    if height and width:
        return torch.ops.dml.roi_align(input, rois, scale, height, width, *sampling)
    return _without_bins("roi_align", input, rois, height, width)


def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, *rest: Any) -> Tensor:
    _, _, images, channels, height, width, ratio, aligned = rest
    if grad.numel():
        return torch.ops.dml._roi_align_backward(grad, rois, scale, images, height, width, ratio, aligned)
    return grad.new_zeros((images, channels, height, width))


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if boxes.itemsize == 2:
        frames = _profiler.symbolize_tracebacks([_profiler.gather_traceback(python=False, script=True, cpp=False)])[0]
        if any("batched_nms" in frame["name"] for frame in frames):
            raise TypeError("batched_nms was scripted before patch(), and has rounded 16-bit boxes: pass float32 ones")
    return torch.ops.dml.nms(boxes, scores, threshold)


KERNELS: dict[str, Callable[..., Any]] = {
    "torchvision::roi_pool": _with_runtime_errors(_roi_pool),
    "torchvision::_roi_pool_backward": _with_runtime_errors(_roi_pool_backward),
    "torchvision::roi_align": _with_runtime_errors(_roi_align),
    "torchvision::_roi_align_backward": _with_runtime_errors(_roi_align_backward),
    "torchvision::nms": _with_runtime_errors(_nms),
    "torchvision::deform_conv2d": _with_runtime_errors(deform_conv2d),
    "torchvision::_deform_conv2d_backward": _with_runtime_errors(deform_conv2d_backward),
}


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype == torch.float16 or values.dtype == torch.bfloat16 else values


@cache
def widen_batched_nms() -> None:
    """batched_nms moves each class's boxes aside in their own dtype, which in 16 bits rounds them to other boxes.

    This is for good, because DirectML keeps our nms, which takes 16 bits, after undo().
    """
    from torchvision.ops import boxes as module

    by_offsets = module._batched_nms_coordinate_trick

    def in_float32(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        return by_offsets(_widened(boxes), _widened(scores), idxs, iou_threshold)

    module._batched_nms_coordinate_trick = in_float32

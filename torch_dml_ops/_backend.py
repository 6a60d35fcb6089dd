"""What a backend provides, and which one serves a tensor. Its arguments have been checked."""

from typing import Protocol

from torch import Tensor

from . import _cpu, _directml, _portable
from ._planning.deformable import Levels
from ._planning.sampling import Axis, Rule


class Backend(Protocol):
    """`rois` is a contiguous [K, 5] tensor in the dtype of the sums, and `shape` is the features'."""

    def roi_pool(
        self, input: Tensor, rois: Tensor, scale: float, height: int, width: int, with_indices: bool, /
    ) -> tuple[Tensor, Tensor | None]: ...

    def roi_pool_backward(self, grad: Tensor, rois: Tensor, indices: Tensor, shape: tuple[int, ...], /) -> Tensor: ...

    def roi_pool_gather(self, input: Tensor, rois: Tensor, indices: Tensor, /) -> Tensor: ...

    def roi_align(
        self, input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool, /
    ) -> Tensor:
        """A `ratio` of 0 is adaptive."""

    def roi_align_backward(
        self, grad: Tensor, rois: Tensor, scale: float, shape: tuple[int, ...], ratio: int, aligned: bool, /
    ) -> Tensor: ...

    def deformable_attention(self, value: Tensor, locations: Tensor, weights: Tensor, levels: Levels, /) -> Tensor:
        """None of the tensors is empty, and each may have any float dtype."""

    def deformable_attention_backward(
        self, grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, levels: Levels, /
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def nms(self, boxes: Tensor, scores: Tensor, threshold: float, /) -> Tensor: ...

    def resample(self, input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool, /) -> Tensor: ...

    def value_scale_2d(
        self, input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float], inverse: bool, /
    ) -> Tensor:
        """input * scale + bias, or its inverse, (input - bias) / scale."""


def backend(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return _cpu
    if _directml.owns(tensor):
        return _directml
    return _portable

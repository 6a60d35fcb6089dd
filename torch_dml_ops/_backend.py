"""What a backend provides, and which one serves a tensor. Its arguments have been checked."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as _modes
from torch.utils._pytree import tree_map_only

from . import _cpu, _directml, _portable
from ._directml.runtime import memory
from ._directml.runtime.fallback import Unsupported, warn_once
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

    def nms(self, boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None, /) -> Tensor: ...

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


def is_eager(tensors: Iterable[Tensor]) -> bool:
    """Whether the tensors have values, and none of torch's tools is recording what becomes of them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    if forward_ad._current_level >= 0 or not all(getattr(mode, "only_watches", False) for mode in _modes()):
        return False
    return not any(each.is_meta or torch._C._dispatch_keys(each).has(torch._C.DispatchKey.Python) for each in tensors)


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def fused(name: str, device: torch.device, call: Callable[[Any], Any]) -> Any:
    """call(backend), for the CPU and DirectML. They have kernels for functions that are defined as compositions.

    None means that the composition must serve.
    """
    if device.type == "cpu":
        return call(_cpu) if hasattr(_cpu, name) else None
    try:
        return call(_directml) if device.type == "privateuseone" and "torch_directml" in sys.modules else None
    except Unsupported as error:
        warn_once(f"{name} is built from other operators, which is slower: {error}")
        return None


def composed(name: str, definition: Callable[..., Tensor], first: Tensor, *args: Any) -> Tensor:
    """definition(first, *args). It calls torch's own operators, which only patch() makes right on DirectML."""
    if first.device.type != "privateuseone" or not _directml.owns(first) or memory.has_true_views:
        return definition(first, *args)
    warn_once(f"{name} goes through the CPU, which is slow: this call needs torch's own operators, and so patch()")
    return definition(first.cpu(), *tree_map_only(Tensor, Tensor.cpu, args)).to(first.device)

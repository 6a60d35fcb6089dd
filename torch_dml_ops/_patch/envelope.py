"""The calls for which a kernel of torch-directml's has been tried, and found right."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._directml.runtime import memory
from .._directml.runtime.route import MOST_ELEMENTS
from .call import Call, outs, written
from .tensors import extent, lie_alike

FLOATS, FLOAT32 = (torch.float32, torch.float16), (torch.float32,)
MOST_AXES = 8  # with more, even an allocation of torch-directml's can overrun the stack
MOST_TYPED = 2**27  # in a typed view, through which torch-directml's kernels may read a tensor


def _has_gaps(tensor: Tensor) -> bool:
    """Or elements that share a place."""
    return bool(torch._debug_has_internal_overlap(tensor))


@dataclass(frozen=True)
class Envelope:
    """Besides what the fields say, all tensors are on one adapter, have elements, and are aligned and contiguous.
    None that is written is a part of another.

    The guard remembers each verdict by the arguments' numbers, dtypes, shapes, strides, alignment and overlap. So a
    verdict must rest on nothing else, but for the default dtype and the deterministic settings.
    """

    dtypes: Collection[torch.dtype] = FLOAT32  # the tensors have the same one of these
    other_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # but for these arguments
    axes: range = range(6)
    strided: Collection[str] = ()  # the arguments that may have any strides
    on_host: bool = False  # whether tensors may be on the CPU
    in_place: bool = False  # whether `out` may be an input
    shape: Callable[[Call], Sequence[int] | None] | None = None  # of `out`; None if the inputs do not fit
    when: Callable[[Call], object] | None = None  # its docstring says what else must hold

    def refusal(self, call: Call, with_outs: bool = True) -> str | None:
        """Why the call is outside, if it is."""
        tensors = [(name, each) for name, each in call.tensors() if with_outs or name not in outs(call.op)]
        devices = {each.device for _, each in tensors if not (self.on_host and each.is_cpu)}
        if len(devices) > 1 or torch.device("cpu") in devices or self._has_stray_number(call):
            return "its operands are on different devices"
        dtypes = {each.dtype for name, each in tensors if name not in self.other_dtypes}
        if len(dtypes) > 1 or any(each.dtype is not self.other_dtypes.get(name, each.dtype) for name, each in tensors):
            return "torch-directml is not trusted with this mix of dtypes"
        if not dtypes.issubset(self.dtypes):
            return f"torch-directml is not trusted with {dtypes.pop()} here"
        for name, tensor in tensors:
            if reason := self._refusal_of(call, name, tensor):
                return reason
        if self.shape and outs(call.op):
            shape = self.shape(call)
            if shape is None or any(each.shape != shape for name, each in tensors if name in outs(call.op)):
                return "the shapes do not fit"
        if self.when and not self.when(call):
            return f"torch-directml is trusted only with {(self.when.__doc__ or '').rstrip('.')}"
        return "`out` overlaps an input" if self._overlaps(call, tensors) else None

    def _has_stray_number(self, call: Call) -> bool:
        return any(
            isinstance(value := call.arguments[each.name], complex)
            or (isinstance(value, (int, float)) and str(each.type) == "Tensor")
            for each in call.op._schema.arguments
        )

    def _refusal_of(self, call: Call, name: str, tensor: Tensor) -> str | None:
        if tensor.dim() not in self.axes:
            return f"torch-directml is trusted only with {self.axes[0]} to {self.axes[-1]} axes here"
        if not tensor.numel():
            return "a tensor has no elements"
        is_transfer = self.on_host and any(each.is_cpu for _, each in call.tensors())
        start, end = extent(tensor)
        if max(tensor.numel(), (end - start) // tensor.itemsize) > (MOST_ELEMENTS if is_transfer else MOST_TYPED):
            return "a tensor has over 2^27 elements"
        if name not in self.strided and not tensor.is_contiguous():
            return "a tensor is not contiguous"
        if not tensor.is_cpu and not memory.is_aligned(tensor):
            return "a view is not aligned"
        if name in written(call.op) and not tensor.is_cpu and (memory.is_partial(tensor) or _has_gaps(tensor)):
            return "it would write to a part of a tensor"
        return None

    def _overlaps(self, call: Call, tensors: list[tuple[str, Tensor]]) -> bool:
        return any(
            memory.allocation(target) == memory.allocation(each) and not (self.in_place and lie_alike(target, each))
            for target_name, target in tensors
            if target_name in written(call.op) and not target.is_cpu
            for name, each in tensors
            if name != target_name and not each.is_cpu
        )

"""dml::resample, and its adjoint."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._backend import backend
from .._planning.sampling import COORDINATES, MODES, Axis, Rule, output_shape
from .operator import FLOATS, FLOATS_AND_UINT8, LIBRARY, REALS, Linear, check_tensor

LONGEST_AXIS = 2**24  # past it, float32 cannot name every cell
_RULES = {(mode, coordinates): Rule(mode, coordinates) for mode in MODES for coordinates in COORDINATES}


def rule_of(mode: str, coordinates: str) -> Rule:
    if rule := _RULES.get((mode, coordinates)):
        return rule
    if mode not in MODES:
        raise ValueError(f"dml::resample: mode must be one of {list(MODES)}, not {mode!r}")
    raise ValueError(f"dml::resample: coordinates must be one of {list(COORDINATES)}, not {coordinates!r}")


def axes_of(shape: Sequence[Any], scales: Sequence[float] | None, size: Sequence[Any] | None) -> tuple[Axis, ...]:
    """The last axes of an input of this shape, which may be symbolic."""
    if scales is not None and size is not None and len(scales) != len(size):
        raise ValueError(f"dml::resample: scales covers {len(scales)} axes, but size covers {len(size)}")
    count, most = len(scales or size or ()), min(len(shape), 4)
    if not 1 <= count <= most:
        raise ValueError(f"dml::resample: scales or size must cover the last 1 to {most} axes of input, not {count}")
    axes = []
    for i, dim in enumerate(range(len(shape) - count, len(shape))):
        cells, scale = shape[dim], scales[i] if scales else 0.0
        if scales and not 0 < scale < math.inf:
            raise ValueError(f"dml::resample: the scale of axis {dim} must be positive and finite, not {scale}")
        samples = size[i] if size else cells * int(scale) if scale.is_integer() else torch.sym_int(cells * scale)
        # Comparing a symbolic size would put a guard on it; the real call checks it.
        if isinstance(cells, int) and isinstance(samples, int):
            if min(cells, samples) < 1 and (cells or samples):
                raise ValueError(f"dml::resample: axis {dim} cannot be empty, but would go from {cells} to {samples}")
            if max(cells, samples) > LONGEST_AXIS:
                raise ValueError(f"dml::resample: axis {dim} would go from {cells} to {samples}; the limit is 2^24")
        axes.append(Axis(cells, samples, scale))
    return tuple(axes)


_cached_axes_of = lru_cache(maxsize=256)(axes_of)


def _axes(input: Tensor, scales: list[float] | None, size: list[int] | None) -> tuple[Axis, ...]:
    if type(input) is not Tensor:  # a fake tensor's sizes may be symbolic, which cannot be hashed
        return axes_of(input.shape, scales, size)
    return _cached_axes_of(
        input.shape, None if scales is None else tuple(scales), None if size is None else tuple(size)
    )


def _empty_output(input: Tensor, axes: tuple[Axis, ...], rule: Rule, adjoint: bool) -> Tensor:
    shape = output_shape(input.shape, axes, adjoint)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=suggest_memory_format(input))


class _Resample(Linear):
    schema = (
        'resample(Tensor input, float[]? scales=None, str mode="nearest", SymInt[]? size=None,'
        ' str coordinates="half_pixel") -> Tensor'
    )

    @staticmethod
    def plan(
        input: Tensor,
        scales: list[float] | None = None,
        mode: str = "nearest",
        size: list[int] | None = None,
        coordinates: str = "half_pixel",
    ) -> tuple[tuple[Axis, ...], Rule]:
        check_tensor("resample", "input", input, (*REALS, torch.bool) if mode == "nearest" else FLOATS_AND_UINT8)
        return _axes(input, scales, size), rule_of(mode, coordinates)

    @staticmethod
    def run(input: Tensor, *args: Any) -> Tensor:
        return backend(input).resample(input, *_Resample.plan(input, *args), False)

    @staticmethod
    def fake(input: Tensor, *args: Any) -> Tensor:
        return _empty_output(input, *_Resample.plan(input, *args), False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape, ctx.constants = inputs[0].shape, inputs[1:]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        scales, mode, size, coordinates = ctx.constants
        input_size = ctx.shape[-len(scales or size) :]
        return _ResampleBackward.op(grads[0], scales, mode, input_size, coordinates), None, None, None, None

    @classmethod
    def on_batch(cls, batch: Tensor, *args: Any) -> Tensor:
        axes_of(batch.shape[1:], args[0], args[2])  # or one axis too many would resample the batch
        return cls.op(batch, *args)


class _ResampleBackward(Linear):
    schema = (
        "_resample_backward(Tensor grad, float[]? scales, str mode, SymInt[] input_size, str coordinates) -> Tensor"
    )

    @staticmethod
    def plan(
        grad: Tensor, scales: list[float] | None, mode: str, input_size: list[int], coordinates: str
    ) -> tuple[tuple[Axis, ...], Rule]:
        check_tensor("resample", "grad", grad, FLOATS)
        reversed_axes = _axes(grad, scales, input_size)
        return tuple(Axis(axis.samples, axis.cells, axis.scale) for axis in reversed_axes), rule_of(mode, coordinates)

    @staticmethod
    def run(grad: Tensor, *args: Any) -> Tensor:
        return backend(grad).resample(grad, *_ResampleBackward.plan(grad, *args), True)

    @staticmethod
    def fake(grad: Tensor, *args: Any) -> Tensor:
        return _empty_output(grad, *_ResampleBackward.plan(grad, *args), True)

    setup_context = staticmethod(_Resample.setup_context)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        scales, mode, input_size, coordinates = ctx.constants
        return _Resample.op(grads[0], scales, mode, ctx.shape[-len(input_size) :], coordinates), None, None, None, None


def _autocast_to_float32(device_type: str) -> None:
    key = getattr(torch._C.DispatchKey, f"Autocast{device_type.upper()}")

    def kernel(input: Tensor, *args: Any) -> Tensor:
        widen = input.device.type == device_type and input.dtype in (torch.float16, torch.bfloat16)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return _Resample.op(input.float() if widen else input, *args)

    LIBRARY.impl("resample", kernel, key.name)


# torch widens its resizes under autocast on these devices, and leaves them alone on the CPU.
_autocast_to_float32("cuda")
_autocast_to_float32("xpu")


@torch.jit.script_if_tracing
def _resample_to_traced_size(
    input: Tensor, scales: list[float] | None, mode: str, size: list[Tensor], coordinates: str
) -> Tensor:
    # Spelled out, because the ONNX exporter cannot follow a list that a loop builds.
    if len(size) == 1:
        return torch.ops.dml.resample(input, scales, mode, [int(size[0])], coordinates)
    if len(size) == 2:
        return torch.ops.dml.resample(input, scales, mode, [int(size[0]), int(size[1])], coordinates)
    if len(size) == 3:
        return torch.ops.dml.resample(input, scales, mode, [int(size[0]), int(size[1]), int(size[2])], coordinates)
    return torch.ops.dml.resample(input, scales, mode, [int(side) for side in size], coordinates)


def _check_sequences(scales: Any, size: Any) -> None:
    for name, value in ("scales", scales), ("size", size):
        if isinstance(value, (int, float)):
            raise TypeError(
                f"dml::resample: scales and size must be sequences, with a value for each of the last axes,"
                f" but {name} is {value}. For an image, pass [{value}, {value}]"
            )


def resample(
    input: Tensor,
    scales: list[float] | None = None,
    mode: str = "nearest",
    size: list[int] | None = None,
    coordinates: str = "half_pixel",
) -> Tensor:
    """Resample the last axes of `input`, up to four, by `scales` or to `size`.

    Args:
        input: Floating-point or uint8 values. "nearest" also takes other integers, and bools.
        scales: A factor for each of the last axes.
        mode: "nearest", "linear", "cubic", "area", "linear-antialias", "cubic-antialias" or "lanczos-antialias".
        size: A length for each of them. With `scales` too, those place the samples, and this crops them or repeats
            the edge.
        coordinates: Where samples lie: "half_pixel", "asymmetric" or "align_corners".

    Returns:
        The samples, in the dtype of `input`. uint8 ones are rounded and clamped.

    Raises:
        ValueError: For an unknown mode or coordinates, or a wrong scale or size.
        TypeError: For a wrong dtype.

    Example:
        >>> resample(torch.arange(5.0), mode="area", size=[3]).tolist()
        [0.5, 2.0, 3.5]
    """
    if has_torch_function_unary(input):
        return handle_torch_function(resample, (input,), input, scales, mode, size, coordinates)
    if not torch.jit.is_scripting():
        _check_sequences(scales, size)
        if torch.jit.is_tracing() and size and any(isinstance(side, Tensor) for side in size):
            # A trace would bake in sizes that it computed, if they went to the operator as a list.
            traced = [side if isinstance(side, Tensor) else torch.tensor(side) for side in size]
            return _resample_to_traced_size(input, scales and list(map(float, scales)), mode, traced, coordinates)
    return torch.ops.dml.resample(input, scales, mode, size, coordinates)


class Resample(torch.nn.Module):
    """`resample` as a module, with that function's arguments and errors, and no state.

    Example:
        >>> Resample([0.5, 0.5], "linear-antialias")(torch.rand(2, 3, 48, 64)).shape
        torch.Size([2, 3, 24, 32])
    """

    def __init__(
        self,
        scales: list[float] | None = None,
        mode: str = "nearest",
        size: list[int] | None = None,
        coordinates: str = "half_pixel",
    ) -> None:
        super().__init__()
        _check_sequences(scales, size)
        self.scales = None if scales is None else [float(scale) for scale in scales]
        self.mode = mode
        self.size = None if size is None else list(size)
        self.coordinates = coordinates

    def forward(self, input: Tensor) -> Tensor:
        return resample(input, self.scales, self.mode, self.size, self.coordinates)

    def extra_repr(self) -> str:
        return f"scales={self.scales}, mode={self.mode!r}, size={self.size}, coordinates={self.coordinates!r}"

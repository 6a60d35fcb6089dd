"""dml::value_scale_2d, dml::value_scale_2d_tensor, and their inverse, dml::_normalize."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .._layout import compute_dtype, scaled_output
from .operator import FLOATS_AND_UINT8, Linear, Operator, check_companion, check_tensor


def _check(op: str, input: Tensor, **per_channel: Tensor | list[float]) -> None:
    check_tensor(op, "input", input, FLOATS_AND_UINT8)
    if input.dim() not in (3, 4) and (op != "normalize" or input.dim() < 3):
        raise ValueError(f"dml::{op}: input must be [N, C, H, W] or [C, H, W], not {list(input.shape)}")
    channels = input.shape[-3]
    for name, values in per_channel.items():
        count = len(values) if isinstance(values, list) else values.numel()
        if count != 1 and count != channels:
            raise ValueError(f"dml::{op}: {name} has {count} values, but input has {channels} channel(s)")
        if not isinstance(values, list):
            check_companion(op, name, values, input)
            if values.dim() > 1 and count != 1 and values.shape[-3:] != (count, 1, 1):
                raise ValueError(f"dml::{op}: {name} must be [C] or [C, 1, 1], not {list(values.shape)}")


def _run(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float]) -> Tensor:
    _check("value_scale_2d", input, scale=scale, bias=bias)
    return backend(input).value_scale_2d(input, scale, bias, False)


def _fake(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float]) -> Tensor:
    _check("value_scale_2d", input, scale=scale, bias=bias)
    return scaled_output(input, False)


def _on_images(operator: Any, batch: Tensor, *args: Any) -> Tensor:
    operator.fake(batch.new_empty(batch.shape[1:]), *args)  # raises the error that one sample would
    return operator.op(batch.flatten(0, -4), *args).unflatten(0, batch.shape[:-3])


class _ValueScale2d(Linear):
    schema = "value_scale_2d(Tensor input, float scale, float[] bias) -> Tensor"
    on_batch = classmethod(_on_images)

    @staticmethod
    def run(input: Tensor, scale: float, bias: list[float]) -> Tensor:
        return _run(input, [scale], bias)

    @staticmethod
    def fake(input: Tensor, scale: float, bias: list[float]) -> Tensor:
        return _fake(input, [scale], bias)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
        ctx.constants = args[1], [0.0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _ValueScale2d.op(grads[0], *ctx.constants), None, None


class _ValueScale2dTensor(Operator):
    schema = "value_scale_2d_tensor(Tensor input, Tensor scale, Tensor bias) -> Tensor"
    run = staticmethod(_run)
    fake = staticmethod(_fake)
    on_batch = classmethod(_on_images)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
        (input, scale, _), needs = args, ctx.needs_input_grad
        ctx.forms = [(each.shape, each.device) for each in args]
        ctx.save_for_backward(input if needs[1] else None, scale if needs[0] else None)
        ctx.save_for_forward(input, scale)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (input, scale), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        wide = grad.to(compute_dtype(grad.dtype)) if needs[1] or needs[2] else grad
        return (
            _ValueScale2dTensor.op(grad, scale, _zero()) if needs[0] else None,
            _summed(wide * input.to(wide.dtype), *ctx.forms[1]) if needs[1] else None,
            _summed(wide, *ctx.forms[2]) if needs[2] else None,
        )

    @classmethod
    def tangent(cls, ctx: Any, saved: list[Tensor], *tangents: Any) -> Tensor:
        (input, scale), (of_input, of_scale, of_bias) = saved, tangents  # an integer tensor has none
        tangent = cls.op(input, _zero() if of_scale is None else of_scale, _zero() if of_bias is None else of_bias)
        return tangent if of_input is None else tangent + cls.op(of_input, scale, _zero())


class _Normalize(Operator):
    schema = "_normalize(Tensor input, Tensor mean, Tensor std) -> Tensor"
    on_batch = classmethod(_on_images)

    @staticmethod
    def run(input: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        _check("normalize", input, mean=mean, std=std)
        if std.is_cpu and 0 in (values := std.to(compute_dtype(input.dtype)).flatten().tolist()):
            raise ValueError(f"dml::normalize: std cannot hold a zero, but is {values}")
        return backend(input).value_scale_2d(input, std, mean, True)

    @staticmethod
    def fake(input: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        _check("normalize", input, mean=mean, std=std)
        return scaled_output(input, True)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
        input, mean, std = args
        ctx.forms = [(each.shape, each.device) for each in args]
        ctx.save_for_backward(*((input, mean) if ctx.needs_input_grad[2] else (None, None)), std)
        ctx.save_for_forward(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (input, mean, std), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        divided = _Normalize.op(grad.to(compute_dtype(grad.dtype)) if needs[1] or needs[2] else grad, _zero(), std)
        return (
            divided.to(grad.dtype) if needs[0] else None,
            -_summed(divided, *ctx.forms[1]) if needs[1] else None,
            -_summed(divided * _Normalize.op(input.to(divided.dtype), mean, std), *ctx.forms[2]) if needs[2] else None,
        )

    @classmethod
    def tangent(cls, ctx: Any, saved: list[Tensor], *tangents: Any) -> Tensor:
        output, (of_input, of_mean, of_std) = cls.op(*saved), tangents
        moved = torch.zeros_like(output) if of_input is None else of_input
        if of_std is not None:
            moved = moved - output * of_std.reshape(-1, 1, 1).to(output)
        return cls.op(moved, _zero() if of_mean is None else of_mean, saved[2])


def _zero() -> Tensor:
    return torch.zeros(1, device="cpu")


def _summed(values: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    """The gradient of a per-channel argument of this shape and device."""
    per_channel = values.sum((*range(values.dim() - 3), -2, -1))
    return (per_channel.sum() if shape.numel() == 1 else per_channel).reshape(shape).to(device)


def _numbers(values: Tensor | float | int | list[float]) -> list[float] | None:
    """The values as a list, or None if they are tensors or have more than one dimension."""
    if not torch.jit.is_scripting():
        return _eager_numbers(values)
    if isinstance(values, Tensor):
        return None
    return [float(values)] if isinstance(values, (int, float)) else values


def _eager_numbers(values: Any) -> list[float] | None:
    """Eager callers also bring tuples, arrays and lists of tensors."""
    if type(values) is float:  # the usual forms first: the tests below take longer than a small kernel
        return [values]
    if type(values) in (list, tuple) and set(map(type, values)) == {float}:
        return list(values)
    if isinstance(values, Tensor):
        return None
    values = values.tolist() if hasattr(values, "tolist") else values
    numbers = []
    for value in values if isinstance(values, (list, tuple, range)) else (values,):
        if isinstance(value, (Tensor, list, tuple)):
            return None
        numbers.append(float(value))
    return numbers


def _stacked(values: Any) -> Tensor:
    if not any(isinstance(value, Tensor) for value in values):
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    # Cloned, because under inference_mode torch-directml refuses a view of an ordinary tensor.
    return torch.stack([torch.as_tensor(value).clone().reshape(()) for value in values])


def as_tensor(values: Tensor | float | int | list[float]) -> Tensor:
    if isinstance(values, Tensor):
        return values
    numbers = _numbers(values)
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a branch of exactly this form)
        if numbers is None:
            return _stacked(values)
    assert numbers is not None
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def value_scale_2d(
    input: Tensor, scale: Tensor | float | int | list[float] = 1.0, bias: Tensor | float | int | list[float] = 0.0
) -> Tensor:
    """`scale[c] * input + bias[c]`, in one pass.

    Args:
        input: [N, C, H, W] or [C, H, W], floating-point or uint8.
        scale: A number, a sequence or a tensor, with one value or one for each channel. A tensor gets a gradient.
        bias: Likewise.

    Returns:
        A tensor of the input's shape and dtype, or float32 for uint8.

    Raises:
        ValueError: For a wrong shape, or a wrong number of values.
        TypeError: For a wrong dtype.

    Example:
        >>> value_scale_2d(torch.ones(3, 1, 1), 2, [0, 1, 2]).flatten().tolist()
        [2.0, 3.0, 4.0]
    """
    if has_torch_function_variadic(input, scale, bias):
        return handle_torch_function(value_scale_2d, (input, scale, bias), input, scale, bias)
    scales, biases = _numbers(scale), _numbers(bias)
    if scales is not None and biases is not None and len(scales) == 1:
        return torch.ops.dml.value_scale_2d(input, scales[0], biases)
    return torch.ops.dml.value_scale_2d_tensor(input, as_tensor(scale), as_tensor(bias))


def normalize(
    input: Tensor, mean: Tensor | float | int | list[float], std: Tensor | float | int | list[float]
) -> Tensor:
    """`(input - mean[c]) / std[c]`, in one pass, as torchvision's normalize gives it.

    Args:
        input: [..., C, H, W], floating-point or uint8.
        mean: A number, a sequence, an array or a tensor: one value, or [C] or [C, 1, 1]. A tensor gets a gradient.
        std: Likewise.

    Returns:
        A tensor of the input's shape and dtype, or float32 for uint8.

    Raises:
        ValueError: For a wrong shape, or a zero in `std`. A `std` on a GPU is not checked, since that would stall it.
        TypeError: For a wrong dtype.

    Example:
        >>> normalize(torch.full((2, 1, 1), 255, dtype=torch.uint8), 127.5, [127.5, 255]).flatten().tolist()
        [1.0, 0.5]
    """
    if has_torch_function_variadic(input, mean, std):
        return _of_the_same_kind(handle_torch_function(normalize, (input, mean, std), input, mean, std), input)
    return torch.ops.dml._normalize(input, as_tensor(mean), as_tensor(std))


def _of_the_same_kind(output: Tensor, input: Tensor) -> Tensor:
    """torchvision's images and videos become plain tensors in every function but its own."""
    kinds = sys.modules.get("torchvision.tv_tensors")
    return kinds.wrap(output, like=input) if kinds and isinstance(input, kinds.TVTensor) else output


class ValueScale2d(torch.nn.Module):
    """`value_scale_2d` as a module, with that function's arguments and errors.

    Its 1-D `scale` and `bias` are parameters if `learnable`, or else buffers.

    Example:
        >>> ValueScale2d(2, [0, 1, 2], learnable=True)(torch.ones(3, 1, 1)).flatten().tolist()
        [2.0, 3.0, 4.0]
    """

    scale: Tensor
    bias: Tensor

    def __init__(
        self,
        scale: Tensor | float | list[float] = 1.0,
        bias: Tensor | float | list[float] = 0.0,
        learnable: bool = False,
    ) -> None:
        super().__init__()
        for name, values in (("scale", scale), ("bias", bias)):
            device = (values if isinstance(values, Tensor) else torch.empty(0)).device  # as torch.device(...) sets it
            tensor = as_tensor(values).detach().flatten().to(device, torch.get_default_dtype(), copy=True)
            if learnable:
                self.register_parameter(name, torch.nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)

    def forward(self, input: Tensor) -> Tensor:
        return value_scale_2d(input, self.scale, self.bias)

    def extra_repr(self) -> str:
        return (
            f"channels={max(len(self.scale), len(self.bias))}, learnable={isinstance(self.scale, torch.nn.Parameter)}"
        )

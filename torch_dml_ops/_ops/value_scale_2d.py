"""dml::value_scale_2d and dml::value_scale_2d_tensor."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._backend import backend
from .._layout import compute_dtype, output_format, scaled_dtype
from .operator import FLOATS_AND_UINT8, Linear, Operator, check_companion, check_tensor


def _check(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float]) -> None:
    check_tensor("value_scale_2d", "input", input, FLOATS_AND_UINT8)
    if input.dim() not in (3, 4):
        raise ValueError(f"dml::value_scale_2d: input must be [N, C, H, W] or [C, H, W], not {list(input.shape)}")
    channels = input.shape[-3]
    for name, values in (("scale", scale), ("bias", bias)):
        count = len(values) if isinstance(values, list) else values.numel()
        if count != 1 and count != channels:
            raise ValueError(f"dml::value_scale_2d: {name} has {count} values, but input has {channels} channel(s)")
        if not isinstance(values, list):
            check_companion("value_scale_2d", name, values, input)
            if values.dim() > 1 and count != 1 and values.shape not in ((count, 1, 1), (1, count, 1, 1)):
                raise ValueError(f"dml::value_scale_2d: {name} must be [C] or [C, 1, 1], not {list(values.shape)}")


def _run(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float]) -> Tensor:
    _check(input, scale, bias)
    return backend(input).value_scale_2d(input, scale, bias, False)


def _fake(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float]) -> Tensor:
    _check(input, scale, bias)
    dtype = scaled_dtype(input.dtype)
    return torch.empty(input.shape, dtype=dtype, device=input.device, memory_format=output_format(input))


class _Affine(Linear):
    schema = "value_scale_2d(Tensor input, float scale, float[] bias) -> Tensor"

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
        return _Affine.op(grads[0], *ctx.constants), None, None

    @classmethod
    def on_batch(cls, batch: Tensor, *args: Any) -> Tensor:
        return _on_images(cls.op, batch, *args)


class _AffineTensor(Operator):
    schema = "value_scale_2d_tensor(Tensor input, Tensor scale, Tensor bias) -> Tensor"
    run = staticmethod(_run)
    fake = staticmethod(_fake)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
        input, scale, bias = args
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, scale, bias)
        ctx.save_for_forward(input, scale, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (input, scale, bias), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        wide = grad.to(compute_dtype(grad.dtype)) if needs[1] or needs[2] else grad
        return (
            _AffineTensor.op(grad, scale, _zero()) if needs[0] else None,
            _sum_like(scale, wide * input.to(wide.dtype)) if needs[1] else None,
            _sum_like(bias, wide) if needs[2] else None,
        )

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Tensor:
        input, scale, _ = ctx.saved_tensors
        of_input, of_scale, of_bias = tangents  # an integer tensor has none
        tangent = cls.op(input, _zero() if of_scale is None else of_scale, _zero() if of_bias is None else of_bias)
        return tangent if of_input is None else tangent + cls.op(of_input, scale, _zero())

    @classmethod
    def on_batch(cls, batch: Tensor, *args: Any) -> Tensor:
        return _on_images(cls.op, batch, *args)


def _zero() -> Tensor:
    return torch.zeros(1, device="cpu")


def _sum_like(parameter: Tensor, values: Tensor) -> Tensor:
    per_channel = values.sum((0, 2, 3) if values.dim() == 4 else (1, 2))
    return (per_channel.sum() if parameter.numel() == 1 else per_channel).reshape(parameter.shape).to(parameter.device)


def _on_images(op: Any, batch: Tensor, *args: Any) -> Tensor:
    if batch.dim() not in (4, 5):
        _fake(batch[0], *args)  # raises the error that one sample would
    return op(batch.flatten(0, -4), *args).unflatten(0, batch.shape[:-3])


def _numbers(values: Tensor | float | int | list[float]) -> list[float] | None:
    """The values as a list, or None if they are tensors."""
    if isinstance(values, Tensor):
        return None
    if not torch.jit.is_scripting():
        return _eager_numbers(values)
    return [float(values)] if isinstance(values, (int, float)) else values


def _eager_numbers(values: Any) -> list[float] | None:
    """Eager callers also bring tuples, arrays and lists of tensors."""
    values = values.tolist() if hasattr(values, "tolist") else values
    numbers = []
    for value in values if isinstance(values, (list, tuple, range)) else (values,):
        if not isinstance(value, float) and isinstance(value, Tensor):  # the second test alone is slow
            return None
        numbers.append(float(value))
    return numbers


def _tensor(values: Tensor | float | int | list[float]) -> Tensor:
    if isinstance(values, Tensor):
        return values
    numbers = _numbers(values)
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a branch of exactly this form)
        if numbers is None:
            return torch.stack([torch.as_tensor(value).reshape(()) for value in cast(list[Any], values)])
    assert numbers is not None
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def value_scale_2d(
    input: Tensor, scale: Tensor | float | int | list[float] = 1.0, bias: Tensor | float | int | list[float] = 0.0
) -> Tensor:
    """`scale[c] * input + bias[c]` on [N, C, H, W] or [C, H, W]. uint8 input gives float32.

    `scale` and `bias` are numbers, sequences or tensors, with one value or one for each channel.
    """
    if has_torch_function_variadic(input, scale, bias):
        return handle_torch_function(value_scale_2d, (input, scale, bias), input, scale, bias)
    scales, biases = _numbers(scale), _numbers(bias)
    if scales is not None and biases is not None and len(scales) == 1:
        return torch.ops.dml.value_scale_2d(input, scales[0], biases)
    return torch.ops.dml.value_scale_2d_tensor(input, _tensor(scale), _tensor(bias))


def normalize(
    input: Tensor, mean: Tensor | float | int | list[float], std: Tensor | float | int | list[float]
) -> Tensor:
    """`(input - mean[c]) / std[c]` in one pass. The arguments are as `value_scale_2d`'s."""
    if has_torch_function_variadic(input, mean, std):
        return handle_torch_function(normalize, (input, mean, std), input, mean, std)
    means, stds = _numbers(mean), _numbers(std)
    if stds is not None and 0.0 in stds:
        raise ValueError(f"normalize: std cannot hold a zero, but is {stds}")
    if means is not None and stds is not None:
        _check_counts(input, len(means), len(stds))
        biases = [-means[c % len(means)] / stds[c % len(stds)] for c in range(max(len(means), len(stds)))]
        return value_scale_2d(input, [1 / value for value in stds], biases)
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    # Flattened last: under inference_mode, torch-directml refuses a view of an ordinary tensor.
    scale, shift = _tensor(std).to(dtype).reciprocal().flatten(), _tensor(mean).to(dtype).neg().flatten()
    _check_counts(input, shift.size(0), scale.size(0))
    device = shift.device if scale.is_cpu else scale.device
    return value_scale_2d(input, scale, shift.to(device) * scale.to(device))


def _check_counts(input: Tensor, means: int, stds: int) -> None:
    if torch.jit.is_tracing() or input.dim() < 3:  # left to the operator
        return
    channels = input.size(-3)
    if (means != 1 and means != channels) or (stds != 1 and stds != channels):
        raise ValueError(f"normalize: mean has {means} value(s) and std {stds}, but input has {channels} channel(s)")


class ValueScale2d(torch.nn.Module):
    """`value_scale_2d` as a module. Its 1-D `scale` and `bias` are parameters if `learnable`, or else buffers."""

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
            tensor = _tensor(values).detach().flatten().to(torch.get_default_dtype(), copy=True)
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

"""Batch, layer and group normalisation."""

import math
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..envelope import FLOAT32, Envelope
from ..repairs import contiguous
from ..rule import GENERIC, Rule
from ..tensors import require

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]


def _standardised(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """In float32: x with a mean of 0 and a variance of 1, its mean, its variance, and the factor that scaled it."""
    mean = x.mean(dims, True)
    deviations = x - mean
    variance = (deviations * deviations).mean(dims, True)
    factor = (variance + eps).rsqrt()
    return deviations * factor, mean, variance, factor


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _statistics_dtype(input: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """As on the CPU, float16 may have float32 parameters."""
    dtypes = {each.dtype for each in parameters if each is not None} or {input.dtype}
    require(input.is_floating_point() and len(dtypes) == 1 and dtypes <= {input.dtype, torch.float32})
    return dtypes.pop()


def _fit_channels(input: Tensor, *parameters: Tensor | None) -> bool:
    return input.dim() >= 2 and all(each is None or each.shape == input.shape[1:2] for each in parameters)


def _batch_norm(
    input: Tensor, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    dtype = _statistics_dtype(input, weight, bias, means, variances)
    require(input.numel() and _fit_channels(input, weight, bias, means, variances))
    x, shape = input.float(), [-1] + [1] * (input.dim() - 2)
    if not training:
        require(means is not None and variances is not None)
        x = (x - means.view(shape)) * (variances.float() + eps).rsqrt().view(shape)
        return _affine(x, weight, bias, shape).to(input.dtype), *(x.new_empty(0, dtype=dtype) for _ in range(2))
    x, mean, variance, factor = _standardised(x, [0, *range(2, x.dim())], eps)
    count = input.numel() // input.shape[1]
    for running, new in (means, mean), (variances, variance * (count / (count - 1) if count > 1 else math.nan)):
        if running is not None:
            running.copy_(running.float() * (1 - momentum) + new.view(-1) * momentum)
    return _affine(x, weight, bias, shape).to(input.dtype), mean.view(-1).to(dtype), factor.view(-1).to(dtype)


def _batch_norm_backward(
    grad: Tensor, input: Tensor, weight: Any, means: Any, variances: Any, mean: Any, factor: Any, *options: Any
) -> Gradients:
    training, eps, wanted = options
    dtype = _statistics_dtype(input, weight)
    shape, dims, grad = [-1] + [1] * (input.dim() - 2), [0, *range(2, input.dim())], grad.float()
    mean, factor = (mean, factor.float()) if training else (means, (variances.float() + eps).rsqrt())
    scale = (factor if weight is None else factor * weight).view(shape)
    if not (training or any(wanted[1:])):  # a frozen layer
        return (grad * scale).to(input.dtype), None, None
    x = (input.float() - mean.view(shape)) * factor.view(shape)
    of_input = _through_standardising(grad, x, scale, dims) if training else grad * scale
    return of_input.to(input.dtype), (grad * x).sum(dims).to(dtype), grad.sum(dims).to(dtype)


def _is_plain_batch_norm(call: Call) -> bool:
    """all parameters, and more than one channel and sample."""
    parameters = [
        x for name, x in call.arguments.items() if name in ("weight", "bias") or "running" in name or "save" in name
    ]
    return (
        all(each is not None for each in parameters)
        and _fit_channels(call.input, *parameters)
        and (call.arguments.get("training") is False or call.input.numel() > call.input.shape[1] > 1)
        and ("grad_out" not in call.arguments or (call.train and call.grad_out.shape == call.input.shape))
    )


def _fit_last_axes(input: Tensor, shape: list[int], *parameters: Tensor | None) -> bool:
    return 0 < len(shape) <= input.dim() and all(
        each is None or list(each.shape[-len(shape) :] if each is input else each.shape) == shape
        for each in (input, *parameters)
    )


def _layer_norm(input: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dtype = _statistics_dtype(input, weight, bias)
    require(_fit_last_axes(input, shape, weight, bias) and math.prod(shape))
    x, mean, _, factor = _standardised(input.float(), list(range(-len(shape), 0)), eps)
    return _affine(x, weight, bias, shape).to(input.dtype), mean.to(dtype), factor.to(dtype)


def _is_plain_layer_norm(call: Call) -> bool:
    """a weight, a bias, one normalised axis, and in the backward all three gradients."""
    return (
        call.weight is not None
        and call.bias is not None
        and len(call.normalized_shape) == 1 < call.input.dim()
        and _fit_last_axes(call.input, call.normalized_shape, call.weight, call.bias)
        and all(call.arguments.get("output_mask", ()))
        and call.arguments.get("grad_out", call.input).shape == call.input.shape
        and all(each.shape == (*call.input.shape[:-1], 1) for name, each in call.tensors() if name in ("mean", "rstd"))
    )


def _through_standardising(grad: Tensor, x: Tensor, factor: Tensor, dims: list[int]) -> Tensor:
    """The gradient of the input of `_standardised`, from that of its output x."""
    return (grad - grad.mean(dims, True) - x * (grad * x).mean(dims, True)) * factor


def _layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    shape: list[int],
    mean: Tensor,
    factor: Tensor,
    weight: Any,
    bias: Any,
    wanted: list[bool],
) -> Gradients:
    dtype, width = _statistics_dtype(input, weight, bias), math.prod(shape)
    require(width and grad.shape == input.shape and _fit_last_axes(input, shape, weight, bias))
    grad, factor = grad.float().reshape(-1, width), factor.float().reshape(-1, 1)
    x = (input.float().reshape(-1, width) - mean.reshape(-1, 1)) * factor
    of_x = _through_standardising(_affine(grad, weight, None, [-1]), x, factor, [1]) if wanted[0] else None
    return (
        None if of_x is None else of_x.reshape(input.shape).to(input.dtype),
        (grad * x).sum(0).view(shape).to(dtype) if wanted[1] else None,
        grad.sum(0).view(shape).to(dtype) if wanted[2] else None,
    )


def _group_norm(
    input: Tensor, weight: Any, bias: Any, images: int, channels: int, cells: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    dtype = _statistics_dtype(input, weight, bias)
    require(input.numel() and _fit_channels(input, weight, bias) and groups > 0 and not channels % groups)
    x, mean, _, factor = _standardised(input.float().reshape(images, groups, -1), [2], eps)
    output = _affine(x.reshape(images, channels, cells), weight, bias, [-1, 1]).reshape(input.shape)
    return output.to(input.dtype), *(each.view(images, groups).to(dtype) for each in (mean, factor))


def _group_norm_backward(
    grad: Tensor, input: Tensor, mean: Tensor, factor: Tensor, weight: Any, *sizes: Any
) -> Gradients:
    images, channels, cells, groups, wanted = sizes
    dtype, grouped = _statistics_dtype(input, weight), (images, groups, channels // groups * cells)
    grad, factor = grad.float().reshape(images, channels, cells), factor.float().reshape(images, groups, 1)
    x = (input.float().reshape(grouped) - mean.reshape(images, groups, 1)) * factor
    of_x = (
        _through_standardising(_affine(grad, weight, None, [-1, 1]).reshape(grouped), x, factor, [2])
        if wanted[0]
        else None
    )
    return (
        None if of_x is None else of_x.reshape(input.shape).to(input.dtype),
        (grad * x.reshape(grad.shape)).sum((0, 2)).to(dtype) if wanted[1] else None,
        grad.sum((0, 2)).to(dtype) if wanted[2] else None,
    )


_BATCH = Envelope(may_overflow=True, axes=range(1, 5), when=_is_plain_batch_norm)
_LAYER = Envelope(may_overflow=True, axes=range(1, 5), when=_is_plain_layer_norm)

RULES = [
    Rule(aten.native_batch_norm.default, stock=_BATCH, instead=_batch_norm, why="Tried only with all parameters"),
    Rule(aten.native_batch_norm.out, instead=_batch_norm, why="The form without `out` does the work"),
    Rule(
        aten.native_batch_norm_backward.default,
        stock=_BATCH,
        repairs=[contiguous],
        instead=_batch_norm_backward,
        why="Raises on one channel",
    ),
    Rule(
        aten.native_layer_norm.default,
        stock=_LAYER,
        repairs=[contiguous],
        instead=_layer_norm,
        why="Raises on a tensor without elements",
    ),
    Rule(
        aten.native_layer_norm_backward.default,
        stock=Envelope(dtypes=FLOAT32, axes=range(1, 5), when=_is_plain_layer_norm),
        repairs=[contiguous],
        instead=_layer_norm_backward,
        why="Removes the device if a weight is frozen or missing, and loses digits in float16",
    ),
    Rule(aten.native_group_norm.default, instead=_group_norm, why="Raises on a tensor without elements"),
    Rule(aten.native_group_norm_backward.default, instead=_group_norm_backward, why="Has no kernel"),
    Rule(
        [
            *(aten.native_batch_norm_backward.out, aten.native_group_norm.out),
            *(aten.native_layer_norm.out, aten.native_layer_norm_backward.out),
        ],
        borrowed=GENERIC,
        why="The form without `out` does the work",
    ),
]

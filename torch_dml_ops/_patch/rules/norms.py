"""Batch, layer and group normalisation."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..._directml.aten.norms import Planes, standardise, standardise_backward
from ..._directml.aten.rows import layer_norm, layer_norm_backward
from ..._directml.runtime.memory import is_aligned
from ..call import Call
from ..envelope import Envelope
from ..rule import GENERIC, Rule
from ..tensors import copy_of, require

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]


def _statistics_dtype(input: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """As on the CPU, float16 may have float32 parameters."""
    dtypes = {each.dtype for each in parameters if each is not None} or {input.dtype}
    require(input.is_floating_point() and len(dtypes) == 1 and dtypes <= {input.dtype, torch.float32})
    return dtypes.pop()


def _fit_channels(input: Tensor, *parameters: Tensor | None) -> bool:
    return input.dim() >= 2 and all(each is None or each.shape == input.shape[1:2] for each in parameters)


def _plain(*tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.contiguous() for each in tensors]


def _planes(input: Tensor, groups: int) -> tuple[Tensor, Planes]:
    """The input in the memory format that the CPU's result has, and how it then lies."""
    input = input.contiguous(memory_format=suggest_memory_format(input))
    (images, channels), cells = input.shape[:2], input.shape[2:].numel()
    channels_last = not input.is_contiguous() or cells == 1
    if channels_last and not groups:  # a channel's cells go on from image to image
        images, cells = 1, images * cells
    return input, Planes(images, channels, cells, groups, channels_last)


def _like(input: Tensor, grad: Tensor) -> Tensor:
    require((grad.shape, grad.dtype) == (input.shape, input.dtype))
    is_alike = all(n == 1 or a == b for n, a, b in zip(grad.shape, grad.stride(), input.stride(), strict=True))
    return grad if is_alike else torch.empty_like(input).copy_(grad)


def _batch_norm(
    input: Tensor, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    dtype = _statistics_dtype(input, weight, bias, means, variances)
    require(input.numel() and _fit_channels(input, weight, bias, means, variances))
    require(training or (means is not None and variances is not None))
    input, planes = _planes(input, 0)
    saved = [input.new_empty(planes.channels * training, dtype=dtype) for _ in range(2)]
    running = [x if x is None or (x.is_contiguous() and is_aligned(x)) else copy_of(x) for x in (means, variances)]
    statistics = [*saved, *running] if training else [*running, None, None]
    output = standardise(input, planes, [eps, momentum], not training, *_plain(weight, bias), *statistics)
    for given, written in zip((means, variances), running, strict=True):
        if training and given is not written:
            given.copy_(written)
    return output, *saved


def _batch_norm_backward(
    grad: Tensor, input: Tensor, weight: Any, means: Any, variances: Any, mean: Any, factor: Any, *options: Any
) -> Gradients:
    training, eps, wanted = options
    statistics = (mean, factor) if training else (means, variances)
    require(
        input.numel() and all(each is not None for each in statistics) and _fit_channels(input, weight, *statistics)
    )
    _statistics_dtype(input, weight, *statistics)
    input, planes = _planes(input, 0)
    given = _plain(weight, *statistics)
    return standardise_backward(_like(input, grad), input, planes, eps, not training, any(wanted[1:]), *given)


def _is_frozen(call: Call) -> bool:
    """all parameters, and no training."""
    parameters = call.weight, call.bias, call.running_mean, call.running_var
    return not call.training and all(each is not None for each in parameters) and _fit_channels(call.input, *parameters)


def _fit_last_axes(input: Tensor, shape: list[int], *parameters: Tensor | None) -> bool:
    return 0 < len(shape) <= input.dim() and all(
        each is None or list(each.shape[-len(shape) :] if each is input else each.shape) == shape
        for each in (input, *parameters)
    )


def _layer_norm(input: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dtype = _statistics_dtype(input, weight, bias)
    require(_fit_last_axes(input, shape, weight, bias) and math.prod(shape))
    rows = *input.shape[: -len(shape)], *[1] * len(shape)
    if not input.numel():
        return input.new_empty(input.shape), *(input.new_empty(rows, dtype=dtype) for _ in range(2))
    weight, bias = _plain(weight, bias)
    return layer_norm(input.contiguous(), rows, dtype, weight, bias, eps)


def _layer_norm_backward(
    grad: Tensor, input: Tensor, shape: list[int], mean: Tensor, factor: Tensor, weight: Any, bias: Any, wanted: Any
) -> Gradients:
    dtype = _statistics_dtype(input, weight, bias, mean, factor)
    require(math.prod(shape) and _fit_last_axes(input, shape, weight, bias))
    require(mean.numel() == factor.numel() == input.numel() // math.prod(shape))
    if not input.numel():
        return torch.empty_like(input), *(input.new_zeros(shape, dtype=dtype) for _ in range(2))
    input, mean, factor, weight = _plain(input, mean, factor, weight)
    return layer_norm_backward(_like(input, grad), input, shape, mean, factor, weight, any(wanted[1:]))


def _rms_norm(input: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Above autograd, where torch would square in float16."""
    if input.dtype is not torch.float16 or (weight is not None and weight.dtype is not input.dtype):
        return aten.rms_norm.default.decompose(input, shape, weight, eps)
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return aten.rms_norm.default.decompose(
        input.float(), shape, weight if weight is None else weight.float(), eps
    ).half()


def _check_groups(input: Tensor, sizes: Any, groups: int, *parameters: Tensor | None) -> None:
    require(input.numel() and _fit_channels(input, *parameters) and groups > 0 and not input.shape[1] % groups)
    require(tuple(sizes) == (*input.shape[:2], input.shape[2:].numel()))


def _group_norm(input: Tensor, weight: Any, bias: Any, *args: Any) -> tuple[Tensor, ...]:
    (*sizes, groups, eps), dtype = args, _statistics_dtype(input, weight, bias)
    _check_groups(input, sizes, groups, weight, bias)
    saved = [input.new_empty(len(input), groups, dtype=dtype) for _ in range(2)]
    return standardise(*_planes(input, groups), [eps], False, *_plain(weight, bias), *saved, None, None), *saved


def _group_norm_backward(
    grad: Tensor, input: Tensor, mean: Tensor, factor: Tensor, weight: Any, *args: Any
) -> Gradients:
    *sizes, groups, wanted = args
    _statistics_dtype(input, weight, mean, factor)
    _check_groups(input, sizes, groups, weight)
    require(mean.numel() == factor.numel() == len(input) * groups)
    (input, planes), given = _planes(input, groups), _plain(weight, mean, factor)
    return standardise_backward(_like(input, grad), input, planes, 0, False, any(wanted[1:]), *given)


_SLOW = "Takes many dispatches, and sums in float16"
RULES = [
    Rule(
        aten.native_batch_norm.default,
        stock=Envelope(axes=range(1, 5), when=_is_frozen),
        instead=_batch_norm,
        why=_SLOW,
    ),
    Rule(aten.native_batch_norm.out, instead=_batch_norm, why="The form without `out` does the work"),
    Rule(aten.native_batch_norm_backward.default, instead=_batch_norm_backward, why="Raises on one channel"),
    Rule(aten.native_layer_norm.default, instead=_layer_norm, why=_SLOW),
    Rule(
        aten.native_layer_norm_backward.default,
        instead=_layer_norm_backward,
        why="Removes the device if a weight is frozen or missing",
    ),
    Rule(
        aten.group_norm.default,
        instead=aten.group_norm.default.decompose,
        takes_float64=True,
        keeps_format=True,
        why="torch's own kernel keeps the memory format only on the CPU",
    ),
    Rule(aten.rms_norm.default, instead=_rms_norm, takes_float64=True, why="Keeps its squares in float16"),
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

"""aten::grid_sampler_2d and its backward, which torch-directml lacks, for patch(). Errors are RuntimeErrors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._layout import compute_dtype
from ..runtime.adapter import Adapter
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import or_through, output_like
from .sampling import Sampler, empty_like, widened, zeros_like
from .sums import narrowed

_READS = 4, 1, 16  # for a sample: bilinear, nearest, bicubic
_NEAREST = 1


def _output_shape(input: Tensor, grid: Tensor, mode: int, padding: int) -> tuple[int, ...]:
    if input.ndim != 4 or 0 in input.shape[2:]:
        raise RuntimeError(f"grid_sample: input must be [N, C, H, W] with cells in it, not {list(input.shape)}")
    if grid.ndim != 4 or grid.shape[::3] != (len(input), 2):
        raise RuntimeError(f"grid_sample: grid must have shape [{len(input)}, H, W, 2], not {list(grid.shape)}")
    if not input.is_floating_point():
        raise RuntimeError(f"grid_sample: input must have a floating-point dtype, not {input.dtype}")
    _check_like_input("grid", grid, input)
    if mode not in range(3) or padding not in range(3):
        raise RuntimeError(f"grid_sample: interpolation_mode and padding_mode must be 0 to 2, not {mode} and {padding}")
    return *input.shape[:2], *grid.shape[1:3]


def _check_like_input(name: str, tensor: Tensor, input: Tensor) -> None:
    if (tensor.dtype, tensor.device) != (input.dtype, input.device):
        raise RuntimeError(
            f"grid_sample: {name} is {tensor.dtype} on {tensor.device}, but input is {input.dtype} on {input.device}"
        )


def _sampler(adapter: Adapter, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Sampler:
    (images, channels, height, width), pixels = input.shape, grid.shape[1] * grid.shape[2]
    if max(height, width) > 2**24:
        raise Unsupported("a side of the input has more than 2^24 cells")
    fields = {"input": widened(adapter, input), "grid": widened(adapter, grid)}
    sizes = {"channels": channels, "height": height, "width": width, "pixels": pixels}
    options = {"mode": mode, "padding": padding, "align_corners": align_corners}
    return Sampler(adapter, "grid_sample", images * channels, pixels, _READS[mode], fields | sizes | options)


def _on_cpu(input: Tensor, grid: Tensor, *options: Any) -> Tensor:
    dtype = compute_dtype(input.dtype)  # torch 2.4.1 has no float16 kernel
    return torch.grid_sampler_2d(input.to(dtype), grid.to(dtype), *options).to(input.dtype)


def _backward_on_cpu(grad: Tensor, input: Tensor, grid: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    tensors = (each.to(compute_dtype(input.dtype)) for each in (grad, input, grid))
    grads = torch.ops.aten.grid_sampler_2d_backward(*tensors, *options)
    return tuple(None if each is None else each.to(input.dtype) for each in grads)


@or_through(_on_cpu)
def grid_sample(adapter: Adapter, input: Tensor, grid: Tensor, *options: Any) -> Tensor:
    output = output_like(input, (*input.shape[:2], *grid.shape[1:3]), torch.float32)
    if output.numel():
        _sampler(adapter, input, grid, *options).sample(output)
    return narrowed(adapter, output, input.dtype)


@or_through(_backward_on_cpu)
def grid_sample_backward(
    adapter: Adapter, grad: Tensor, input: Tensor, grid: Tensor, *options: Any
) -> tuple[Tensor | None, Tensor]:
    mode, padding, align_corners, (needs_input, needs_grid) = options
    has_slopes = needs_grid and mode != _NEAREST and grad.numel()
    grad_input = zeros_like(adapter, input) if needs_input else None
    grad_grid = empty_like(grid) if has_slopes else zeros_like(adapter, grid)
    if grad.numel():
        sampler, grad = _sampler(adapter, input, grid, mode, padding, align_corners), widened(adapter, grad)
        if grad_input is not None:
            sampler.spread(grad, grad_input)
        if has_slopes:
            sampler.slopes(grad, grid.numel() // 2, output=grad_grid)
    grad_input = None if grad_input is None else narrowed(adapter, grad_input, input.dtype)
    return grad_input, narrowed(adapter, grad_grid, grid.dtype)


def grid_sampler_2d(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    _output_shape(input, grid, mode, padding)
    return grid_sample(input, grid, mode, padding, align_corners)


def grid_sampler_2d_backward(
    grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    if grad.shape != (shape := _output_shape(input, grid, mode, padding)):
        raise RuntimeError(f"grid_sample: grad_output must have shape {list(shape)}, not {list(grad.shape)}")
    _check_like_input("grad_output", grad, input)
    return grid_sample_backward(grad, input, grid, mode, padding, align_corners, needs)


@probes("grid_sample")
def _(adapter: Adapter) -> Iterator[Pair]:
    x, grid, grad = noise((2, 3, 4, 5)), noise((2, 3, 7, 2)) * 1.5, noise((2, 3, 3, 7)) / 8
    for options in (0, 0, False), (1, 1, False), (2, 2, True), (0, 2, False):
        yield from grid_sample.both_ways(adapter, x, grid, *options)
        yield from grid_sample_backward.both_ways(adapter, grad, x, grid, *options, [True, True])

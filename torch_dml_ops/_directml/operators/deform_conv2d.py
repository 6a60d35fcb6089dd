"""A shader samples a tile of all images' pixels at a time, and torch multiplies. That needs patch()'s mends."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _cpu
from ..._planning.deformable import Convolution, Side
from ..runtime.adapter import Adapter
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import or_through, output_like
from .sampling import Sampler, empty_like, widened, zeros_like
from .sums import narrowed

_TILE_BYTES = 32 << 20


def _tiles(
    adapter: Adapter, input: Tensor, offset: Tensor, mask: Tensor | None, conv: Convolution
) -> Iterator[tuple[slice, Sampler, Tensor]]:
    """Each tile's pixels, its sampler, and its columns as [groups, channels * kernel, pixels]."""
    channels, total = input.shape[1], len(input) * conv.pixels
    fields = {
        "input": widened(adapter, input),
        "offset": widened(adapter, offset),
        "mask": None if mask is None else widened(adapter, mask),
        "has_mask": mask is not None,
        "channels": channels,
        "offset_groups": conv.offset_groups,
        **{f"y_{name}": size for name, size in conv.y._asdict().items()},
        **{f"x_{name}": size for name, size in conv.x._asdict().items()},
    }
    most = max(_TILE_BYTES // (4 * channels * conv.kernel), 1)
    for first in range(0, total, most):
        count = min(most, total - first)
        tile = {"first_pixel": first, "tile_pixels": count}
        sampler = Sampler(adapter, "deform_conv2d", channels, count, 4 * conv.kernel, fields | tile)
        columns = output_like(input, (conv.groups, channels // conv.groups * conv.kernel, count), torch.float32)
        yield slice(first, first + count), sampler, sampler.sample(columns)


@or_through(_cpu.deform_conv2d)
def deform_conv2d(
    adapter: Adapter,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    bias: Tensor,
    conv: Convolution,
) -> Tensor:
    matrices = widened(adapter, weight).view(conv.groups, len(weight) // conv.groups, -1)
    products = [torch.bmm(matrices, columns) for _, _, columns in _tiles(adapter, input, offset, mask, conv)]
    by_channel = (torch.cat(products, 2) if products[1:] else products[0]).view(
        len(weight), len(input), *offset.shape[2:]
    )
    return narrowed(adapter, by_channel.transpose(0, 1).contiguous() + bias.float().view(1, -1, 1, 1), input.dtype)


@or_through(_cpu.deform_conv2d_backward)
def deform_conv2d_backward(
    adapter: Adapter,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    conv: Convolution,
) -> tuple[Tensor | None, ...]:
    shape = conv.groups, len(weight) // conv.groups, -1
    transposed = widened(adapter, weight).view(shape).mT.contiguous()
    by_channel = widened(adapter, grad.transpose(0, 1)).view(shape)
    grad_input, grad_weight = zeros_like(adapter, input), zeros_like(adapter, weight)
    grad_offset, grad_mask = empty_like(offset), None if mask is None else empty_like(mask)
    for pixels, sampler, columns in _tiles(adapter, input, offset, mask, conv):
        grad_products = by_channel[:, :, pixels].contiguous()
        grad_weight = grad_weight + torch.bmm(grad_products, columns.mT).view(weight.shape)
        grad_columns = torch.bmm(transposed, grad_products)
        sampler.spread(grad_columns, grad_input)
        sampler.slopes(grad_columns, conv.offset_groups * sampler.places, output=grad_offset, grad_mask=grad_mask)
    grads = grad_input, grad_weight, grad_offset, grad_mask
    return tuple(None if each is None else narrowed(adapter, each, input.dtype) for each in grads)


@probes("deform_conv2d")
def _(adapter: Adapter) -> Iterator[Pair]:
    conv = Convolution(Side(5, 3, 2, 2, 1, 1), Side(4, 2, 3, 1, 1, 2), groups=2, offset_groups=3)
    tensors = noise((2, 6, 5, 4)), noise((4, 3, 2, 3)), 2 * noise((2, 36, 3, 2)), noise((2, 18, 3, 2))
    yield from deform_conv2d.both_ways(adapter, *tensors, noise([4]), conv)
    yield from deform_conv2d_backward.both_ways(adapter, noise((2, 4, 3, 2)), *tensors, conv)

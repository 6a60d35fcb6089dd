"""Samples a tile of the output's pixels at a time, and leaves the products with the weights to torch."""

from collections.abc import Iterator
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layout import compute_dtype
from .._native import structure
from .._planning import deformable
from .._planning.deformable import Convolution
from .core import kernel
from .transpose import transpose

# All for each thread. A slab has a copy of its cells and of its weights, and in the backward their gradients too.
_SLAB_BYTES, _TILE_BYTES, _CACHED_BYTES = 10 << 20, 4 << 20, 1 << 20
_FULL_SPEED_ROWS = 256

Side = structure("Side", **dict.fromkeys(deformable.Side._fields, c_int64))
Tile = structure(
    "Tile",
    y=Side,
    x=Side,
    **dict.fromkeys(("images", "first_pixel", "pixels", "first_channel", "channels", "group_channels"), c_int64),
    **dict.fromkeys(("offset_groups", "offset_group_channels"), c_int64),
    cells=c_void_p,
    **dict.fromkeys(("image_stride", "cell_stride"), c_int64),
    **dict.fromkeys(("offset", "mask", "columns"), c_void_p),
)
_sample = kernel("deform_conv2d", tile=Tile)
_spread = kernel(
    "deform_conv2d_backward", tile=Tile, **dict.fromkeys(("grad_cells", "grad_offset", "grad_mask"), c_void_p)
)


def _slices(total: int, most: int) -> list[slice]:
    """The fewest of at most this length, and as even as they can be."""
    count = -(-total // max(most, 1))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]


def _length(part: slice) -> int:
    return part.stop - part.start


def _address(tensor: Tensor | None, images: slice) -> int | None:
    return None if tensor is None else tensor.data_ptr() + images.start * tensor.stride(0) * tensor.itemsize


class _Slab(NamedTuple):
    """As many channels as fit in the scratch memory: some whole groups, or a part of one."""

    groups: int
    channels: slice  # of the input
    within: slice  # the same, counted within a group
    outputs: slice  # the channels that they reach


class _Work:
    """A call, in the dtype of its sums, and the way through it: by slabs, then by images, then by pixels."""

    def __init__(self, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, conv: Convolution) -> None:
        dtype = compute_dtype(input.dtype)
        self.conv, self.threads = conv, torch.get_num_threads()
        self.input, self.weight = input.to(dtype).flatten(2), weight.to(dtype).flatten(2)
        self.offset, self.mask = offset.to(dtype).contiguous(), None if mask is None else mask.to(dtype).contiguous()
        self.room = _SLAB_BYTES * self.threads // dtype.itemsize

    def slabs(self) -> Iterator[_Slab]:
        outputs, width = len(self.weight) // self.conv.groups, self.weight.shape[1]
        most = self.room // max(self.input.shape[2], outputs * self.conv.kernel)
        unit = 16 if most >= 16 and width % 16 == 0 else 1  # whole vectors
        for groups in _slices(self.conv.groups, most // width):
            for units in _slices(width // unit, most // unit):
                low, high = units.start * unit, units.stop * unit
                channels = slice(groups.start * width + low, (groups.stop - 1) * width + high)
                reached = slice(groups.start * outputs, groups.stop * outputs)
                yield _Slab(_length(groups), channels, slice(low, high), reached)

    def matrices(self, slab: _Slab) -> Tensor:
        """[groups, outputs, kernel * channels], as the columns are ordered."""
        return transpose(self.weight[slab.outputs, slab.within]).flatten(1).unflatten(0, (slab.groups, -1))

    def _tile_rows(self, slab: _Slab) -> int:
        """As many as stay in the cache; or, if the scratch memory allows, as many as the product needs."""
        row_bytes = max(_length(slab.channels) * self.conv.kernel, _length(slab.outputs)) * self.input.itemsize
        return self.threads * min(max(_CACHED_BYTES // row_bytes, _FULL_SPEED_ROWS), _TILE_BYTES // row_bytes)

    def batches(self, slab: _Slab) -> Iterator[tuple[slice, Tensor]]:
        """One image, or as many small ones as share a tile; and their cells, as [images, cells, channels]."""
        fitting = self.room // (self.input.shape[2] * _length(slab.channels))
        for images in _slices(len(self.input), min(self._tile_rows(slab) // self.conv.pixels, fitting)):
            planes = self.input[images, slab.channels]
            yield images, planes.mT if planes.stride(1) == 1 or planes.shape[1] == 1 else transpose(planes)

    def tiles(self, slab: _Slab, images: slice, cells: Tensor) -> Iterator[tuple[slice, Any, Tensor]]:
        """Each tile's pixels, its struct, and its columns as [groups, images * pixels, kernel * channels]."""
        parts, width = _slices(self.conv.pixels, self._tile_rows(slab)), self.conv.kernel * _length(slab.within)
        columns = cells.new_empty(slab.groups * len(cells) * max(map(_length, parts)) * width)
        tile = Tile(
            y=Side(**self.conv.y._asdict()),
            x=Side(**self.conv.x._asdict()),
            images=len(cells),
            first_channel=slab.channels.start,
            channels=_length(slab.channels),
            group_channels=_length(slab.within),
            offset_groups=self.conv.offset_groups,
            offset_group_channels=self.input.shape[1] // self.conv.offset_groups,
            cells=cells.data_ptr(),
            image_stride=cells.stride(0),
            cell_stride=cells.stride(1),
            offset=_address(self.offset, images),
            mask=_address(self.mask, images),
            columns=columns.data_ptr(),
        )
        for pixels in parts:
            tile.first_pixel, tile.pixels = pixels.start, _length(pixels)
            _sample(columns.dtype, tile=tile)
            yield pixels, tile, columns.resize_(slab.groups, tile.images * tile.pixels, width)  # within its memory


def deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor, conv: Convolution
) -> Tensor:
    work = _Work(input, weight, offset, mask, conv)
    output = work.input.new_empty(len(input), len(weight), conv.y.output, conv.x.output)
    for slab in work.slabs():
        matrices, is_first = work.matrices(slab).mT, slab.within.start == 0
        biases = bias[slab.outputs].to(output.dtype).reshape(slab.groups, 1, -1)
        for images, cells in work.batches(slab):
            planes = output.flatten(2)[images, slab.outputs]
            for pixels, tile, columns in work.tiles(slab, images, cells):
                # With `out`, autocast leaves the product alone, as it does torchvision's.
                products = torch.baddbmm(biases, columns, matrices, beta=int(is_first), out=output.new_empty(0))
                by_pixel = products.transpose(0, 1).reshape(tile.images, tile.pixels, -1)
                transpose(by_pixel, planes[:, :, pixels], adds=not is_first)
    return output.to(input.dtype)


def deform_conv2d_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, conv: Convolution
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    work = _Work(input, weight, offset, mask, conv)
    grad = grad.to(work.input.dtype).flatten(2)
    grad_input, grad_weight = grad.new_zeros(work.input.shape), grad.new_empty(work.weight.shape)
    grad_offset, grad_mask = grad.new_zeros(offset.shape), None if mask is None else grad.new_zeros(mask.shape)
    for slab in work.slabs():
        matrices = work.matrices(slab)
        grad_matrices = torch.zeros_like(matrices)
        for images, cells in work.batches(slab):
            planes = grad_input[images, slab.channels]
            in_place = planes.mT.is_contiguous()
            grad_cells = planes if in_place else cells.new_zeros(cells.shape)
            for pixels, tile, columns in work.tiles(slab, images, cells):
                by_pixel = transpose(grad[images, slab.outputs, pixels])
                grad_products = by_pixel.view(-1, *matrices.shape[:2]).transpose(0, 1)
                grad_matrices.baddbmm_(grad_products.mT, columns)
                torch.bmm(grad_products, matrices, out=columns)
                _spread(
                    grad.dtype,
                    tile=tile,
                    grad_cells=grad_cells.data_ptr(),
                    grad_offset=_address(grad_offset, images),
                    grad_mask=_address(grad_mask, images),
                )
            if not in_place:
                transpose(grad_cells, planes)
        transpose(grad_matrices.view(_length(slab.outputs), conv.kernel, -1), grad_weight[slab.outputs, slab.within])
    return (
        grad_input.view(input.shape).to(input.dtype),
        grad_weight.view(weight.shape).to(input.dtype),
        grad_offset.to(input.dtype),
        None if grad_mask is None else grad_mask.to(input.dtype),
    )

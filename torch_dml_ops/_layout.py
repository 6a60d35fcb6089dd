"""Dtypes and memory formats, on which the fake kernels and every backend must agree."""

import torch
from torch import Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates and sums."""
    return dtype if dtype is torch.float64 else torch.float32


def scaled_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that value_scale_2d returns."""
    return torch.float32 if dtype is torch.uint8 else dtype


def output_format(input: Tensor) -> torch.memory_format:
    """channels_last in gives channels_last out."""
    rank = input.dim()
    if rank in (4, 5) and input.stride(1) == 1 and input.shape[1] > 1 and not input.is_contiguous():
        return torch.channels_last if rank == 4 else torch.channels_last_3d
    return torch.contiguous_format


def scaled_output(input: Tensor, inverse: bool) -> Tensor:
    """The empty result of value_scale_2d, or of normalize, which keeps the order of any strides as torchvision does."""
    layout = torch.preserve_format if inverse else output_format(input)
    return torch.empty_like(input, dtype=scaled_dtype(input.dtype), memory_format=layout)

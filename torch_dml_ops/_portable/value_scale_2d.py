from functools import lru_cache

import torch
from torch import Tensor

from .._layout import compute_dtype, scaled_output


@lru_cache(maxsize=256)
def _upload(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device)


def beside(input: Tensor, values: Tensor | list[float]) -> Tensor:
    """A scale or bias on the input's device, in the dtype of its sums. Values from the host are uploaded once."""
    dtype = compute_dtype(input.dtype)
    if not isinstance(values, Tensor):
        return _upload(tuple(values), dtype, input.device)
    return _upload(tuple(values.flatten().tolist()), dtype, input.device) if values.is_cpu else values.to(dtype)


def value_scale_2d(input: Tensor, scale: Tensor | list[float], bias: Tensor | list[float], inverse: bool) -> Tensor:
    scale, bias = (beside(input, values).reshape(-1, 1, 1) for values in (scale, bias))
    output = scaled_output(input, inverse)
    return torch.div(input - bias, scale, out=output) if inverse else torch.addcmul(bias, input, scale, out=output)

"""torch-directml's `flip` crashes on a negative axis, as in torchvision's `hflip`, and on a 0-D tensor."""

import torch
from torch import Tensor

from .._originals import original


def _flip(input: Tensor, dims: list[int]) -> Tensor:
    torch.empty([1] * input.dim(), device="cpu").flip(dims)  # torch's own checks and errors
    return original("aten::flip")(input, [dim % input.dim() for dim in dims]) if input.dim() else input.clone()


KERNELS = {"aten::flip": _flip}

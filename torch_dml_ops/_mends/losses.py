"""With `reduction="none"`, the backward of torch-directml's regression losses is wrong for an uneven gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._originals import original


def _backward(name: str, grad: Tensor, input: Tensor, target: Tensor, reduction: int, *beta: Any) -> Tensor:
    if reduction:
        return original(name)(grad, input, target, reduction, *beta)
    return grad * original(name)(grad.new_ones(grad.shape), *torch.broadcast_tensors(input, target), reduction, *beta)


KERNELS = {name: partial(_backward, name) for name in ("aten::mse_loss_backward", "aten::smooth_l1_loss_backward")}

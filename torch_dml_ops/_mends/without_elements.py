"""On a tensor without elements, such as an image's missing boxes, some kernels raise, abort, or return stale memory."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._originals import library, original, overload
from . import losses, strides

_OPERATORS = """add_.Tensor sub.Tensor sub_.Tensor mm bmm addmm sum.dim_IntList mean.dim prod prod.dim_int all all.dim
    any any.dim max.dim min.dim argmax argmin mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    bitwise_not silu_ repeat"""
_OTHER_MENDS = losses.KERNELS | strides.KERNELS


def _kernel(name: str, *args: Any, **options: Any) -> Any:
    tensors = [each for each in args if isinstance(each, Tensor)]
    if all(map(Tensor.numel, tensors)) or (name == "aten::addmm" and not args[1].shape[-1]):
        return (_OTHER_MENDS.get(name) or original(name))(*args, **options)
    # No value reaches the result, so the CPU can make it from the shapes alone.
    zeros = tree_map_only(Tensor, lambda x: torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape), args)
    result = overload(name)(*zeros, **options)
    device = next(each.device for each in tensors if not each.is_cpu)
    return args[0] if result is zeros[0] else tree_map_only(Tensor, lambda x: x.to(device), result)


def _rsub(input: Tensor, number: float, alpha: float = 1) -> Tensor:
    minuend = torch.tensor(number, dtype=torch.result_type(input, number), device="cpu")
    return torch.sub(minuend.to(input.device), input, alpha=alpha)


# For good, as the overrides are: torch-directml's own calls `sub` with a kind of tensor that cannot pass into Python.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    library("aten").impl("rsub.Scalar", _rsub, "PrivateUse1")

# This module's name comes after theirs, so where two mend an operator, this kernel is the one in force.
KERNELS = {f"aten::{name}": partial(_kernel, f"aten::{name}") for name in _OPERATORS.split()}

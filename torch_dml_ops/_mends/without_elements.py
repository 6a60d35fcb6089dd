"""On a tensor without elements, such as an image's missing boxes, some kernels raise, abort, or return stale memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._originals import Kernel, original, overload

_OPERATORS = """add_.Tensor sub.Tensor sub_.Tensor mm bmm addmm sum.dim_IntList mean.dim prod prod.dim_int all all.dim
    any any.dim max.dim min.dim argmax argmin mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    bitwise_not silu_ repeat native_layer_norm native_layer_norm_backward"""


def _kernel(name: str, mend: Kernel | None, *args: Any, **options: Any) -> Any:
    tensors = [each for each in args if isinstance(each, Tensor)]
    if all(map(Tensor.numel, tensors)) or (name == "aten::addmm" and not args[1].shape[-1]):
        return (mend or original(name))(*args, **options)
    # No value reaches the result, so the CPU can make it from the shapes alone.
    zeros = tree_map_only(Tensor, lambda x: torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape), args)
    result = overload(name)(*zeros, **options)
    device = next(each.device for each in tensors if not each.is_cpu)
    return args[0] if result is zeros[0] else tree_map_only(Tensor, lambda x: x.to(device), result)


def around(mends: dict[str, Kernel]) -> dict[str, Kernel]:
    """Kernels that leave tensors with elements to the operator's other mend, if it has one."""
    names = [f"aten::{name}" for name in _OPERATORS.split()]
    return {name: partial(_kernel, name, mends.get(name)) for name in names}

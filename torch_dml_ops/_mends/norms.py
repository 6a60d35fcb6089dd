"""torch-directml's `layer_norm` removes the device unless its backward gives all three gradients, as when some weights
are frozen. `batch_norm`'s backward raises on one channel.
"""

from typing import Any

from torch import Tensor

from .._originals import original

Gradients = tuple[Tensor | None, ...]


def _layer_norm_backward(grad: Tensor, input: Tensor, shape: list[int], *args: Any) -> Gradients:
    mean, rstd, weight, bias, wanted = args
    weight = input.new_ones(shape) if weight is None else weight
    bias = input.new_zeros(shape) if bias is None else bias
    grads = original("aten::native_layer_norm_backward")(grad, input, shape, mean, rstd, weight, bias, [True] * 3)
    return tuple(each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True))


def _batch_norm_backward(*args: Any) -> Gradients:
    of_input, *of_parameters = original("aten::native_batch_norm_backward")(*args)
    return of_input, *(None if each is None else each.view(-1) for each in of_parameters)


KERNELS = {
    "aten::native_layer_norm_backward": _layer_norm_backward,
    "aten::native_batch_norm_backward": _batch_norm_backward,
}

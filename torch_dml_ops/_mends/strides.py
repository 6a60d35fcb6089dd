"""Some of torch-directml's kernels take a permuted or sliced tensor for a contiguous one."""

from functools import partial
from typing import Any

from torch import Tensor

from .._originals import original

_ACTIVATIONS = "gelu", "hardsigmoid", "hardswish", "leaky_relu", "sigmoid", "softplus", "tanh", "threshold"
# For each operator, the places of the arguments that it misreads.
_MISREAD = {
    **{f"{name}_backward": (0, 1) for name in _ACTIVATIONS},
    **dict.fromkeys(("gelu", "sinc"), (0,)),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss"), (0, 1)),
}


def _on_contiguous(name: str, places: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
    clean = (arg.contiguous() if i in places and isinstance(arg, Tensor) else arg for i, arg in enumerate(args))
    return original(name)(*clean, **kwargs)


KERNELS = {f"aten::{name}": partial(_on_contiguous, f"aten::{name}", places) for name, places in _MISREAD.items()}

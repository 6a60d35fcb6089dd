"""Some of torch-directml's in-place kernels give their tensor a new buffer, which its base and views never see."""

from functools import partial
from typing import Any

from torch import Tensor

from .._originals import original


def _write(name: str, target: Tensor, *args: Any) -> Tensor:
    # masked_scatter_ also misreads strides.
    stand_in, *clean = (arg.contiguous() if isinstance(arg, Tensor) else arg for arg in (target.data, *args))
    return target.copy_(original(name)(stand_in, *clean))


_REBINDING = "aten::masked_fill_.Scalar", "aten::masked_fill_.Tensor", "aten::masked_scatter_"
KERNELS = {name: partial(_write, name) for name in _REBINDING}

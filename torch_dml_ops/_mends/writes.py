"""Some of torch-directml's in-place kernels give their tensor a new buffer, which its base and views never see."""

from functools import partial
from typing import Any

from torch import Tensor

from .._originals import original


def _write(name: str, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return target.copy_(original(name)(target.data, *args, **kwargs))


_REBINDING = "aten::masked_fill_.Scalar", "aten::masked_fill_.Tensor"
KERNELS = {name: partial(_write, name) for name in _REBINDING}

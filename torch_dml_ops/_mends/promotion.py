"""Given two dtypes, torch-directml misreads a broadcast operand, and drops a number's fraction beside integers."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from .._originals import original

_OPERATORS = [
    *(f"{name}.{form}_out" for name in ("eq", "ne", "lt", "le", "gt", "ge") for form in ("Scalar", "Tensor")),
    *(
        f"{name}.out"
        for name in ("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "addcmul", "addcdiv", "atan2")
    ),
    "pow.Tensor_Scalar_out",
    "pow.Tensor_Tensor_out",
]


def _promoted(name: str, *operands: Any, **options: Any) -> Tensor:
    pairs = [(operands[0], each) for each in operands[1:] if each is not None]
    dtype = reduce(torch.promote_types, [torch.result_type(a, b) for a, b in pairs], torch.bool)
    alike = (each if getattr(each, "is_cpu", True) else each.to(dtype) for each in operands)
    return original(name)(*alike, **options)


KERNELS = {f"aten::{name}": partial(_promoted, f"aten::{name}") for name in _OPERATORS}

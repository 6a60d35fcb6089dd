"""torch-directml's arithmetic is right for device tensors of one dtype, and for floats with a number second.

Otherwise it takes integers through float32, swaps a first operand that is on the CPU, or makes a product with a bool
a bool. Its rounded divisions miss exact multiples.
"""

from functools import partial

import torch
from torch import Tensor

from .._directml.divide import divide as divide_integers
from .._originals import Kernel, original
from ._shared import write

Operand = Tensor | float


def _on_device(operand: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not isinstance(operand, Tensor):
        operand = torch.tensor(operand, dtype=torch.float64 if isinstance(operand, float) else None, device="cpu")
    if operand.is_cpu and operand.dim():
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {device} and cpu")
    return operand.to(dtype).to(device)


def _alike(first: Operand, second: Operand, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    device = next(each.device for each in (first, second) if isinstance(each, Tensor) and not each.is_cpu)
    return _on_device(first, dtype, device), _on_device(second, dtype, device)


def _store(out: Tensor, result: Tensor) -> Tensor:
    return write(out, result.to(out.dtype) if torch.can_cast(result.dtype, out.dtype) else result)


def _fits(operand: Operand, out: Tensor) -> bool:
    return isinstance(operand, Tensor) and operand.dtype is out.dtype and not operand.is_cpu


def _elementwise(name: str, first: Operand, second: Operand, *, out: Tensor, **options: float) -> Tensor:
    if out.is_floating_point() and _fits(first, out) and (_fits(second, out) or getattr(second, "is_cpu", True)):
        return original(name)(first, second, out=out, **options)
    dtype = torch.promote_types(torch.result_type(first, second), out.dtype)
    first, second = _alike(first, second, torch.float32 if dtype is torch.float16 else dtype)
    if not dtype.is_floating_point:  # only their plain sum and product are exact
        factor = options.pop("alpha", 1)
        if name == "aten::sub.out":
            name, factor = "aten::add.out", -factor
        second = second if factor == 1 else second * factor
    if first.dtype is out.dtype:
        return original(name)(first, second, out=out, **options)
    return _store(out, original(name)(first, second, out=first.new_empty(out.shape), **options))


def _rsub(input: Tensor, number: float, alpha: float = 1) -> Tensor:
    return torch.sub(*_alike(number, input, torch.result_type(input, number)), alpha=alpha)


def _neg(input: Tensor, *, out: Tensor) -> Tensor:
    return original("aten::neg.out")(input, out=out) if input.is_floating_point() else torch.mul(input, -1, out=out)


def _quotient(first: Operand, second: Operand, rounding_mode: str | None = "floor") -> Tensor:
    dtype = torch.result_type(first, second)
    dividend, divisor = _alike(first, second, dtype)
    if rounding_mode is None:
        return dividend / divisor
    if dtype.is_floating_point:
        exact = dividend.float() / divisor.float() if dtype is torch.float16 else dividend / divisor
        return (exact.floor() if rounding_mode == "floor" else exact.abs().floor() * exact.sign()).to(dtype)
    dividend, divisor = (each.contiguous() for each in torch.broadcast_tensors(dividend.long(), divisor.long()))
    if divisor.numel() and ((divisor == 0).any() if isinstance(second, Tensor) else second == 0):
        raise RuntimeError("ZeroDivisionError")
    return divide_integers(dividend, divisor, rounding_mode).to(dtype)


def _divide(first: Operand, second: Operand, *, out: Tensor, **rounding_mode: str | None) -> Tensor:
    return _store(out, _quotient(first, second, **rounding_mode))


def _remainder(first: Operand, second: Operand, *, out: Tensor) -> Tensor:
    dividend, divisor = _alike(first, second, out.dtype)
    if out.is_floating_point():
        return original("aten::remainder.Tensor_out")(*torch.broadcast_tensors(dividend, divisor), out=out)
    return _store(out, dividend - _quotient(first, second) * divisor)


KERNELS: dict[str, Kernel] = {
    **{f"aten::{name}.out": partial(_elementwise, f"aten::{name}.out") for name in ("add", "sub", "mul", "div")},
    "aten::rsub.Scalar": _rsub,
    "aten::neg.out": _neg,
    "aten::div.out_mode": _divide,
    "aten::floor_divide": _quotient,
    "aten::floor_divide.out": _divide,
    "aten::floor_divide_.Tensor": lambda input, other: _divide(input, other, out=input),
    "aten::remainder.Tensor_out": _remainder,
}

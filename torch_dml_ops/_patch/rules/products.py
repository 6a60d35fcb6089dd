"""Products of matrices, and distances."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..envelope import Envelope
from ..repairs import contiguous, in_float32
from ..rule import GENERIC, Rule, without_out
from ..tensors import broadcast, require, required

aten = torch.ops.aten
_DIFFERENCES_AT_ONCE = 2**24


def _product_shape(a: Tensor, b: Tensor, axes: int) -> tuple[int, ...] | None:
    fits = a.dim() == b.dim() == axes and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    return (*a.shape[:-1], b.shape[-1]) if fits else None


def _shape(call: Call) -> tuple[int, ...] | None:
    *added, a, b = call.inputs().values()
    shape = _product_shape(a, b, 3 if "bmm" in call.op.name() else 2)
    return shape if shape and all(broadcast(each.shape, shape) == shape for each in added) else None


def _has_no_factors(call: Call) -> bool:
    """`alpha` and `beta` of 1."""
    return call.arguments.get("alpha", 1) == call.arguments.get("beta", 1) == 1


def _of_nothing(axes: int, a: Tensor, b: Tensor) -> Tensor:
    shape = required(_product_shape(a, b, axes))
    require(a.dtype is b.dtype and not (a.numel() and b.numel()), "DirectML multiplies only floats")
    return a.new_zeros(shape)


def _add_product(multiply: Any, input: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    require(input.is_floating_point() and input.dtype is a.dtype is b.dtype, "DirectML multiplies only floats")
    product = multiply(a.float(), b.float()) * alpha
    require(broadcast(input.shape, product.shape) == product.shape)
    return (product.add_(input, alpha=beta) if beta else product).to(input.dtype)  # with 0, NaN does not spread


def _matrix_by_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    require(matrix.dim() == 2 and vector.dim() == 1)
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    require(a.dim() == 1 and a.shape == b.shape and a.dtype is b.dtype is not torch.bool)
    return (a.float() * b.float()).sum().to(a.dtype) if a.is_floating_point() else (a * b).sum(dtype=a.dtype)


def _linear_backward(input: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    rows = grad.reshape(-1, len(weight))
    return grad @ weight, rows.t() @ input.reshape(len(rows), weight.shape[1]), rows.sum(0)


def _differences(x1: Tensor, x2: Tensor, batch: torch.Size) -> Iterator[Tensor]:
    """[batch, some rows of x1, the rows of x2, columns] in float32, until x1 is used up."""
    x1, x2 = (x.float().expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (x1, x2))
    for rows in x1.split(max(_DIFFERENCES_AT_ONCE // x2.numel(), 1), 1):
        yield rows.unsqueeze(2) - x2.unsqueeze(1)


def _slopes(differences: Tensor, p: float) -> Tensor:
    """Of each norm, by each of its differences."""
    if p in (0, 1):
        return differences.sign() * p
    sizes, norms = differences.abs(), torch.linalg.vector_norm(differences, p, -1, True)
    if p == math.inf:
        return differences.sign().masked_fill(sizes != norms, 0)
    return (differences.sign() * (sizes / norms).pow(p - 1)).masked_fill(sizes == 0, 0)


def _cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    require(min(x1.dim(), x2.dim()) >= 2 and x1.shape[-1] == x2.shape[-1] and p >= 0)
    require(x1.is_floating_point() and x2.is_floating_point())
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    shape = *batch, x1.shape[-2], x2.shape[-2]
    if not x1.numel() or not x2.numel():
        return x1.new_zeros(shape)
    norms = [torch.linalg.vector_norm(some, p, -1) for some in _differences(x1, x2, batch)]
    return torch.cat(norms, 1).to(x1.dtype).view(shape)


def _cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, distances: Tensor) -> Tensor:
    batch = grad.shape[:-2]
    shape = *batch, *x1.shape[-2:]
    if not x1.numel() or not x2.numel():
        return x1.new_zeros(shape)
    grad, sums, done = grad.float().reshape(-1, *grad.shape[-2:], 1), [], 0
    for some in _differences(x1, x2, batch):
        sums.append((_slopes(some, p) * grad.narrow(1, done, some.shape[1])).sum(2))
        done += some.shape[1]
    return torch.cat(sums, 1).to(x1.dtype).view(shape)


_PRODUCT = Envelope(strided=["self", "mat1", "mat2", "batch1", "batch2"], shape=_shape, when=_has_no_factors)
_REPAIRS = in_float32, contiguous
_EMPTY = "Raises on a tensor without elements"

RULES = [
    Rule(aten.mm.out, stock=_PRODUCT, repairs=_REPAIRS, instead=partial(_of_nothing, 2), why=_EMPTY),
    Rule(aten.bmm.out, stock=_PRODUCT, repairs=_REPAIRS, instead=partial(_of_nothing, 3), why=_EMPTY),
    Rule(aten.addmm.out, stock=_PRODUCT, repairs=_REPAIRS, instead=partial(_add_product, torch.mm), why=_EMPTY),
    Rule(aten.baddbmm.out, stock=_PRODUCT, repairs=_REPAIRS, instead=partial(_add_product, torch.bmm), why=_EMPTY),
    Rule(
        aten.matmul.out, instead=without_out(aten.matmul), takes_float64=True, why="torch's own kernel needs a storage"
    ),
    Rule(aten.addmv.out, instead=partial(_add_product, _matrix_by_vector), why="Has no kernel"),
    Rule([aten.dot.default, aten.dot.out], instead=_dot, why="It is a product and a sum"),
    Rule([aten.linear.out, aten.linear_backward.out], borrowed=GENERIC, why="Ignores the strides of `out`"),
    Rule(aten.linear_backward.default, instead=_linear_backward, on_cpu=_linear_backward, why="It is two products"),
    Rule(
        [aten._cdist_forward.default, aten._cdist_forward.out],
        instead=_cdist,
        why="Wrong unless p is 2, and raises on unequal row counts",
    ),
    Rule(aten._cdist_backward.default, instead=_cdist_backward, why="Has no kernel"),
]

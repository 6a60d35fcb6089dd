"""The CPU's answer to one call of an operator, and how far the GPU's may be from it."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from .._patch.call import Call
from .snapshots import error, largest
from .trips import download

aten = torch.ops.aten
Operands = tuple[Any, dict[str, Any]]

TIE = "puts equal or unsorted values in another order, which is no fault"
# They return memory that nothing has written.
_UNSET = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}
# Their other results are for their own backward, and each backend has its own idea of them.
_FIRST_RESULT = {aten.native_batch_norm, aten.log_sigmoid_forward, aten.nll_loss_forward, aten.nll_loss2d_forward}
# Rounding is up to this many times what the CPU's result moves when the operands move by these shares.
_MARGIN = 8
_NUDGES = {torch.float64: 2e-15, torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def type_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _converted(operands: Operands, function: Callable[[Tensor], Tensor]) -> Operands:
    """For the same call on the CPU. A tensor that is given twice stays one tensor."""
    made: dict[int, Tensor] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return made[id(value)] if id(value) in made else made.setdefault(id(value), function(value))
        if isinstance(value, torch.Generator):
            return torch.Generator().set_state(value.get_state())
        return torch.device("cpu") if isinstance(value, torch.device) else value

    return tree_map(convert, operands)


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _nudged(sign: int, generator: torch.Generator, tensor: Tensor) -> Tensor:
    if tensor.dtype not in _NUDGES:
        return tensor.clone()
    signs = torch.randint(2, tensor.shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
    return tensor.clone().copy_(tensor * (1 + sign * _NUDGES[tensor.dtype] * signs))


class Reference:
    """Make it before the GPU's call, which may write to its operands. It raises whatever the CPU raises."""

    def __init__(self, op: OpOverload, operands: Operands) -> None:
        self.op = op
        # A view computes nothing, and reading its base for each one could take far longer than the model.
        self.computes = not (op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _UNSET)
        self.operands = args, kwargs = _converted(operands, download if self.computes else _stand_in)
        self.call = Call(op, *args, **kwargs)
        self.expected = self._run(Tensor.clone)

    def _run(self, prepare: Callable[[Tensor], Tensor]) -> list[Tensor]:
        operands = args, kwargs = _converted(self.operands, prepare)
        with torch.random.fork_rng([], device_type="cuda"):  # DirectML takes its draws from the CPU's generator
            return self._outcome(self.op(*args, **kwargs), operands)

    def _outcome(self, result: Any, operands: Operands) -> list[Tensor]:
        """The results, and then the operands: some kernels write to them without saying so."""
        results = tree_leaves(result)[: 1 if self.op.overloadpacket in _FIRST_RESULT else None]
        if mask := self.call.arguments.get("output_mask"):
            results = [each for each, is_wanted in zip(results, mask, strict=False) if is_wanted]
        if torch.Tag.data_dependent_output in self.op.tags:  # a number, as from item()
            results = [torch.tensor(each, device="cpu") for each in results]
        others = [each for each in tree_leaves(operands) if not any(each is result for result in results)]
        return [each for each in results + others if isinstance(each, Tensor)]

    def problem(self, result: Any, operands: Operands, tolerance: float) -> str | None:
        """What is wrong with the GPU's result, and with its operands after the call."""
        if not self.computes:
            return None
        found = [download(each) for each in self._outcome(result, operands)]
        for got, want in zip_longest(map(type_of, found), map(type_of, self.expected), fillvalue="nothing"):
            if got != want:
                return f"gives {got} where the CPU gives {want}"
        errors = dict(enumerate(map(error, found, self.expected)))
        errors = {n: each for n, each in errors.items() if each > max(tolerance, _NUDGES.get(found[n].dtype, 0))}
        if errors and self._is_a_tie(found):
            return TIE
        beyond = [each for n, each in errors.items() if not self._is_rounding(found[n], n)]
        return f"has an error of {max(beyond):.1e}" if beyond else None

    def _is_rounding(self, got: Tensor, place: int) -> bool:
        """In a sum that cancels, rounding can be larger than the result."""
        if got.dtype not in _NUDGES:
            return False
        want = self.expected[place].double()
        try:
            up, down = (self._run(partial(_nudged, sign, torch.Generator().manual_seed(0)))[place] for sign in (1, -1))
            # A step, as in floor, lies on one side only. So the lesser of two opposite moves excuses no wrong step.
            moved = largest(torch.minimum((up - want).abs(), (down - want).abs()))
        except Exception:  # the nudge left the operator's domain, or changed the result's shape
            return False
        return torch.allclose(got.double(), want, 0, _MARGIN * moved, equal_nan=True)

    def _is_a_tie(self, found: list[Tensor]) -> bool:
        """Whether a sort has only made another of the choices that torch leaves open."""
        if self.op.overloadpacket not in (aten.topk, aten.sort) or self.call.arguments.get("stable"):
            return False
        (values, indices), right, input, axis = found[:2], self.expected[0], self.call.self, self.call.dim
        if not indices.numel() or not indices.dim() or indices.min() < 0 or indices.max() >= input.shape[axis]:
            return False
        if error(input.gather(axis, indices), values) or not indices.sort(axis).values.diff(dim=axis).all():
            return False
        if not self.call.arguments.get("sorted", True):
            values, right = values.sort(axis).values, right.sort(axis).values
        return not error(values, right)

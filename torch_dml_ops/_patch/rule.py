"""What happens to a call of an operator on DirectML."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket

from .call import outs, written
from .envelope import Envelope
from .repairs import Repair
from .tensors import require, write

Kernel = Callable[..., Any]

# For `borrowed`: torch's kernel for any backend, and its kernel for the CPU where that only calls other operators.
GENERIC, CPUS = DispatchKey.PrivateUse2, DispatchKey.CPU


@dataclass
class Rule:
    """The first of these that can take a call gets it. If none can, it goes through the CPU."""

    ops: OpOverload | Sequence[OpOverload]
    _: KW_ONLY
    why: str  # calls are kept from torch-directml
    view: str | None = None  # a function of csrc/directml/views.cpp
    borrowed: DispatchKey | None = None  # a kernel of torch's own, which takes every call
    stock: Envelope | None = None  # torch-directml's kernel
    repairs: Sequence[Repair] = ()
    instead: Kernel | None = None  # a composition or a shader, which may raise `Unsupported`
    takes_float64: bool = False  # `instead` does no arithmetic on it, or finds its own way
    keeps_format: bool = False  # whether the CPU gives channels_last for channels_last, where the routes do not
    on_cpu: Kernel | None = None  # where the CPU knows the operator by another name

    def operators(self) -> Sequence[OpOverload]:
        return [self.ops] if isinstance(self.ops, OpOverload) else self.ops

    def kernel(self, op: OpOverload) -> Kernel | None:
        """`instead`, in the operator's form: one that returns its result also serves `out=` and in-place forms."""
        kernel = decomposed(op) if self.instead is decomposed else self.instead
        if kernel is None or not written(op) or self.instead is decomposed:
            return kernel
        parameters = inspect.signature(kernel).parameters
        if len(outs(op)) == 1 and "out" in parameters:  # whatever the operator calls it
            return lambda *args, **options: kernel(*args, out=options.pop(outs(op)[0]), **options)
        if outs(op):
            return kernel if outs(op)[0] in parameters else _with_outs(kernel, outs(op))
        return (lambda self, *args: kernel(self, *args, out=self)) if "out" in parameters else kernel


@dataclass
class Repeated(Rule):
    """A rule whose route rests on nothing but the call's signature, so that its recording may be repeated natively."""

    _: KW_ONLY
    any_numbers: bool = False  # whether it treats all ordinary floats alike, and only hands them on to its shader


def _with_outs(kernel: Kernel, names: Sequence[str]) -> Kernel:
    def form(*args: Any, **options: Any) -> Any:
        targets = [options.pop(name) for name in names]
        results = kernel(*args, **options)
        return write(targets[0], results) if len(names) == 1 else tuple(map(write, targets, results))

    return form


def without_out(op: OpOverloadPacket) -> Kernel:
    """For an `out=` form: the one that returns its result."""
    return lambda *args, **options: op(*args, **options)


def decomposed(op: OpOverload) -> Kernel:
    """torch's decomposition, for floats."""
    decomposition = decomposition_table[op]

    def kernel(*args: Any, **options: Any) -> Any:
        first = next(each for each in args if isinstance(each, Tensor))
        require(first.is_floating_point(), "it has a route on the GPU only for floats")
        return decomposition(*args, **options)

    return kernel

"""Finds the first call of an operator on the GPU whose result is not the CPU's for the same operands."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .lines import Lines
from .reference import TIE, Reference, type_of
from .report import OperatorCall
from .trips import Trips, is_unmended, lacks_a_kernel


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"{type_of(value)}{strides}{' on the CPU' * value.is_cpu}"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, (list, tuple)) else repr(value)


class Audit(TorchDispatchMode):
    """It only watches: the run carries on with the GPU's own results."""

    supports_higher_order_operators = True
    only_watches = True  # so our functions take the kernels that they would take without it

    def __init__(self, device: torch.device, tolerance: float, trips: set[Trips]) -> None:
        super().__init__()
        self.device, self.tolerance, self.trips, self.lines = device, tolerance, trips, Lines()
        self.fault: OperatorCall | None = None
        self.tie: OperatorCall | None = None

    @torch._disable_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line, operands = self.lines.current(), (args, kwargs := kwargs or {})
        leaves = tree_leaves(operands)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        devices = {each.device.type for each in tensors} | {x.type for x in leaves if isinstance(x, torch.device)}
        if not isinstance(op, OpOverload) or self.device.type not in devices - {"cpu"}:
            return op(*args, **kwargs)
        if is_unmended(self.device) and lacks_a_kernel(op):
            self.trips.add(Trips(op._schema.name))
        # After a fault, an operand may hold indices that would crash the CPU's kernel.
        if self.fault or any(each.layout is not torch.strided or each.is_nested for each in tensors):
            return op(*args, **kwargs)
        try:
            reference = Reference(op, operands)
        except Exception:  # the CPU has no such kernel, or the call is the program's own mistake
            reference = None
        if reference is None:
            return op(*args, **kwargs)

        node = torch._C._current_autograd_node()
        noted = partial(
            OperatorCall,
            str(op),
            tuple(each.dtype for each in tensors),
            tuple(tuple(each.shape) for each in tensors),
            *line,
            ", ".join([*map(_shown, args), *(f"{name}={_shown(each)}" for name, each in kwargs.items())]),
            node.name() if node else None,
        )
        try:
            result = op(*args, **kwargs)
        except Exception as exception:
            self.fault = noted(f"raises {type(exception).__name__}")
            raise
        if (problem := reference.problem(result, operands, self.tolerance)) == TIE:
            self.tie = self.tie or noted(problem)
        elif problem:
            self.fault = noted(problem)
        return result

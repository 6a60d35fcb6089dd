"""Copies of the user's model and inputs, and the guard that keeps a run from the model itself."""

import copy
import gc
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .contents import contents, tensors


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    new = tensor.detach().to("cpu", copy=True).to(device)
    return (nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new).requires_grad_(tensor.requires_grad)


def copy_inputs(inputs: tuple[Any, dict[str, Any]], device: torch.device) -> tuple[Any, dict[str, Any]]:
    """A deep copy, whose tensors are leaves on `device`."""
    originals = tensors(inputs)
    moved = {id(tensor): _moved(tensor, device) for tensor in originals.values()}
    twin, made = _deep_copy(inputs, "the inputs", dict(moved)), set(map(id, moved.values()))
    for path, tensor in (tensors(twin[0], "args") | tensors(twin[1], "kwargs")).items():
        if id(tensor) not in made:
            raise TypeError(f"compare: cannot move {path}, as the object that holds it has its own way of being copied")
    return twin


def _deep_copy(value: Any, name: str, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except TypeError as error:
        raise TypeError(f"compare: cannot copy {name}: {error}") from error


def _globals(function: FunctionType) -> dict[str, Any]:
    """Those that its code names."""

    def names(code: CodeType) -> set[str]:
        return set(code.co_names).union(*(names(each) for each in code.co_consts if isinstance(each, CodeType)))

    return {name: function.__globals__[name] for name in names(function.__code__) & function.__globals__.keys()}


def _reached(value: Any) -> list[Any]:
    """The value, and all that it leads to through functions and plain containers."""
    found, waiting = {}, [value]
    while waiting:
        if id(value := waiting.pop()) in found:
            continue
        found[id(value)] = value
        if isinstance(value, FunctionType):
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, *_globals(value).values()]
        elif isinstance(value, (CellType, MethodType, partial, list, tuple, dict)):
            waiting += gc.get_referents(value)
    return list(found.values())


def copy_model(model: nn.Module, device: torch.device) -> nn.Module:
    """deepcopy shares functions, so one such as `lambda x: self.layer(x)` is made again, around the copy."""
    held = [each for _, each in contents(model, "")]
    # As under model.to(), a plain attribute on the CPU stays there.
    memo: dict[int, Any] = {id(x): _moved(x, x.device if x.is_cpu else device) for x in held if isinstance(x, Tensor)}
    own = set(map(id, [*model.modules(), *model.parameters(), *model.buffers()]))

    def is_bound(value: Any) -> bool:
        return not own.isdisjoint(map(id, _reached(value)))

    def rebound(value: Any) -> Any:
        return _deep_copy(value, "model", memo) if is_bound(value) else value

    reached = _reached([each for each in held if isinstance(each, FunctionType)])
    functions = [each for each in reached if isinstance(each, FunctionType) and is_bound(each)]
    for old in functions:
        cells = tuple(CellType() if is_bound(cell) else cell for cell in old.__closure__ or ())
        memo[id(old)] = FunctionType(old.__code__, dict(old.__globals__), old.__name__, None, cells)
    twin = _deep_copy(model, "model", memo)
    for old in functions:
        new = memo[id(old)]
        new.__globals__.update({name: rebound(value) for name, value in _globals(old).items()})
        new.__defaults__, new.__kwdefaults__ = rebound(old.__defaults__), rebound(old.__kwdefaults__)
        vars(new).update(vars(old))
        for cell, old_cell in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
            if cell is not old_cell:
                cell.cell_contents = rebound(old_cell.cell_contents)
    return twin.to(device)


class Escape(TypeError):
    """A copy has found a way to the user's own model."""


class Guard(TorchDispatchMode):
    """Stops a call before it can use or change the model's own parameters and buffers."""

    only_watches = True
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}

    @torch._disable_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for operand in tree_leaves((args, kwargs)):
            if name := self.names.get(id(operand)):
                raise Escape(
                    f"compare: a copy of the model still uses the original's {name!r}, as through a global variable; "
                    "reach it through self"
                )
        return op(*args, **kwargs or {})

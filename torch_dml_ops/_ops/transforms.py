"""Takes an operator through the innermost of torch.func's transforms, and hands it to the next.

torch does this for an autograd.Function too, but not through `functionalize`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter as innermost
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only


def through(operator: Any, args: tuple[Any, ...]) -> Any:
    layer: Any = innermost()
    args = tree_map_only(Tensor, _functorch.unwrap_if_dead, args)
    if layer.key() == _functorch.TransformType.Vmap:
        return _through_vmap(operator, layer, args)
    if layer.key() == _functorch.TransformType.Functionalize:
        wrapper = FunctorchFunctionalizeAPI(layer)
        for arg in args:
            if isinstance(arg, Tensor) and torch._is_functional_tensor(arg):
                torch._sync(arg)  # a view must see the writes to its base
        with wrapper.redispatch_to_next():
            result = operator.op(*wrapper.unwrap_tensors(args))
        return wrapper.wrap_tensors(result)
    with enable_single_level_autograd_function():
        return operator.differentiate(*layer.lift(args, {})[0])


def below_derivative(op: Any, args: tuple[Any, ...]) -> Any:
    """The forward that `grad` or `jvp` records. Outer transforms must still see it."""
    layer = innermost()
    values = tree_map_only(Tensor, lambda arg: _functorch._unwrap_for_grad(arg, layer.level()), args)
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), layer.lower():
        result = op(*values)
    return tree_map_only(Tensor, lambda each: _functorch._wrap_for_grad(each, layer.level()), result)


def _through_vmap(operator: Any, layer: Any, args: tuple[Any, ...]) -> Any:
    """One call where only the first argument is batched, and otherwise one for each sample."""
    pairs = [_functorch._unwrap_batched(arg, layer.level()) if isinstance(arg, Tensor) else (arg, None) for arg in args]
    values, dims = zip(*pairs, strict=True)
    with layer.lower():
        if all(dim is None for dim in dims):
            return operator.op(*values)
        if operator.on_batch and all(dim is None for dim in dims[1:]):
            result = operator.on_batch(values[0].movedim(dims[0], 0), *values[1:])
        else:
            columns = [[value] * layer.batch_size() if dim is None else value.unbind(dim) for value, dim in pairs]
            results, stack = list(map(operator.op, *columns)), partial(_stack, operator.op)
            result = stack(results) if isinstance(results[0], Tensor) else tuple(map(stack, zip(*results, strict=True)))
    return tree_map_only(Tensor, lambda each: _functorch._add_batch_dim(each, 0, layer.level()), result)


def _stack(op: Any, results: Any) -> Tensor:
    if any(each.shape != results[0].shape for each in results):
        raise ValueError(f"{op.name()}: vmap needs results of one shape, not {[list(each.shape) for each in results]}")
    return torch.stack(results)

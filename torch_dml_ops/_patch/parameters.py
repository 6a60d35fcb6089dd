"""A parameter stays the same object when its module moves to or from DirectML, as it does with CUDA.

torch cannot assign data across the two kinds of tensor, so it makes a new parameter for each use of the old one. That
unties shared weights, and leaves an optimizer with parameters that the model no longer has.
"""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor
from torch.nn import Module

from .storage import is_opaque

_apply = Module._apply


def _has_crossed(old: Tensor, new: Tensor) -> bool:
    return is_opaque(old) != is_opaque(new) and not (old.is_meta or new.is_meta)


def _take_over(old: Tensor, new: Tensor) -> None:
    """Gives `old` the data and the gradient of `new`."""
    torch.clear_autocast_cache()  # its weak references forbid a swap
    torch._C._swap_tensor_impl(old, new)
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if (hooks := getattr(old, name)) is not None:
            setattr(old, name, hooks)  # which registers them with the new data


@wraps(_apply)
def _apply_in_place(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
    if torch.__future__.get_overwrite_module_params_on_conversion():
        return _apply(self, fn, recurse)
    for child in self.children() if recurse else ():
        child._apply(fn)
    # After the children, which may have moved a parameter that they share with this module.
    before, moved = dict(self._parameters.items()), set()
    _apply(self, fn, False)
    for name, old in before.items():
        new = self._parameters[name]
        if old is not None and new is not None and (id(old) in moved or _has_crossed(old, new)):
            if id(old) not in moved:
                _take_over(old, new)
            moved.add(id(old))
            self._parameters[name] = old
    return self


def install() -> None:
    Module._apply = _apply_in_place  # type: ignore[method-assign]

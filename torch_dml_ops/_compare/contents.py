"""Looks into any Python value, for the tensors and other data that it holds."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

PLAIN = type(None), int, float, complex, str, bytes, torch.dtype, torch.layout
CODE = type, ModuleType, FunctionType, BuiltinFunctionType
_WHOLE = *PLAIN, *CODE, Tensor, torch.device, torch.Generator


def _attributes(value: Any) -> dict[str, Any]:
    members = (each for cls in type(value).__mro__ if "__slots__" in vars(cls) for each in vars(cls).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType) and hasattr(value, name)]
    found = {name: getattr(value, name) for name in slots} | dict(getattr(value, "__dict__", {}))
    return {f".{name}": part for name, part in found.items()}


def _parts(value: Any) -> dict[str, Any] | None:
    """Each under the step that leads to it. None if the value does not show all that it holds."""
    attributes = _attributes(value)
    if isinstance(value, Mapping):
        if all(isinstance(key, (str, int)) for key in value):
            return {f"[{key!r}]": part for key, part in value.items()} | attributes
        return {".items()": list(value.items())} | attributes
    if isinstance(value, (list, tuple, deque, set, frozenset)):
        items: Any = value
        if isinstance(value, (set, frozenset)):  # equal sets can have different orders
            items = sorted(value, key=lambda each: repr(each) if isinstance(each, PLAIN) else "")
        return {f"[{place}]": part for place, part in enumerate(items)} | attributes
    if isinstance(value, np.ndarray):
        return {"": value.tolist()} if value.dtype.hasobject else None
    # A class that is written in C shows its data only to pickle.
    try:
        if isinstance(recipe := value.__reduce_ex__(4), str):
            return {"": recipe}
    except Exception:
        return None
    _, arguments, *rest = recipe
    state = [list(each) if isinstance(each, Iterator) else each for each in rest[bool(attributes) :]]
    return attributes | {".<state>": [each for each in arguments if not isinstance(each, type)] + state}


def contents(value: Any, path: str, is_whole: Callable[[Any], bool] = lambda _: False) -> Iterator[tuple[str, Any]]:
    """Everything in a value that has no parts, or hides them, each with a path such as "output['boxes'][0]"."""
    seen: dict[int, Any] = {}  # it holds the values, so that no temporary's id is used again
    waiting = [(path, value)]
    while waiting:
        path, value = waiting.pop()
        if id(value) in seen:
            continue
        if isinstance(value, _WHOLE) or is_whole(value) or (parts := _parts(value)) is None:
            yield path, value
        else:
            seen[id(value)] = value
            waiting += [(path + step, part) for step, part in reversed(parts.items())]


def tensors(value: Any, path: str = "") -> dict[str, Tensor]:
    return {path: each for path, each in contents(value, path) if isinstance(each, Tensor)}

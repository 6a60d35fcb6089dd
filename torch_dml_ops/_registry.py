"""Operators by name, and registrations that are never removed."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload


def overload(name: str) -> OpOverload:
    """The operator for a name such as "aten::add.Tensor"."""
    space, _, rest = name.partition("::")
    packet, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), variant or "default")


@cache
def _library(namespace: str) -> Any:
    """Not a `torch.library.Library`, which refuses to repeat a registration."""
    return torch._C._dispatch_library("IMPL", namespace, "")


def register(name: str, key: DispatchKey, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library(name.partition("::")[0]).impl(name, key.name, kernel, with_keyset)

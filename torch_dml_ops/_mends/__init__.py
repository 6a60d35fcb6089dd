"""Kernels that stand in for torch-directml's wrong ones. Each module holds one kind of fault, in `KERNELS`."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any


def kernels() -> dict[str, Callable[..., Any]]:
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {name: kernel for module in modules for name, kernel in getattr(module, "KERNELS", {}).items()}

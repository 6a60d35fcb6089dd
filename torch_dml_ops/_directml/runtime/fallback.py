"""The one way from DirectML through the CPU, its record, and the warning that a slower route gives."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

from . import memory

FORCE_VARIABLE = "TORCH_DML_OPS_FORCE_CPU"


class Trip(NamedTuple):
    operator: str
    reason: str


calls: Counter[Trip] = Counter()  # through the CPU, since the process began
bytes_read: Counter[Trip] = Counter()
_warned: set[str] = set()


class Unsupported(Exception):
    """The GPU cannot do this call. The message says why, and is the same for all such calls."""


class Broken(Unsupported):
    """A descriptor or a shader failed on this adapter. The message names it, whichever operator needed it."""


def forced() -> set[str]:
    """The names that the user has sent through the CPU. "1" stands for all of this package's own kernels."""
    return set(os.environ.get(FORCE_VARIABLE, "").replace(",", " ").split()) - {"0"}


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(f"torch_dml_ops: {message}", RuntimeWarning, stacklevel=3)
        _warned.add(message)


def through_cpu(
    operator: str,
    reason: Unsupported,
    device: torch.device,
    kernel: Callable[..., Any],
    *args: Any,
    quiet: bool = False,
) -> Any:
    """kernel(*args) on copies of the tensors, with the results on the device. Reading nothing back is not a trip."""
    copies: dict[int, Tensor] = {}

    def download(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu and id(tensor) not in copies:
            # Some of the CPU's kernels misread other strides too.
            layout = suggest_memory_format(tensor) if memory.has_true_views else torch.contiguous_format
            copies[id(tensor)] = tensor.cpu().contiguous(memory_format=layout)
        return copies.get(id(tensor), tensor)

    with torch._C._DisableAutocast():
        result = kernel(*tree_map_only(Tensor, download, args))
    result = tree_map_only(Tensor, lambda tensor: tensor.to(device), result)
    if size := sum(copy.nbytes for copy in copies.values()):
        trip = Trip(operator, str(reason))
        calls[trip] += 1
        bytes_read[trip] += size
        if not quiet:
            subject = "a call" if isinstance(reason, Broken) else operator
            warn_once(f"{subject} goes through the CPU, which is slow: {reason}")
    return result

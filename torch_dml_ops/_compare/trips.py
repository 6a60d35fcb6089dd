"""What went through the CPU during a run."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._directml.runtime import fallback

_KEYS = (
    "PrivateUse1",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
_THEIR_WARNING = r"The operator '(\S+)' is not currently supported on the DML backend"


class Trips(NamedTuple):
    """Of one operator, for one reason. Those that torch-directml makes by itself cannot be counted."""

    operator: str
    reason: str = "torch-directml has no kernel for it"
    calls: int | None = None
    size: int | None = None

    def __str__(self) -> str:
        counts = f", {self.calls} call{'s' * (self.calls > 1)}, {self.size:,} bytes read back" if self.calls else ""
        return f"{self.operator}{counts}: {self.reason}"


def is_unmended(device: torch.device) -> bool:
    return device.type == "privateuseone" and "torch_dml_ops._patch.dispatcher" not in sys.modules


def lacks_a_kernel(op: torch._ops.OpOverload) -> bool:
    """Outside ATen, torch-directml sends such an operator through the CPU without its warning."""
    return op.namespace != "aten" and not any(
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in _KEYS
    )


def download(tensor: Tensor) -> Tensor:
    """A copy on the CPU. Any trip that this takes is not the model's, and is struck from the record."""
    records = [(record, record.copy()) for record in (fallback.calls, fallback.bytes_read)]
    copy = tensor.detach().to("cpu", copy=True)
    for record, before in records:
        record &= before
    return copy


@contextlib.contextmanager
def recording(trips: set[Trips], device: torch.device) -> Iterator[None]:
    """The report lists the trips, so their warnings are not shown."""
    calls, sizes, always = fallback.calls.copy(), fallback.bytes_read.copy(), torch.is_warn_always_enabled()
    show = warnings.showwarning

    def note_or_show(message: Warning | str, *details: Any) -> None:
        if match := re.match(_THEIR_WARNING, str(message)):
            trips.add(Trips(match[1]))
        else:
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_dml_ops: .* goes through the CPU")
        warnings.filterwarnings("always", _THEIR_WARNING)
        warnings.showwarning = note_or_show  # type: ignore[assignment]
        torch.set_warn_always(always or is_unmended(device))  # torch-directml warns only of its first trip
        try:
            yield
        finally:
            torch.set_warn_always(always)
            for trip, count in (fallback.calls - calls).items():
                trips.add(Trips(*trip, count, fallback.bytes_read[trip] - sizes[trip]))

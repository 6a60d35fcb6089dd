"""The self-check of patch(): each rule once, and each of torch-directml's kernels on many calls inside its envelope."""

import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch._ops import OpOverload

from .._directml.runtime.fallback import FORCE_VARIABLE
from .._patch.envelope import Envelope
from .._patch.rules import NEVER_FORCED, table
from .trials import Trial, fault, is_generated, trials

_INSIDE = 60  # calls in each dtype that an envelope takes


def _trials(op: OpOverload, envelope: Envelope | None) -> Iterator[tuple[Trial, Any, list[Any]]]:
    if envelope:
        for dtype in envelope.dtypes:
            yield from trials(op, _INSIDE * 2 // max(len(envelope.dtypes), 2), dtype)
    else:
        yield from islice(chain(trials(op, 1, torch.float32), trials(op, 1)), 1)


def check(device: torch.device) -> bool:
    """It prints the operators that differ from the CPU, and the setting that sends them there."""
    differing, count = set(), 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, rule in table().items():
            for trial in _trials(op, rule.stock) if is_generated(op) else ():
                count += 1
                if wrong := fault(*trial, device):
                    print(f"  WRONG {op.name()}: {wrong}", flush=True)
                    differing.add(op)
                    break
    print(f"  {count} calls of {len(table())} operators under patch(): {len(differing)} differ from the CPU")
    if names := sorted({op._opname.rstrip("_") for op in differing - NEVER_FORCED}):
        print(f"  To send those through the CPU, set {FORCE_VARIABLE}={','.join(names)}")
    return not differing

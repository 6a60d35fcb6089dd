"""Runs operators and shaders on one adapter's tensors, and caches what it compiles."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .bridge import Carrier
from .device import BUFFERS, CONSTANTS, Dispatchable

CACHED_OPERATORS = 512  # about 50 KB each
SHADER_DTYPES = {torch.float32: 0, torch.float16: 1, torch.uint8: 2}  # as in csrc/shaders/common.hlsli

_GROUP_SIZE, _GROUPS_PER_ROW = 64, 32768  # likewise
_STEP = struct.Struct(f"PP4I{2 * BUFFERS}Q{CONSTANTS}I")  # `Step` in csrc/directml/carrier.cpp
_ZEROS = (0,) * CONSTANTS

# A packed step, and the tensors that must outlive its recording. They are contiguous.
Step = tuple[bytes, Sequence[Tensor]]


def _step(header: tuple[int, ...], tensors: Sequence[Tensor], constants: Sequence[int] = ()) -> Step:
    """`header` is the pipeline, the dispatchable, the groups in x and y, and the number of inputs."""
    fields = [0] * (2 * BUFFERS)
    for i, tensor in enumerate(tensors):
        fields[2 * i], fields[2 * i + 1] = tensor._cdata, tensor.nbytes
    return _STEP.pack(*header, len(tensors), *fields, *constants, *_ZEROS[len(constants) :]), tensors


def words(tensor: Tensor) -> int:
    """A shader thread writes one 32-bit word, whatever the dtype."""
    return (tensor.nbytes + 3) // 4


class Adapter:
    def __init__(self, device: torch.device) -> None:
        self._carrier = Carrier(device)
        self._device = self._carrier.device
        self._operator = lru_cache(CACHED_OPERATORS)(self._compile)

    def __str__(self) -> str:
        return f"on the GPU, in torch-directml's command list ({self._carrier.descriptors} descriptors to lend)"

    def run(self, *steps: Step) -> None:
        """Record the steps, at most one of them an operator: there is one set of descriptors to lend."""
        self._carrier.ride([step[0] for step in steps])

    def shader(self, name: str, threads: int, tensors: Sequence[Tensor], constants: Sequence[int]) -> Step:
        groups = -(-threads // _GROUP_SIZE)
        grid = min(groups, _GROUPS_PER_ROW), -(-groups // _GROUPS_PER_ROW)
        return _step((self._device.pipeline(name).address, 0, *grid, 0), tensors, constants)

    def operator(self, describe: Callable[..., Any], args: tuple[Any, ...], *tensors: Tensor) -> Step | None:
        """The operator of describe(*args) on these inputs and this output, or None if a shader must stand in."""
        if (operator := self._operator(describe, args)) is None:
            return None
        header = 0, operator.object.address, 0, 0, len(tensors) - 1
        if size := operator.temporary_bytes:
            tensors = (*tensors, tensors[0].new_empty((size + 3) // 4, dtype=torch.int32))
        return _step(header, tensors)

    def _compile(self, describe: Callable[..., Any], args: tuple[Any, ...]) -> Dispatchable | None:
        if (descriptor := describe(*args)) is None:
            return None
        operator, initializer = self._device.compile(descriptor)
        too_many_descriptors = max(operator.descriptors, initializer.descriptors) > self._carrier.descriptors
        if too_many_descriptors or operator.persistent_bytes or initializer.temporary_bytes:
            return None
        self.run(_step((0, initializer.object.address, 0, 0, 0), ()))
        return operator

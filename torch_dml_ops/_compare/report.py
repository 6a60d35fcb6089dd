"""What compare() returns, and how it prints."""

import linecache
from dataclasses import dataclass

import torch

from .trips import Trips


@dataclass(frozen=True)
class OperatorCall:
    """A call of an operator on the GPU. The dtypes and shapes are those of its tensors, in order."""

    name: str
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    file: str
    line: int
    _arguments: str
    _node: str | None  # autograd's, in the backward pass
    _problem: str

    def __str__(self) -> str:
        where = f"in the backward pass ({self._node}) of" if self._node else "called at"
        source = linecache.getline(self.file, self.line).strip()
        place = f"{self.file}:{self.line}{': ' * bool(source)}{source}"
        return f"{self.name}({self._arguments}) {self._problem}\n  {where} {place}"


@dataclass
class Comparison:
    """What `compare` found. Print it for a report."""

    tolerance: float
    first_difference: str | None = None
    error: float = 0.0  # there, or else the largest
    output_error: float | None = None  # of the model itself, if it returned
    exception: Exception | None = None
    through_cpu: tuple[str, ...] = ()
    first_operator: OperatorCall | None = None
    _where: str = ""
    _opaque: tuple[str, ...] = ()  # parts of the model's output
    _trips: tuple[Trips, ...] = ()
    _is_unmended: bool = False

    @property
    def ok(self) -> bool:
        return self.first_difference is None and self.exception is None and not self._opaque

    def __bool__(self) -> bool:
        return self.ok

    def _note(self, name: str, where: str, error: float) -> None:
        if self.first_difference is None:
            self.error = max(self.error, error)
            if error > self.tolerance:
                self.first_difference, self._where = name, where

    def __str__(self) -> str:
        error = f"{self.error:.1e}, with a tolerance of {self.tolerance:g}"
        lines = [f"The runs agree: the largest error is {error}."] if self.ok else []
        if self.first_difference is not None:
            lines.append(f"The runs first differ at {self._where}: the error is {error}.")
            if self.output_error is not None:
                lines.append(f"The error of the model's own output is {self.output_error:.1e}.")
        if self._opaque:
            lines.append(f"The runs may differ where compare() cannot look: {', '.join(self._opaque)}.")
        if self.exception:
            lines.append(f"The GPU's run raised {type(self.exception).__name__}: {self.exception}")
        if self.first_operator:
            lines.append(f"The first operator to differ from the CPU's:\n  {self.first_operator}")
        elif self.first_difference is not None:
            lines.append("No operator differs from the CPU's on the same operands, beyond rounding.")
        lines.append(f"Through the CPU: {', '.join(self.through_cpu) or 'nothing'}.")
        lines += [f"  {each}" for each in self._trips]
        if self._is_unmended:
            lines.append("Without patch(), torch-directml may make other trips, which it does not announce.")
        return "\n".join(lines)

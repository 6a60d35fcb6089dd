"""What patch() knows of one function of another library."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Swap(NamedTuple):
    form: Callable[..., Any]  # has the function's parameters
    serve: Callable[..., Any]  # takes the function and its arguments, and gives None to leave the call to it
    examples: Callable[[], Sequence[Sequence[Any]]]  # arguments on the CPU, for one set of which the two must agree

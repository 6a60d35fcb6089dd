"""torch picks a tensor's format in float64, so printing one on DirectML would make six trips and six warnings."""

from functools import cache

from torch import Tensor, _tensor_str

from .._directml.runtime.bridge import owns


@cache
def format_on_the_cpu() -> None:
    original = _tensor_str._tensor_str

    def from_a_copy(tensor: Tensor, indent: int) -> str:
        return original(tensor.cpu() if owns(tensor) else tensor, indent)

    _tensor_str._tensor_str = from_a_copy  # type: ignore[assignment]

"""torch-directml's `cat` raises on an empty part."""

from torch import Tensor

from .._originals import original


def cat(parts: list[Tensor], dim: int = 0, *, out: Tensor) -> Tensor:
    """torch's other form checks the shapes, and then comes here. An empty part has its say in the dtype of `out`."""
    full = [part for part in parts if part.numel()] or parts
    return original("aten::cat.out")([x if x.dtype is out.dtype else x.to(out.dtype) for x in full], dim, out=out)


KERNELS = {"aten::cat.out": cat}

"""DirectML can only overwrite at an index, so a shader adds."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.fallback import Unsupported
from ..runtime.probes import Pair, noise, probes
from ..runtime.route import check_size, or_through

_INTEGERS, _FLOATS, _BOOLS = range(3)  # as in csrc/shaders/aten/scatter_add.hlsl
_ENOUGH_THREADS = 2**14
_MOST_LANES = 256  # they may all want one sum, and only one gets it at a time
_ADDS_PER_DISPATCH = 2**18  # by a line's lanes together, which bounds their retries


def _on_cpu(sums: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return sums.scatter_add(dim, index, source) if index.dim() == source.dim() else sums.index_add(dim, index, source)


@or_through(_on_cpu)
def scatter_add(adapter: Adapter, sums: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`sums`, which it may overwrite, plus the source. `index` has the source's shape, or only its axis `dim`.

    All are contiguous, none is empty, the index has been checked, and the shapes differ along `dim` alone.
    """
    if sums.dtype is torch.float64:
        raise Unsupported("DirectML has no float64 for these operators")
    check_size(sums.nbytes, index.nbytes, source.nbytes)
    length, lines = source.shape[dim], source.numel() // source.shape[dim]
    lanes = (
        1 if torch.are_deterministic_algorithms_enabled() else min(-(-_ENOUGH_THREADS // lines), _MOST_LANES, length)
    )
    fields = {"input": source, "output": sums, "index": index, "lines": lines, "lanes": lanes, "length": length}
    fields |= {"inner": math.prod(source.shape[dim + 1 :]), "size": sums.shape[dim], "item_size": sums.itemsize}
    fields["kind"] = _FLOATS if sums.is_floating_point() else _BOOLS if sums.dtype is torch.bool else _INTEGERS
    fields["one_index"] = index.dim() < source.dim()
    for first in range(0, length, _ADDS_PER_DISPATCH):
        last = min(first + _ADDS_PER_DISPATCH, length)
        adapter.run(adapter.shader("scatter_add", lines * lanes, first_add=first, last_add=last, **fields))
    return sums


@probes("scatter_add", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    index = (noise((2, 70, 3)).abs() * 5).long()
    for dtype in torch.float32, torch.float16, torch.int64, torch.int8:
        sums, source = ((noise(shape) * 9).round().to(dtype) for shape in ((2, 5, 3), index.shape))
        yield from scatter_add.both_ways(adapter, sums, 1, index, source)

"""Each read-back waits for the GPU, so small tensors travel together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.fallback import Broken, Unsupported, through_cpu, warn_once
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import dense, on_adapter, output_like


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    """In words. A tensor of 64-bit elements may need a word to spare before it."""
    starts = [0]
    for tensor in tensors:
        starts[-1] += starts[-1] % 2 * (tensor.itemsize == 8)
        starts.append(starts[-1] + -(-tensor.nbytes // 4))
    return starts


@on_adapter
def _packed(adapter: Adapter, *tensors: Tensor) -> Tensor:
    *starts, total = _starts(tensors)
    words = output_like(tensors[0].new_empty(0, dtype=torch.float32), [total], torch.float32)
    parts = [(dense(x), start) for x, start in zip(tensors, starts, strict=True) if x.numel()]
    adapter.run(*(adapter.shader("pack", -(-x.nbytes // 4), input=x, output=words, start=start) for x, start in parts))
    return words


def _unpacked(words: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = (words.view(torch.uint8)[4 * start :][: x.nbytes] for x, start in zip(like, _starts(like), strict=False))
    return [part.view(x.dtype).view(x.shape) for part, x in zip(parts, like, strict=True)]


def in_one_trip(name: str, why: str, device: torch.device, kernel: Callable[..., Any], *tensors: Tensor) -> Any:
    """kernel(*tensors) on the CPU, with its results on the device. It is the quick way, so it gives no warning."""
    moved = [each for each in tensors if not each.is_cpu]
    try:
        words = _packed(*moved) if sum(each.numel() for each in moved) else None
    except Unsupported as error:
        if isinstance(error, Broken):
            warn_once(f"a call goes through the CPU in several trips: {error}")
        words = None
    if words is None:
        return through_cpu(name, Unsupported(why), device, kernel, *tensors, quiet=True)

    def on_words(words: Tensor) -> Any:
        copies = iter(_unpacked(words, moved))
        return kernel(*(each if each.is_cpu else next(copies) for each in tensors))

    return through_cpu(name, Unsupported(why), device, on_words, words, quiet=True)


@probes("pack", exact=True)
def _(adapter: Adapter) -> Iterator[Pair]:
    tensors = noise([71], torch.uint8), noise((3, 50))
    words = taken(_packed(*(each.to(adapter.device) for each in tensors)))
    yield from zip(_unpacked(words, tensors), tensors, strict=True)

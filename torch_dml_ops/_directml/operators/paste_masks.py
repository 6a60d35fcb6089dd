from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _cpu
from ..runtime.adapter import Adapter
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import on_adapter, output_like

_COPIES = 8  # as in paste_masks.hlsl


@on_adapter
def paste_masks(adapter: Adapter, masks: Tensor, boxes: Tensor, size: tuple[int, int], padding: int) -> Tensor:
    (count, _, rows, columns), (height, width) = masks.shape, size
    output = output_like(masks, (count, 1, *size), masks.dtype)
    if count:
        buffers = {"input": masks.contiguous(), "boxes": boxes.to(masks.device), "output": output}
        fields = {"rows": rows, "columns": columns, "padding": padding, "height": height, "width": width, "zero": 0}
        threads, growth = count * -(-height // _COPIES) * width, (columns + 2 * padding) / columns
        adapter.run(adapter.shader("paste_masks", threads, OUTPUT=masks.dtype, growth=growth, **buffers, **fields))
    return output


@probes("paste_masks")
def _(adapter: Adapter, output: torch.dtype) -> Iterator[Pair]:
    masks, boxes = noise((2, 1, 4, 5), output), noise([0]).new_tensor([[2, 3, 14.5, 9], [-7, 6, 8, 30]])
    yield taken(paste_masks(masks.to(adapter.device), boxes, (19, 21), 1)), _cpu.paste_masks(masks, boxes, (19, 21), 1)

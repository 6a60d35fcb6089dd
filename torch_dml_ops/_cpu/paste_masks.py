from ctypes import c_int64, c_void_p

import torch.nn.functional as F
from torch import Tensor

from .._layout import compute_dtype
from .._planning.boxes import pixels_under
from .core import kernel

_paste = kernel(
    "paste_masks",
    **dict.fromkeys(("masks", "boxes", "output"), c_void_p),
    **dict.fromkeys(("count", "rows", "columns", "height", "width"), c_int64),
)


def paste_masks(masks: Tensor, boxes: Tensor, size: tuple[int, int], padding: int) -> Tensor:
    padded = F.pad(masks.to(compute_dtype(masks.dtype)), [padding] * 4).contiguous()
    pixels, output = pixels_under(boxes, masks.shape[3], padding).contiguous(), masks.new_empty(len(masks), 1, *size)
    pointers = {"masks": padded.data_ptr(), "boxes": pixels.data_ptr(), "output": output.data_ptr()}
    count, _, rows, columns = padded.shape
    _paste(masks.dtype, **pointers, count=count, rows=rows, columns=columns, height=size[0], width=size[1])
    return output

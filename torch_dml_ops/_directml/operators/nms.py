from torch import Tensor

from ... import _cpu
from .pack import in_one_trip

_WHY = "the result's length must be read back in any case, and a box costs only a few bytes"


def nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None) -> Tensor:
    def on_cpu(boxes: Tensor, scores: Tensor, classes: Tensor | None = None) -> Tensor:
        return _cpu.nms(boxes, scores, threshold, classes)

    return in_one_trip("nms", _WHY, boxes.device, on_cpu, boxes, scores, *([] if classes is None else [classes]))

from torch import Tensor

from ... import _cpu
from ..runtime.fallback import Unsupported, through_cpu

_WHY = Unsupported("the result's length must be read back in any case, and a box costs only 20 bytes")


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return through_cpu("nms", _WHY, boxes.device, _cpu.nms, boxes, scores, threshold, quiet=True)

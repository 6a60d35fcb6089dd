from torch import Tensor

from .. import _cpu


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """The result's length must be read back in any case, and the boxes cost only 20 bytes each."""
    return _cpu.nms(boxes.cpu(), scores.cpu(), threshold).to(boxes.device)

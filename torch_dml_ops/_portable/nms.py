import torch
from torch import Tensor

from .._layout import compute_dtype


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    import torchvision  # noqa: F401  (registers its operator)

    # Sorted here, because torchvision wants the scores in the boxes' dtype, where some could tie.
    order = scores.to(boxes.device).argsort(descending=True, stable=True)
    ordered = boxes[order].to(compute_dtype(boxes.dtype))
    return order[torch.ops.torchvision.nms(ordered, ordered.new_zeros(len(order)), threshold)]

import torch
from torch import Tensor

from .._layout import compute_dtype


def nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None) -> Tensor:
    import torchvision  # noqa: F401  (registers its operator)

    # Sorted here, because torchvision wants the scores in the boxes' dtype, where some could tie.
    order = scores.to(boxes.device).argsort(descending=True, stable=True)
    ordered = boxes[order].to(compute_dtype(boxes.dtype))
    if classes is not None and len(order):
        classes = classes.to(boxes.device)[order]
        groups = [(classes == each).nonzero()[:, 0] for each in classes.unique()]
        kept = [rows[nms(ordered[rows], ordered.new_zeros(len(rows)), threshold)] for rows in groups]
        return order[torch.cat(kept).sort().values]
    return order[torch.ops.torchvision.nms(ordered, ordered.new_zeros(len(order)), threshold)]

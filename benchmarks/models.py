"""torchvision's and transformers' detectors on the CPU, with and without patch()."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import interleaved, reported
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.ops import box_convert
from workloads import random_boxes, seeded

import torch_dml_ops

HEADER = ["Model", "Without `patch()`, ms", "With it, ms", "Speed-up", "Target"]
IMAGE, OBJECTS = (480, 640), 8
BOTH = "inference", "training step"
# Untrained scores would miss the thresholds, and leave the later stages without work.
MODELS = {
    "Faster R-CNN MobileNet": (
        partial(detection.fasterrcnn_mobilenet_v3_large_fpn, rpn_score_thresh=0.0, box_score_thresh=0.012),
        2,
        BOTH,
    ),
    "Mask R-CNN": (partial(detection.maskrcnn_resnet50_fpn, box_score_thresh=0.012), 1, BOTH),
    "SSDlite": (detection.ssdlite320_mobilenet_v3_large, 2, BOTH[:1]),
}


def batch_of(count: int) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    target = {
        "boxes": random_boxes(OBJECTS, *IMAGE, 32, 300),
        "labels": torch.arange(OBJECTS) + 1,
        "masks": torch.ones(OBJECTS, *IMAGE, dtype=torch.uint8),
    }
    return list(torch.rand(count, 3, *IMAGE, generator=seeded(0))), [target] * count


def fitted(make: Callable[..., nn.Module], batch: tuple[Any, Any]) -> nn.Module:
    """Batch norm takes the batch's statistics, so that activations neither vanish nor blow up."""
    torch.manual_seed(0)
    model = make(weights=None, weights_backbone=None)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(*batch)
    return model


def run(model: nn.Module, batch: tuple[Any, Any], task: str) -> None:
    torch.manual_seed(0)  # training samples its boxes
    if task == "inference":
        with torch.no_grad():
            model.eval()(batch[0])
    else:
        model.train().zero_grad()
        sum(model(*batch).values()).backward()


def patched(call: Callable[[], None]) -> None:
    with torch_dml_ops.patch():
        call()


def deformable_detr(task: str) -> Callable[[], None]:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    untrained = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **untrained, disable_custom_kernels=True)
    model = transformers.DeformableDetrForObjectDetection(config).train(task != "inference")
    images, corners = torch.rand(1, 3, *IMAGE), random_boxes(OBJECTS, *IMAGE, 32, 300)
    boxes = box_convert(corners, "xyxy", "cxcywh") / torch.tensor(IMAGE[::-1] * 2)
    labels = [{"class_labels": torch.arange(OBJECTS) % 2, "boxes": boxes}]

    def step() -> None:
        model.zero_grad()
        model(images, labels=labels).loss.backward()

    return torch.no_grad()(partial(model.forward, images)) if task == "inference" else step


def mask2former() -> Callable[[], None]:
    import transformers

    model = transformers.Mask2FormerForUniversalSegmentation(transformers.Mask2FormerConfig()).eval()
    return torch.no_grad()(partial(model.forward, torch.rand(1, 3, 384, 384)))


# Each with its target.
DEFORMABLE_MODELS = {
    "Deformable DETR, 480×640, inference": (partial(deformable_detr, "inference"), 2.2),
    "Deformable DETR, 480×640, training step": (partial(deformable_detr, "training step"), None),
    "Mask2Former, 384×384, inference": (mask2former, 1.3),
}


class Timed(NamedTuple):
    name: str
    without: float
    within: float
    target: float | None

    @property
    def gain(self) -> float:
        return self.without / self.within

    def cells(self) -> list[str]:
        verdict = "none" if self.target is None else f"{self.target:g}×" + " **missed**" * (self.gain < self.target)
        return [self.name, f"{self.without * 1e3:.0f}", f"{self.within * 1e3:.0f}", f"{self.gain:.2f}×", verdict]


def with_and_without(name: str, stock: Callable[[], None], target: float | None = None) -> Timed:
    ours = partial(patched, stock)
    ours()  # sets up the convolutions, and grows the heap
    timed = Timed(name, *interleaved({"stock": stock, "ours": ours}, rounds=3, budget=math.inf).values(), target)
    reported(*timed.cells())
    return timed


def measured(wanted: Callable[[str], bool]) -> Iterator[Timed]:
    for name, (make, images, tasks) in MODELS.items():
        labels = {f"{name}, batch of {images}, {task}": task for task in tasks}
        if any(map(wanted, labels)):
            model = fitted(make, batch := batch_of(images))
            for label in filter(wanted, labels):
                yield with_and_without(label, partial(run, model, batch, labels[label]))
    for label, (make, target) in DEFORMABLE_MODELS.items():
        if wanted(label):
            torch.manual_seed(0)
            yield with_and_without(label, make(), target)

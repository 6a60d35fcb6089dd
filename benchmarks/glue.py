"""From a photo to a batch, and from a head's outputs to boxes and masks, on the CPU beside their peers."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
import torchvision
from models import batch_of, fitted
from timing import Candidates, error_of, interleaved, milliseconds, reported
from torch import Tensor
from torchvision.models import detection
from torchvision.transforms.v2 import functional as v2
from workloads import Nms, random_boxes, seeded, uniform

import torch_dml_ops as dml

HEADER = ["Work", "Ours, ms", "Fastest peer, ms", "Peer", "Speed-up", "Target"]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PHOTOS = [(1080, 1920), (1200, 1600), (1600, 1200), (1365, 2048)] * 2
SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


def frames(sizes: list[tuple[int, int]]) -> list[np.ndarray]:
    """Smooth, so that the peers' other roundings and filters still give nearly our result."""
    return [cv2.resize((uniform(9, 16, 3, seed=0) * 255).byte().numpy(), size[::-1]) for size in sizes]


def letterboxed(images: list[np.ndarray], size: tuple[int, int], mode: str, mean: Any, std: Any) -> Candidates:
    """BGR frames to a centred RGB batch. Only torchvision's peer can antialias, and the others do less."""
    tensors = [torch.from_numpy(each).permute(2, 0, 1) for each in images]
    fill = [-m / s for m, s in zip(mean, std, strict=True)]
    ours = partial(dml.preprocess, tensors, size, mean, std, mode=mode, fit="center", fill=fill, reverse_channels=True)
    placement, is_plain = ours()[1], not any(mean)
    places = [
        (rows, columns, left, top, size[1] - columns - left, size[0] - rows - top)
        for (rows, columns), (left, top) in zip(placement.size.tolist(), placement.offset.tolist(), strict=True)
    ]

    def finished(batch: Tensor) -> Tensor:
        batch = batch.float().div_(255)
        return batch if is_plain else v2.normalize(batch, mean, std, inplace=True)

    def by_torchvision() -> Tensor:
        resized = (v2.resize(x, at[:2], antialias="antialias" in mode) for x, at in zip(tensors, places, strict=True))
        padded = [v2.pad(x, list(at[2:])) for x, at in zip(resized, places, strict=True)]
        return finished(torch.stack(padded).flip(1).contiguous())

    def as_ultralytics() -> Tensor:
        padded = [
            cv2.copyMakeBorder(cv2.resize(x, (columns, rows)), top, bottom, left, right, cv2.BORDER_CONSTANT)
            for x, (rows, columns, left, top, right, bottom) in zip(images, places, strict=True)
        ]
        return finished(torch.from_numpy(np.ascontiguousarray(np.stack(padded)[..., ::-1].transpose(0, 3, 1, 2))))

    blob = cv2.dnn.Image2BlobParams()
    blob.scalefactor, blob.mean = [1 / (255 * s) for s in std], [255 * m for m in mean]
    blob.size, blob.swapRB, blob.paddingmode = size[::-1], True, cv2.dnn.DNN_PMODE_LETTERBOX
    cv2.setNumThreads(torch.get_num_threads())
    peers = {"OpenCV": partial(cv2.dnn.blobFromImagesWithParams, images, blob), "Ultralytics' steps": as_ultralytics}
    return {"ours": lambda: ours()[0], "torchvision": by_torchvision, **peers}


def pyramid(with_roi_align: bool) -> Candidates:
    levels = [uniform(1, 256, math.ceil(800 * scale), math.ceil(1344 * scale), seed=0) for scale in SCALES]
    boxes, pool = random_boxes(1000, 800, 1344, 16, 700), torchvision.ops.MultiScaleRoIAlign(list("0123"), 7, 2)
    ours = partial(dml.pool_pyramid, levels, [boxes], 7, SCALES, sampling_ratio=2)
    if not with_roi_align:
        return {
            "ours": ours,
            "torchvision": partial(pool, dict(zip("0123", levels, strict=True)), [boxes], [(800, 1344)]),
        }
    chosen = torchvision.ops.poolers.LevelMapper(2, 5)([boxes])
    parts = [(x, [boxes[chosen == i]], 7, SCALES[i], 2) for i, x in enumerate(levels)]
    return {"ours": ours, "Our `roi_align` on each level": lambda: [dml.roi_align(*each) for each in parts]}


def classes() -> Candidates:
    order = torch.randperm(4700, generator=seeded(4))  # torchvision gives tied scores in any order
    args = Nms(4700, 200, 0.5).inputs[0], order / 4700, order % 90, 0.5
    return {"ours": partial(dml.batched_nms, *args), "torchvision": partial(torchvision.ops.batched_nms, *args)}


def masks() -> Candidates:
    args = uniform(100, 1, 28, 28, seed=0), random_boxes(100, 480, 640, 24, 400), (480, 640)
    theirs = partial(detection.roi_heads.paste_masks_in_image, *args)
    return {"ours": partial(dml.paste_masks, *args), "torchvision": theirs}


def ssdlite() -> Candidates:
    model, given = fitted(detection.ssdlite320_mobilenet_v3_large, batch := batch_of(2)).eval(), []
    step, model.postprocess_detections = model.postprocess_detections, lambda *args: given.extend(args) or []
    with torch.no_grad():
        model(batch[0])

    def theirs() -> Tensor:
        return torch.cat([each["scores"] for each in step(*given)])

    def ours() -> Tensor:
        with dml.patch():
            return theirs()

    return {"ours": ours, "torchvision": theirs}


FRAME = "`preprocess`, a 1080p frame to 640×640"
# Each with its target, and how far it may be from torchvision's, which rounds a resized photo to uint8.
WORKS: dict[str, tuple[Callable[[], Candidates], float, float]] = {
    FRAME: (lambda: letterboxed(frames(PHOTOS[:1]), (640, 640), "linear", [0] * 3, [1] * 3), 2, 0.01),
    "`preprocess`, a 1365×2048 photo to 640×640": (
        lambda: letterboxed(frames(PHOTOS[3:4]), (640, 640), "linear", [0] * 3, [1] * 3),
        1,
        0.01,
    ),
    "`preprocess`, 8 photos to 800×1333, antialiased": (
        lambda: letterboxed(frames(PHOTOS), (800, 1333), "linear-antialias", MEAN, STD),
        2,
        0.01,
    ),
    "`pool_pyramid`, 1,000 boxes": (partial(pyramid, False), 10, 1e-4),
    "`pool_pyramid`, beside its parts": (partial(pyramid, True), 1, 0),
    "`batched_nms`, 4,700 boxes in 90 classes": (classes, 1, 0),
    "`paste_masks`, 100 in 480×640": (masks, 2, 1e-4),
    "SSDlite's post-processing, batch of 2": (ssdlite, 4, 1e-6),
}


def measured(only: str) -> Iterator[tuple[list[str], dict[str, float]]]:
    """Each row, and the peers' times over ours."""
    for name, (make, target, allowed) in WORKS.items():
        if only not in f"Glue {name}":
            continue
        calls = make()
        if "torchvision" in calls and (error := error_of(calls["ours"](), calls["torchvision"]())) > allowed:
            raise SystemExit(f"{name}: our result is off by {error:.1e}")
        times = interleaved(calls, rounds=9)
        ours = times.pop("ours")
        peer = min(times, key=times.__getitem__)
        gain = times[peer] / ours
        cells = name, milliseconds(ours), milliseconds(times[peer]), peer, f"{gain:.2f}×"
        yield reported(*cells, f"{target}×" + " **missed**" * (gain < target)), {k: x / ours for k, x in times.items()}

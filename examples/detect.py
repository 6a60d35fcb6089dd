"""Find objects in a photo with an ImageNet classifier, used as a Fast R-CNN, and draw them."""

import argparse
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
import timm
import torch
from devices import add_device_option, choose_device
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

import torch_dml_ops as dml

MODEL = "resnet18.a1_in1k"  # from huggingface.co/timm, 47 MB
STRIDE, AREA, LONGEST_SIDE = 16, 320 * 480, 1024  # of the features, and of the resized photo
LEAST_SCORE = 0.6


class Detection(NamedTuple):
    label: str
    score: float
    box: list[float]


def open_photo(path: Path) -> Image.Image:
    """Upright, in 8-bit RGB, and with anything transparent on white."""
    photo = ImageOps.exif_transpose(Image.open(path))
    if photo.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")


def proposals(width: int, height: int) -> Tensor:
    """Windows of a few sizes, on a grid."""
    boxes = []
    for share, steps in ((0.9, 2), (0.7, 3), (0.5, 4)):
        for left, top in itertools.product(np.linspace(0, 1 - share, steps), repeat=2):
            boxes.append([left * width, top * height, (left + share) * width - 1, (top + share) * height - 1])
    return torch.tensor(boxes, dtype=torch.float32)


@torch.no_grad()
def classify(photo: Image.Image, boxes: Tensor, device: torch.device) -> Tensor:
    """Each box's probability of each ImageNet class."""
    net = timm.create_model(MODEL, pretrained=True).eval().to(device)
    mean, std = ([255 * value for value in net.pretrained_cfg[name]] for name in ("mean", "std"))
    zoom = min((AREA / (photo.width * photo.height)) ** 0.5, LONGEST_SIDE / max(photo.size))
    size = [max(round(side * zoom), 1) for side in (photo.height, photo.width)]

    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None].to(device)
    x = dml.resample(dml.normalize(pixels, mean, std), size=size, mode="linear")
    features = net.layer3(net.layer2(net.layer1(net.maxpool(net.act1(net.bn1(net.conv1(x)))))))
    pooled = dml.roi_pool(features, [boxes], 14, zoom / STRIDE)
    return net.forward_head(net.layer4(pooled)).cpu().softmax(1)


def merge(boxes: Tensor, probabilities: Tensor) -> list[Detection]:
    """Confident windows, best first. One that overlaps a better one joins it if they agree, or else is dropped."""
    scores, classes = probabilities.max(1)
    names, detections = timm.data.ImageNetInfo(), []
    for i in scores.argsort(descending=True)[: int((scores >= LEAST_SCORE).sum())].tolist():
        label, box = names.index_to_description(int(classes[i])).split(",")[0], boxes[i].tolist()
        better = next((found for found in detections if overlap(box, found.box) > 0.1), None)
        if better is None:
            detections.append(Detection(label, float(scores[i]), box))
        elif better.label == label:
            better.box[:] = *map(min, box[:2], better.box[:2]), *map(max, box[2:], better.box[2:])
    return detections


def overlap(a: list[float], b: list[float]) -> float:
    """The share of `a` that lies in `b`."""
    return math.prod(max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) / (a[i + 2] - a[i]) for i in (0, 1))


def draw(photo: Image.Image, detections: list[Detection]) -> None:
    pen, line = ImageDraw.Draw(photo), max(max(photo.size) // 200, 1)
    font = ImageFont.load_default(8 * line)
    for label, score, box in detections:
        corner, text = (box[0] + line, box[1] + line), f" {label} {score:.2f} "
        pen.rectangle(box, outline="yellow", width=line)
        pen.rectangle((*corner, corner[0] + font.getlength(text), corner[1] + 10 * line), fill="yellow")
        pen.text(corner, text, fill="black", font=font)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: scikit-image's cat")
    parser.add_argument("--output", type=Path, default=Path("detections.png"))
    add_device_option(parser)
    args = parser.parse_args()
    try:
        photo = open_photo(args.image) if args.image else Image.fromarray(skimage.data.chelsea())
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {args.image}: {error}")
    if min(photo.size) < STRIDE:
        parser.error(f"{args.image} is {photo.width}x{photo.height}; each side needs at least {STRIDE} pixels")

    boxes = proposals(*photo.size)
    detections = merge(boxes, classify(photo, boxes, choose_device(args.device)))
    for label, score, box in detections:
        print(f"{label}: {score:.2f} at {[round(value) for value in box]}")
    draw(photo, detections)
    try:
        photo.save(args.output)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {args.output}: {error}")
    print(f"Wrote {args.output} with {len(detections)} object(s)")


if __name__ == "__main__":
    main()

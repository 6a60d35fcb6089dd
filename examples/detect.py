"""Find objects in photos with DETR, a pretrained detector, and draw them."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
import torch
from devices import add_device_option, choose_device
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torchvision.ops import box_convert, clip_boxes_to_image

import torch_dml_ops as dml

MODEL = "facebook/detr-resnet-50"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
LONGEST_SIDE = 1333 / 800  # as a multiple of --size, as in DETR's training
COLOURS = ["yellow", "cyan", "lime", "magenta", "orange", "white"]


class Detection(NamedTuple):
    label: str
    score: float
    box: list[float]


def open_photo(path: Path) -> Image.Image:
    """Upright, in 8-bit RGB, and with anything transparent on white."""
    photo = ImageOps.exif_transpose(Image.open(path))
    if photo.mode[0] in "IF":  # deep grey, whose file does not say what white is, and which convert() would clip
        values = np.nan_to_num(np.asarray(photo, np.float64), posinf=0, neginf=0)
        values -= min(values.min(), 0)
        photo = Image.fromarray((values * 255 / (values.max() or 1)).round().astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")


def photos_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return sorted(each for each in path.iterdir() if each.suffix.lower() in suffixes and each.is_file())


def load_model() -> torch.nn.Module:
    print(f"Loading {MODEL}. The first run downloads it (167 MB).", flush=True)
    try:
        files = [hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors")]
    except Exception as error:  # its class depends on the hub's HTTP library
        sys.exit(f"Cannot download {MODEL}: {error}\nCheck the network, or try examples/drop_in.py, which needs none.")
    from transformers import DetrConfig, DetrForObjectDetection, logging  # takes seconds

    logging.set_verbosity_error()  # it would list the file's unused counters
    config = DetrConfig.from_pretrained(folder := Path(files[0]).parent)
    config.use_pretrained_backbone = False  # or transformers 4 downloads a ResNet, only to overwrite it
    return DetrForObjectDetection.from_pretrained(folder, config=config).eval()


@torch.no_grad()
def detect(model: torch.nn.Module, photo: Image.Image, side: int, threshold: float) -> list[Detection]:
    """The objects, best first. The photo is resized and normalised on the model's device."""
    zoom = min(side / min(photo.size), side * LONGEST_SIDE / max(photo.size))
    size = [max(round(each * zoom), 1) for each in (photo.height, photo.width)]
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)
    output = model(dml.preprocess(pixels, size, MEAN, STD, mode="linear-antialias", device=model.device)[0])

    scores, classes = output.logits[0].cpu().softmax(1)[:, :-1].max(1)  # the last class is "no object"
    boxes = box_convert(output.pred_boxes[0].cpu(), "cxcywh", "xyxy") * torch.tensor(photo.size * 2)
    boxes = clip_boxes_to_image(boxes, (photo.height - 1, photo.width - 1))
    return [
        Detection(model.config.id2label[int(classes[i])], float(scores[i]), boxes[i].tolist())
        for i in scores.argsort(descending=True)
        if scores[i] >= threshold
    ]


def draw(photo: Image.Image, detections: list[Detection]) -> None:
    pen, line = ImageDraw.Draw(photo), max(max(photo.size) // 300, 1)
    font = ImageFont.load_default(max(8 * line, 12))
    colours = [COLOURS[i % len(COLOURS)] for i in range(len(detections))]
    for found, colour in zip(detections, colours, strict=True):
        pen.rectangle(found.box, outline=colour, width=line)
    for (label, score, box), colour in zip(detections[::-1], colours[::-1], strict=True):  # the best on top
        width, height = font.getlength(text := f" {label} {score:.2f} "), 1.25 * font.size
        left, top = max(min(box[0], photo.width - width), 0), max(box[1] - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left, top), text, fill="black", font=font)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="*", type=Path, help="photos or folders; default: one of scikit-image's")
    parser.add_argument("--output", type=Path, default=Path("detections.png"), help="numbered, for several photos")
    parser.add_argument("--size", type=int, default=800, help="the shorter side that the model sees; default: 800")
    parser.add_argument("--threshold", type=float, default=0.9, help="the least score to show; default: 0.9")
    add_device_option(parser)
    args = parser.parse_args()
    if not 32 <= args.size <= 2048:
        parser.error("--size must be from 32 to 2048")
    if not 0 <= args.threshold <= 1:
        parser.error("--threshold must be from 0 to 1")
    paths = [each for path in args.image for each in photos_in(path)]
    if args.image and not paths:
        parser.error(f"there is no photo in {args.image[0]}")

    def read(path: Path) -> Image.Image:
        try:
            return open_photo(path)
        except (OSError, Image.DecompressionBombError) as error:
            parser.error(f"cannot read {path}: {error}")

    for path in paths:  # before the model's download; a folder's photos may not fit in memory together
        read(path)

    device = choose_device(args.device)
    dml.patch()
    model = load_model().to(device)
    for number, path in enumerate(paths or [None], 1):
        photo = read(path) if path else Image.fromarray(skimage.data.coffee())
        print(f"In {path or 'the sample photo'}:")
        detections = detect(model, photo, args.size, args.threshold)
        for label, score, box in detections:
            print(f"{label}: {score:.2f} at {[round(value) for value in box]}")
        draw(photo, detections)
        try:
            output = args.output.with_stem(f"{args.output.stem}-{number}") if len(paths) > 1 else args.output
            photo.save(output)
        except (OSError, ValueError) as error:
            parser.error(f"cannot write {args.output}: {error}")
        print(f"Wrote {output} with {len(detections)} object(s)")


if __name__ == "__main__":
    main()

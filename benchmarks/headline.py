"""The README's table and chart: what a user gets on the CPU with no setting."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from timing import table

OPERATORS = {
    "roi_pool/faster_rcnn": "`roi_pool`, 300 boxes on 512×38×63",
    "resample/bilinear_x2": "`resample`, bilinear, 256×50×84 doubled",
    "resample/antialias_224": "`resample`, antialiased, 1080p to 224×398",
    "value_scale/u8_n1": "`value_scale_2d`, a uint8 photo",
    "value_scale/f32_n1": "`value_scale_2d`, a float32 photo",
    "roi_align/fpn_p2": "`roi_align`, 600 boxes on 256×200×336",
    "nms/rpn_test": "`nms`, 4,700 boxes",
    "deformable_attention/deformable_detr": "`deformable_attention`, 6,380 queries",
    "deform_conv2d/resnet_c3": "`deform_conv2d`, 128×100×168",
}
MODELS = {
    "Faster R-CNN MobileNet, batch of 2, inference": "Faster R-CNN MobileNet, with `patch()`",
    "Deformable DETR, 480×640, inference": "Deformable DETR, with `patch()`",
}


class Gain(NamedTuple):
    label: str
    over_stock: float
    over_peer: float | None = None
    peer: str = ""


def as_table(gains: list[Gain]) -> str:
    rows = [
        [each.label, f"{each.over_stock:.1f}×", f"{each.over_peer:.1f}× {each.peer}" if each.over_peer else "Not run"]
        for each in gains
    ]
    return table(["Work", "Over torch or torchvision", "Over the fastest library"], rows)


def draw_chart(gains: list[Gain], path: Path) -> None:
    gains = [each for each in gains if each.over_peer]
    figure = Figure(figsize=(7, 0.7 + 0.3 * len(gains)), layout="constrained")
    axes = figure.subplots()
    for shift, label, colour, ratios in (
        (-0.2, "torch or torchvision", "#b8c4d0", [each.over_stock for each in gains]),
        (0.2, "the fastest library", "#1f6fb4", [each.over_peer for each in gains]),
    ):
        places, lengths = [row + shift for row in range(len(gains))], [ratio - 1 for ratio in ratios]
        bars = axes.barh(places, lengths, 0.4, left=1, color=colour, label=f"Speed-up over {label}")
        axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(gains)), [each.label.replace("`", "") for each in gains], fontsize=8)
    ends = [1, *(ratio for each in gains for ratio in (each.over_stock, each.over_peer))]
    axes.set(xscale="log", xlim=(min(ends) / 1.6, max(ends) * 1.6), ylim=(len(gains) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=8)
    figure.savefig(path, dpi=100)

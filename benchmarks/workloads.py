"""What is measured, and the speed-up that each workload should reach."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

import torch_dml_ops

Shape = tuple[int, int, int, int]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


@dataclass(frozen=True, kw_only=True)
class Options:
    target: float = 1.0
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    backward: bool = False

    @property
    def torch_only(self) -> bool:
        """The other libraries take part only where they take the same tensors."""
        return self.backward or self.channels_last or self.dtype in (torch.float16, torch.bfloat16)

    def laid_out(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, memory_format=torch.channels_last if self.channels_last else torch.contiguous_format)


@dataclass(frozen=True)
class RoiPool(Options):
    shape: Shape
    boxes: int
    stride: int
    max_side: float = math.inf
    bins: int = 7

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """Boxes lie inside the image. Their sqrt(area), from 16 pixels, and aspect, 0.5 to 2, are log-uniform."""
        height, width = (side * self.stride - 1 for side in self.shape[2:])
        u = torch.rand(4, self.boxes, generator=seeded(1))
        size = 16 * (min(self.max_side, math.sqrt(height * width)) / 16) ** u[0]
        stretch = 2 ** (u[1] - 0.5)
        w = (size * stretch).clamp(max=min(width, self.max_side))
        h = (size / stretch).clamp(max=min(height, self.max_side))
        left, top = u[2] * (width - w), u[3] * (height - h)
        rois = torch.stack([torch.arange(self.boxes) % self.shape[0], left, top, left + w, top + h], dim=1)
        return self.laid_out(torch.randn(self.shape, generator=seeded(0))), rois

    def ours(self, x: Tensor, rois: Tensor) -> Tensor:
        return torch_dml_ops.roi_pool(x, rois, self.bins, 1 / self.stride)

    def stock(self, x: Tensor, rois: Tensor) -> Tensor:
        # torchvision has no bfloat16 kernel, and in float16 it would pool other cells.
        return torchvision.ops.roi_pool(x.float(), rois, self.bins, 1 / self.stride).to(x.dtype)


@dataclass(frozen=True)
class Resample(Options):
    shape: Shape
    size: tuple[int, int]
    mode: str = "bilinear"

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.laid_out(torch.rand(self.shape, generator=seeded(0))),)

    def ours(self, x: Tensor) -> Tensor:
        return torch_dml_ops.interpolate(x, self.size, mode=self.mode)

    def stock(self, x: Tensor) -> Tensor:
        return F.interpolate(x, self.size, mode=self.mode)


@dataclass(frozen=True)
class ValueScale(Options):
    shape: Shape
    scale: float = 1 / 57.6
    bias: tuple[float, ...] = (-2.118, -2.036, -1.804)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        x = self.laid_out(torch.randint(256, self.shape, generator=seeded(0), dtype=torch.uint8))
        return x, torch.tensor(self.bias, dtype=torch.result_type(x, 1.0)).view(1, -1, 1, 1)

    def ours(self, x: Tensor, bias: Tensor) -> Tensor:
        return torch_dml_ops.value_scale_2d(x, self.scale, self.bias)

    def stock(self, x: Tensor, bias: Tensor) -> Tensor:
        return torch.add(bias, x, alpha=self.scale)


Workload = RoiPool | Resample | ValueScale

MAIN: dict[str, Workload] = {
    "roi_pool/faster_rcnn": RoiPool((1, 512, 38, 63), 300, 16, target=4),
    "roi_pool/wsddn": RoiPool((1, 512, 38, 63), 2000, 16, target=3),
    "roi_pool/oicr": RoiPool((1, 512, 75, 100), 2000, 8, target=4),
    "roi_pool/fpn": RoiPool((1, 256, 200, 336), 512, 4, max_side=112, target=3),
    "roi_pool/tiny": RoiPool((1, 256, 38, 63), 8, 16, target=1.5),
    "resample/down_1080p": Resample((1, 3, 1080, 1920), (750, 1333), target=1.2),
    "resample/up_480p": Resample((1, 3, 480, 640), (800, 1067)),
    "resample/nearest_x2": Resample((1, 256, 50, 84), (100, 168), "nearest", target=1.3),
    "resample/bilinear_x2": Resample((1, 256, 50, 84), (100, 168), target=3),
    "resample/masks": Resample((100, 1, 28, 28), (200, 200), target=1.8),
    "resample/logits": Resample((2, 21, 65, 65), (520, 520), target=1.4),
    "value_scale/f32_n1": ValueScale((1, 3, 800, 1333)),
    "value_scale/f32_n8": ValueScale((8, 3, 800, 1333), target=1.3),
    "value_scale/u8_n1": ValueScale((1, 3, 800, 1333), dtype=torch.uint8, target=1.8),
    "value_scale/u8_n8": ValueScale((8, 3, 800, 1333), dtype=torch.uint8, target=2.5),
}
OTHER_SHAPES: dict[str, Workload] = {
    "roi_pool/490_channels": RoiPool((1, 490, 50, 68), 300, 16, target=3),
    "roi_pool/batch_of_4": RoiPool((4, 256, 38, 63), 512, 16, target=3),
    "roi_pool/6_bins": RoiPool((1, 256, 38, 63), 1000, 16, bins=6, target=3),
    "roi_pool/14_bins": RoiPool((1, 1024, 38, 63), 128, 16, bins=14, target=3),
    "resample/batch_of_4": Resample((4, 3, 427, 640), (800, 1199), target=1.2),
    "resample/19_channels": Resample((1, 19, 97, 129), (385, 513), target=1.2),
    "resample/down_to_416": Resample((2, 3, 720, 1280), (416, 416), target=1.2),
}
TRAINING = {
    f"{name} + backward": replace(MAIN[name], backward=True, target=target)
    for name, target in {
        "roi_pool/faster_rcnn": 15,
        "roi_pool/wsddn": 15,
        "roi_pool/oicr": 15,
        "roi_pool/fpn": 10,
        "resample/down_1080p": 3,
        "resample/up_480p": 3,
        "resample/bilinear_x2": 3,
        "resample/masks": 3,
        "resample/logits": 3,
    }.items()
}
FORMATS = {
    f"{name} {label}": replace(MAIN[name], target=1, **change)
    for name in (
        "roi_pool/faster_rcnn",
        "resample/down_1080p",
        "resample/nearest_x2",
        "resample/bilinear_x2",
        "value_scale/f32_n1",
    )
    for label, change in {
        "channels_last": {"channels_last": True},
        "float16": {"dtype": torch.float16},
        "bfloat16": {"dtype": torch.bfloat16},
    }.items()
}

"""What is measured, and the speed-up that each workload should reach."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

import torch_dml_ops

Shape = tuple[int, int, int, int]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def uniform(*shape: int, seed: int) -> Tensor:
    return torch.rand(shape, generator=seeded(seed))


def random_boxes(count: int, height: int, width: int, smallest: float, largest: float, cap: float = math.inf) -> Tensor:
    """Inside the image. Their sqrt(area) and their aspect, 0.5 to 2, are log-uniform, and no side passes `cap`."""
    u = uniform(4, count, seed=1)
    size, stretch = smallest * (largest / smallest) ** u[0], 2 ** (u[1] - 0.5)
    w, h = (size * stretch).clamp(max=min(width, cap)), (size / stretch).clamp(max=min(height, cap))
    left, top = u[2] * (width - w), u[3] * (height - h)
    return torch.stack([left, top, left + w, top + h], dim=1)


def spread_over(images: int, boxes: Tensor) -> Tensor:
    return torch.cat([torch.arange(len(boxes))[:, None] % images, boxes], dim=1)


@dataclass(frozen=True, kw_only=True)
class Options:
    stock_name: ClassVar[str] = "torch"
    exact: ClassVar[bool] = False
    leaves: ClassVar[int] = 1  # how many of the inputs get gradients

    target: float | None = 1.0
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    backward: bool = False
    consumed: bool = False  # a sum follows, which reads the output
    stock_only: bool = False
    has_floor: bool = True  # the time is bound by reading all of the input and writing the output

    @property
    def has_other_peers(self) -> bool:
        """The other libraries take part only where they take the same tensors."""
        is_16_bit = self.dtype in (torch.float16, torch.bfloat16)
        return not (self.stock_only or self.backward or self.consumed or self.channels_last or is_16_bit)

    def laid_out(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, memory_format=torch.channels_last if self.channels_last else torch.contiguous_format)


@dataclass(frozen=True)
class RoiPool(Options):
    stock_name = "torchvision"
    exact = True

    shape: Shape
    boxes: int
    stride: int
    max_side: float = math.inf
    bins: int = 7

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        height, width = (side * self.stride - 1 for side in self.shape[2:])
        boxes = random_boxes(
            self.boxes, height, width, 16, min(self.max_side, math.sqrt(height * width)), self.max_side
        )
        return self.laid_out(torch.randn(self.shape, generator=seeded(0))), spread_over(self.shape[0], boxes)

    def ours(self, x: Tensor, rois: Tensor) -> Tensor:
        return torch_dml_ops.roi_pool(x, rois, self.bins, 1 / self.stride)

    def stock(self, x: Tensor, rois: Tensor) -> Tensor:
        # torchvision has no bfloat16 kernel, and in float16 it would pool other cells.
        return torchvision.ops.roi_pool(x.float(), rois, self.bins, 1 / self.stride).to(x.dtype)


@dataclass(frozen=True)
class RoiAlign(Options):
    stock_name = "torchvision"

    shape: Shape
    boxes: int
    stride: int
    sides: tuple[int, int]
    bins: int = 7
    ratio: int = 2
    aligned: bool = False

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        boxes = random_boxes(self.boxes, self.shape[2] * self.stride, self.shape[3] * self.stride, *self.sides)
        return self.laid_out(uniform(*self.shape, seed=0)), spread_over(self.shape[0], boxes)

    def ours(self, x: Tensor, rois: Tensor) -> Tensor:
        return torch_dml_ops.roi_align(x, rois, self.bins, 1 / self.stride, self.ratio, self.aligned)

    def stock(self, x: Tensor, rois: Tensor) -> Tensor:
        output = torchvision.ops.roi_align(x.float(), rois, self.bins, 1 / self.stride, self.ratio, self.aligned)
        return output.to(x.dtype)


@dataclass(frozen=True)
class Nms(Options):
    stock_name = "torchvision"
    exact = True

    boxes: int
    objects: int
    threshold: float
    has_floor: bool = field(default=False, kw_only=True)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """Boxes jittered around some objects."""
        objects = random_boxes(self.objects, 800, 1333, 24, 500)[torch.arange(self.boxes) % self.objects]
        jitter = (uniform(self.boxes, 4, seed=2) - 0.5) * 0.6 * (objects[:, 2:] - objects[:, :2]).repeat(1, 2)
        return objects + jitter, uniform(self.boxes, seed=3)

    def ours(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return torch_dml_ops.nms(boxes, scores, self.threshold)

    def stock(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return torchvision.ops.nms(boxes, scores, self.threshold)


@dataclass(frozen=True)
class Resample(Options):
    shape: Shape
    size: tuple[int, int]
    mode: str = "bilinear"
    antialias: bool = False

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.laid_out(uniform(*self.shape, seed=0) * (255 if self.dtype == torch.uint8 else 1)),)

    def ours(self, x: Tensor) -> Tensor:
        return torch_dml_ops.interpolate(x, self.size, mode=self.mode, antialias=self.antialias)

    def stock(self, x: Tensor) -> Tensor:
        return F.interpolate(x, self.size, mode=self.mode, antialias=self.antialias)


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


@dataclass(frozen=True)
class Attention(Options):
    leaves = 3

    shapes: tuple[tuple[int, int], ...]
    queries: int | None = None  # or one on each cell, as in an encoder
    images: int = 1
    heads: int = 8
    depth: int = 32
    points: int = 4
    has_floor: bool = field(default=False, kw_only=True)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """A query's points lie about three cells from its centre."""
        grids = [torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in shape)) for shape in self.shapes]
        cells = torch.cat(grids).flip(1)
        centres = cells if self.queries is None else uniform(self.queries, 2, seed=1)
        shape = self.images, len(centres), self.heads, len(self.shapes), self.points
        steps = 3 * torch.randn(*shape, 2, generator=seeded(2)) / torch.tensor(self.shapes).flip(1)[:, None]
        weights = torch.randn(shape, generator=seeded(3)).flatten(3).softmax(3).view(shape)
        value = torch.randn(self.images, len(cells), self.heads, self.depth, generator=seeded(0))
        return value, centres.view(1, -1, 1, 1, 1, 2) + steps, weights

    def ours(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return torch_dml_ops.deformable_attention(value, self.shapes, locations, weights)

    def stock(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        """A level at a time, which is faster than the libraries' way of stacking them."""
        maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in self.shapes], 2)
        grids, weights = (2 * locations - 1).transpose(1, 2).flatten(0, 1), weights.transpose(1, 2).flatten(0, 1)
        total = 0
        for level, shape in enumerate(self.shapes):
            samples = F.grid_sample(
                maps[level].reshape(-1, self.depth, *shape), grids[:, :, level], align_corners=False
            )
            total = total + (samples * weights[:, None, :, level]).sum(-1)
        return total.view(self.images, self.heads * self.depth, -1).transpose(1, 2)


@dataclass(frozen=True)
class DeformConv(Options):
    """A modulated 3x3 kernel, with as many channels out as in."""

    stock_name = "torchvision"
    leaves = 4

    shape: Shape
    groups: int = 1
    offset_groups: int = 1
    has_floor: bool = field(default=False, kw_only=True)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        (images, channels, *size), places = self.shape, 9 * self.offset_groups
        offset = 2 * torch.randn(images, 2 * places, *size, generator=seeded(1))
        weight = torch.randn(channels, channels // self.groups, 3, 3, generator=seeded(2)) / channels
        return torch.randn(self.shape, generator=seeded(0)), offset, weight, uniform(images, places, *size, seed=3)

    def ours(self, *inputs: Tensor) -> Tensor:
        """`timing.bound` keeps the patch in force for a backward."""
        with torch_dml_ops.patch():
            return self.stock(*inputs)

    def stock(self, x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return torchvision.ops.deform_conv2d(x, offset, weight, padding=1, mask=mask)


Workload = RoiPool | RoiAlign | Nms | Resample | ValueScale | Attention | DeformConv
FULL_HD = 1, 3, 1080, 1920

MAIN: dict[str, Workload] = {
    "roi_align/fpn_p2": RoiAlign((1, 256, 200, 336), 600, 4, (16, 112), target=10),
    "roi_align/fpn_p4": RoiAlign((1, 256, 50, 84), 300, 16, (224, 448), target=10),
    "roi_align/mask_head": RoiAlign((1, 256, 100, 168), 100, 8, (112, 224), 14, target=10),
    "roi_align/c4_adaptive": RoiAlign((1, 1024, 50, 84), 300, 16, (32, 600), 14, 0, True, target=10),
    "roi_align/mask_targets": RoiAlign((1, 1, 800, 1333), 128, 1, (32, 600), 28, -1, target=8),
    "nms/rpn_test": Nms(4700, 200, 0.7, target=1.5),
    "nms/rpn_train": Nms(12000, 300, 0.7, target=1.5),
    "nms/final": Nms(1000, 30, 0.5),
    "nms/few": Nms(100, 10, 0.5, stock_only=True),
    "roi_pool/faster_rcnn": RoiPool((1, 512, 38, 63), 300, 16, target=5),
    "roi_pool/wsddn": RoiPool((1, 512, 38, 63), 2000, 16, target=5),
    "roi_pool/oicr": RoiPool((1, 512, 75, 100), 2000, 8, target=8),
    "roi_pool/fpn": RoiPool((1, 256, 200, 336), 512, 4, max_side=112, target=3.5),
    "roi_pool/tiny": RoiPool((1, 256, 38, 63), 8, 16, target=None),
    "resample/antialias_224": Resample(FULL_HD, (224, 398), antialias=True, target=3),
    "resample/antialias_750": Resample(FULL_HD, (750, 1333), antialias=True, target=3),
    "resample/antialias_cubic": Resample(FULL_HD, (518, 921), "bicubic", antialias=True, target=3),
    "resample/antialias_u8": Resample(FULL_HD, (224, 398), antialias=True, dtype=torch.uint8, channels_last=True),
    "resample/down_1080p": Resample(FULL_HD, (750, 1333), target=2),
    "resample/up_480p": Resample((1, 3, 480, 640), (800, 1067), target=1.3),
    "resample/nearest_x2": Resample((1, 256, 50, 84), (100, 168), "nearest", target=1.3),
    "resample/bilinear_x2": Resample((1, 256, 50, 84), (100, 168), target=3.5),
    "resample/masks": Resample((100, 1, 28, 28), (200, 200), target=3),
    "resample/logits": Resample((2, 21, 65, 65), (520, 520), target=1.5),
    "value_scale/f32_n1": ValueScale((1, 3, 800, 1333)),
    "value_scale/f32_n8": ValueScale((8, 3, 800, 1333), target=1.1),
    "value_scale/u8_n1": ValueScale((1, 3, 800, 1333), dtype=torch.uint8, target=2),
    "value_scale/u8_n8": ValueScale((8, 3, 800, 1333), dtype=torch.uint8, target=2.6),
}
DEFORMABLE: dict[str, Workload] = {
    "deformable_attention/deformable_detr": Attention(((60, 80), (30, 40), (15, 20), (8, 10)), target=7),
    "deformable_attention/mask2former": Attention(((12, 12), (24, 24), (48, 48)), target=7),
    "deformable_attention/rt_detr": Attention(((80, 80), (40, 40), (20, 20)), 300, target=7),
    "deform_conv2d/centernet": DeformConv((1, 64, 128, 128), target=1.2),
    "deform_conv2d/resnet_c3": DeformConv((1, 128, 100, 168), target=1.2),
    "deform_conv2d/resnet_c5": DeformConv((1, 512, 25, 42), target=1.2),
}
OTHER_SHAPES: dict[str, Workload] = {
    "roi_align/490_channels": RoiAlign((1, 490, 50, 68), 300, 16, (32, 600)),
    "roi_align/batch_of_4": RoiAlign((4, 256, 50, 84), 512, 16, (64, 448)),
    "roi_align/8_boxes": RoiAlign((1, 256, 200, 336), 8, 4, (16, 600), has_floor=False),
    "roi_align/rgb_crops": RoiAlign((2, 3, 720, 1280), 32, 1, (64, 500), 112, 0, True, has_floor=False),
    "roi_pool/490_channels": RoiPool((1, 490, 50, 68), 300, 16, target=3),
    "roi_pool/batch_of_4": RoiPool((4, 256, 38, 63), 512, 16, target=3),
    "roi_pool/6_bins": RoiPool((1, 256, 38, 63), 1000, 16, bins=6, target=3),
    "roi_pool/14_bins": RoiPool((1, 1024, 38, 63), 128, 16, bins=14, target=3),
    "resample/batch_of_4": Resample((4, 3, 427, 640), (800, 1199), target=1.2),
    "resample/19_channels": Resample((1, 19, 97, 129), (385, 513), target=1.2),
    "resample/down_to_416": Resample((2, 3, 720, 1280), (416, 416), target=1.2),
    "deformable_attention/batch_of_4": Attention(((40, 40), (20, 20), (10, 10)), 900, images=4),
    "deformable_attention/depth_20": Attention(((37, 50), (19, 25)), images=2, heads=6, depth=20, points=3),
    "deform_conv2d/64_boxes": DeformConv((64, 128, 7, 7)),
    "deform_conv2d/32_groups": DeformConv((2, 256, 25, 42), groups=32),
    "deform_conv2d/8_offset_groups": DeformConv((2, 64, 64, 64), offset_groups=8),
}
TRAINING = {
    f"{name} + backward": replace(MAIN[name], backward=True, target=target)
    for name, target in {
        **{name: 20 for name in MAIN if name.startswith("roi_align")},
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
} | {
    f"{name} + backward": replace(work, backward=True, target=10 if isinstance(work, Attention) else 3)
    for name, work in DEFORMABLE.items()
}
PAIRS = {
    f"{name} + sum": replace(work, consumed=True, target=1)
    for name, work in MAIN.items()
    if work.stock_name == "torch" or name in ("roi_align/fpn_p4", "roi_pool/faster_rcnn")
}
FORMATS = {
    f"{name} {label}": replace(MAIN[name], target=1, **change)
    for name in (
        "roi_align/fpn_p4",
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

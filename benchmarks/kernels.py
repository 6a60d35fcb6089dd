"""What this package's own kernels cost the GPU, beside a plain copy."""

import ctypes
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_directml
from timing import reported
from torch import Tensor
from torch.utils._pytree import tree_leaves

import torch_dml_ops as dml

DEVICE = torch_directml.device()
HEADER = ["Call", "ms", "Dispatches", "GB/s", "Share of a copy's"]
_SHORTEST_BURST = 0.02  # seconds, beside which the wait for a fast GPU is short


class Cost(NamedTuple):
    seconds: float
    dispatches: str  # only the test device counts them


def _dispatches() -> int:
    return ctypes.CDLL("libd3d12.so").softgpu_counter(0) if "SOFTGPU_HLSL" in os.environ else 0


def cost(call: Callable[[], Any]) -> Cost:
    """Of a call in the fastest of three bursts, each of which ends with a wait for the GPU."""
    marker = torch.zeros(1).to(DEVICE)

    def burst(count: int) -> Cost:
        before, start = _dispatches(), time.perf_counter()
        for _ in range(count):
            call()
        marker.cpu()
        return Cost((time.perf_counter() - start) / count, str((_dispatches() - before) // count or ""))

    burst(1)  # it compiles and checks
    count = min(int(_SHORTEST_BURST / burst(1).seconds) + 1, 16)
    return min(burst(count) for _ in range(3))


def trained(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], Any]:
    leaves = [each.clone().requires_grad_() for each in inputs]
    gradient = torch.ones(function(*leaves).shape).to(DEVICE)
    return lambda: (output := function(*leaves), torch.autograd.grad(output, leaves, gradient))


def _calls() -> dict[str, tuple[Tensor, Callable[[Tensor], Tensor]]]:
    torch.manual_seed(0)
    corners = torch.rand(300, 2, 2) * torch.tensor([63, 38])
    rois = torch.cat([torch.zeros(300, 1), corners.amin(1), corners.amax(1)], 1).to(DEVICE)
    photo, features = torch.randint(256, (1, 3, 1080, 1920), dtype=torch.uint8), torch.randn(1, 128, 38, 63)
    image, gains = photo.float(), torch.rand(32).to(DEVICE)
    coarse, boxes = torch.randn(1, 128, 19, 32).to(DEVICE), (rois.cpu()[:30, 1:] * 10).to(DEVICE)
    levels = {"sampling_ratio": 2, "canonical_size": 16, "canonical_level": 1}
    return {
        "A plain copy": (image, torch.clone),
        "roi_pool": (features, lambda x: dml.roi_pool(x, rois, 7)),
        "roi_pool, float16": (features.half(), lambda x: dml.roi_pool(x, rois, 7)),
        "roi_pool + backward": (features, lambda x: dml.roi_pool(x, rois, 7)),
        "resample, antialiased to 224": (image, lambda x: dml.resample(x, None, "linear-antialias", [224, 398])),
        "resample, antialiased to 750": (image, lambda x: dml.resample(x, None, "linear-antialias", [750, 1333])),
        "resample, cubic to 518": (image, lambda x: dml.resample(x, None, "cubic-antialias", [518, 921])),
        "resample, uint8 linear": (photo, lambda x: dml.resample(x, None, "linear", [640, 1138])),
        "resample, cubic doubled + backward": (torch.rand(2, 32, 50, 84), lambda x: dml.resample(x, [2, 2], "cubic")),
        "value_scale_2d, uint8": (photo, lambda x: dml.value_scale_2d(x, 1 / 255, [1.0, 2.0, 3.0])),
        "value_scale_2d, 32 channels": (torch.rand(2, 32, 200, 336), lambda x: dml.value_scale_2d(x, gains, gains)),
        "normalize": (image, lambda x: dml.normalize(x, [1.0, 2.0, 3.0], [2.0, 3.0, 4.0])),
        "preprocess, uint8 to 640×640": (photo, lambda x: dml.preprocess(x, 640, 0.4, 0.2, fit="center")[0]),
        "pool_pyramid, two levels": (features, lambda x: dml.pool_pyramid([x, coarse], rois, 7, [1, 0.5], **levels)),
        "paste_masks": (torch.rand(30, 1, 28, 28), lambda x: dml.paste_masks(x, boxes, (380, 630))),
        "roi_align": (features, lambda x: dml.roi_align(x, rois, 7, 1.0, 2)),
        "roi_align + backward": (features, lambda x: dml.roi_align(x, rois, 7, 1.0, 2)),
    }


def rows() -> list[list[str]]:
    """The bytes are those of the input and the output, and as many again for a backward."""
    found, copy_rate = [], 0.0
    for name, (input, function) in _calls().items():
        x, passes = input.to(DEVICE), 1 + ("backward" in name)
        call = trained(function, x) if passes == 2 else lambda: function(x)  # noqa: B023
        seconds, dispatches = cost(call)
        rate = passes * (x.nbytes + tree_leaves(call())[0].nbytes) / seconds
        copy_rate = copy_rate or rate
        found.append(reported(name, f"{seconds * 1e3:.3g}", dispatches, f"{rate / 1e9:.3g}", f"{rate / copy_rate:.0%}"))
    return found

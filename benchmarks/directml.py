"""The DirectML kernels beside stock torch-directml, and what they cost the host."""

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import device
import host
import kernels
import torch
import torch_directml
from timing import bound, error_of, interleaved, reported, table
from torch import Tensor
from workloads import MAIN, TRAINING, Resample, RoiAlign, RoiPool, ValueScale, Workload

from torch_dml_ops import resample
from torch_dml_ops._directml.runtime import descriptors
from torch_dml_ops._directml.runtime.route import adapter_or_reason

DEVICE = torch_directml.device()
MARKER = torch.zeros(1).to(DEVICE)
TRAINED = "roi_align/fpn_p4", "roi_pool/faster_rcnn", "resample/bilinear_x2"
WORKS = {
    # nms runs on the CPU's kernel, and torch-directml has no channels_last.
    **{name: work for name, work in MAIN.items() if not name.startswith("nms") and not work.channels_last},
    **{name: work for name, work in TRAINING.items() if name.startswith(TRAINED)},
}


def finished(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Reading a tensor back waits for all the work before it."""
    return lambda: (call(), MARKER.cpu())[0]


def on_device(work: Workload) -> tuple[Tensor, ...]:
    return tuple(tensor.to(DEVICE) for tensor in work.inputs)


def beside_stock(name: str, work: Workload) -> list[str]:
    inputs, expected = on_device(work), bound(work, work.stock, work.inputs)()
    calls = {"ours": bound(work, work.ours, inputs), "stock": bound(work, work.stock, inputs)}
    errors = [error_of(call(), expected) for call in calls.values()]
    if errors[0] > 5e-4:
        raise SystemExit(f"{name}: our result is off by {errors[0]:.1e}")
    times = interleaved({who: finished(call) for who, call in calls.items()}, rounds=3, budget=1.5)
    return reported(
        name, *(f"{seconds * 1e3:.1f}" for seconds in times.values()), *(f"{error:.0e}" for error in errors)
    )


def host_times() -> list[list[str]]:
    works = {
        "roi_align": RoiAlign((1, 8, 16, 16), 8, 16, (16, 200)),
        "roi_pool": RoiPool((1, 8, 16, 16), 8, 16),
        "interpolate": Resample((1, 3, 16, 16), (24, 24)),
        "value_scale_2d": ValueScale((1, 3, 16, 16)),
    }
    x = on_device(works["interpolate"])[0]
    calls = {"x + x": lambda: x + x, **{name: partial(work.ours, *on_device(work)) for name, work in works.items()}}
    calls["resample"] = partial(resample, x, [1.5, 1.5], "linear")
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(100):
        for name, call in calls.items():
            for _ in range(2):  # the first also runs what the last candidate queued, which leaves the caches cold
                finished(call)()
            start = time.perf_counter()
            for _ in range(10):  # too few to fill a command list, so the device stays idle
                call()
            samples[name].append((time.perf_counter() - start) / 10)
    times = {name: statistics.median(each) for name, each in samples.items()}
    return [[name, f"{seconds * 1e6:.0f}", f"{seconds / times['x + x']:.2f}×"] for name, seconds in times.items()]


def beside_the_descriptor() -> list[list[str]]:
    work = MAIN["roi_pool/faster_rcnn"]
    (x, rois), adapter = on_device(work), adapter_or_reason(DEVICE)
    pooled = work.boxes, work.shape[1], work.bins, work.bins

    def describe() -> object:
        return descriptors.RoiPooling(
            InputTensor=descriptors.tensor(x.dtype, work.shape),
            ROITensor=descriptors.tensor(x.dtype, (1, 1, work.boxes, 5)),
            OutputTensor=descriptors.tensor(x.dtype, pooled),
            SpatialScale=1 / work.stride,
            PooledSize=descriptors.Size2d(Width=work.bins, Height=work.bins),
        )

    def bare() -> Tensor:
        output = x.new_empty(pooled)
        adapter.run(adapter.operator(describe, (), [x, rois], [output]))
        return output

    ours, descriptor = interleaved({"ours": finished(partial(work.ours, x, rois)), "bare": finished(bare)}).values()
    return [[f"{ours * 1e3:.1f}", f"{descriptor * 1e3:.1f}", f"{ours / descriptor:.2f}×"]]


def sections(only: str) -> Iterator[str]:
    warnings.filterwarnings("ignore", ".*not currently supported on the DML backend")
    warnings.filterwarnings("error", "torch_dml_ops")  # the CPU route is not what is measured
    yield f"Adapter: {torch_directml.device_name(DEVICE.index).rstrip(chr(0))}."
    if only in "Kernels":
        yield f"## Our kernels beside a plain copy\n\n{table(kernels.HEADER, kernels.rows())}"
    if only in "Common calls":
        yield f"## Common calls, with patch() and without\n\n{table(device.HEADER, device.rows(models=False))}"
    if only in "Models" and "SOFTGPU_HLSL" in os.environ:
        title = "Models: the GPU's time outside convolutions and matrix products"
        yield f"## {title}\n\n{table(device.HEADER[:-1], device.rows(models=True))}"
    if only in "Host time":
        yield f"## Host time of a cached call\n\n{table(['Call', 'µs', 'Over `x + x`'], host_times())}"
    if only in "Cost of patch()":
        header = ["Work", "Without `patch()`, µs", "With it, µs", "Ratio"]
        yield f"## Cost of patch() to the calling thread\n\n{table(header, host.rows())}"
    if only in "Bare descriptor":
        header = ["Ours, ms", "Bare ROI_POOLING, ms", "Ratio"]
        yield f"## Cost of exactness on faster_rcnn\n\n{table(header, beside_the_descriptor())}"
    rows = [beside_stock(name, replace(work)) for name, work in WORKS.items() if only in name]
    header = ["Workload", "Ours, ms", "Stock, ms", "Our error", "Stock's error"]
    yield f"## Beside stock torch-directml\n\nErrors are relative to the CPU's largest value.\n\n{table(header, rows)}"

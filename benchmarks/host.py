"""What patch() costs the calling thread on DirectML, beside a process that has never called it."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import torch
import torch_directml
import torchvision

import torch_dml_ops

os.environ["YOLO_OFFLINE"] = "true"  # or importing Ultralytics reaches for the network
TINY = "x + x", "int64 x + x", "x.view(-1)", "x[1]"
WORKS = *TINY, "SGD step", "AdamW step, changing rate", "MobileNetV3", "YOLOv8n", "ViT"
ROUNDS = 40


def model(name: str) -> torch.nn.Module:
    if name == "YOLOv8n":
        from ultralytics.nn.tasks import DetectionModel

        return DetectionModel("yolov8n.yaml", verbose=False)
    if name == "ViT":
        from transformers import ViTConfig, ViTModel

        return ViTModel(ViTConfig(32, 4, 2, 64, image_size=32))
    return torchvision.models.mobilenet_v3_small()


@cache
def prepared(name: str) -> tuple[Callable[[], object], int]:
    """The call, and how many of them make a sample."""
    device = torch_directml.device()
    if name in TINY:
        x = torch.ones(4, 4, dtype=torch.int64 if "int64" in name else None).to(device)
        return {"x.view(-1)": partial(x.view, -1), "x[1]": lambda: x[1]}.get(name, lambda: x + x), 10
    network = model(name).eval().to(device)
    if " step" in name:
        for parameter in network.parameters():
            parameter.grad = torch.zeros(parameter.shape).to(device)
        if name == "SGD step":
            return torch.optim.SGD(network.parameters(), 0.1, momentum=0.9).step, 1
        optimizer = torch.optim.AdamW(list(network.parameters())[:24])
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return lambda: (optimizer.step(), schedule.step()), 1
    return torch.no_grad()(partial(network, torch.rand(2, 3, 32, 32).to(device))), 1


def sample(name: str) -> float:
    """Seconds of this thread's CPU time for a call."""
    call, count = prepared(name)
    for _ in range(2):  # the first warms the caches
        start = time.thread_time()
        for _ in range(count):
            call()
        seconds = time.thread_time() - start
        # Reading back waits for the device, whose threads would otherwise slow the next sample down.
        torch.zeros(1).to(torch_directml.device()).cpu()
    return seconds / count


def start(patched: bool) -> None:
    if patched:
        torch_dml_ops.patch()
    (torch.ones(1).to(torch_directml.device()) * 2).cpu()  # the device's threads start now, free to use any core
    if hasattr(os, "sched_setaffinity"):  # both processes are timed on the same one, because cores differ in speed
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def rows() -> list[list[str]]:
    """The two processes take turns."""
    stock, patched = (ProcessPoolExecutor(1, get_context("spawn"), start, (each,)) for each in (False, True))
    found = []
    with stock, patched:
        for name in WORKS:
            rounds = ROUNDS * (10 if name in TINY else 1)
            pairs = [[pool.submit(sample, name).result() for pool in (stock, patched)] for _ in range(rounds)]
            before, after = map(statistics.median, zip(*pairs, strict=True))
            found.append([name, f"{before * 1e6:,.1f}", f"{after * 1e6:,.1f}", f"{after / before:.2f}×"])
    return found

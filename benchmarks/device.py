"""What torch's common calls, and whole models, cost the GPU with patch() and without it."""

import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import host
import torch
import torch.nn.functional as F
from kernels import DEVICE, Cost, cost, trained
from timing import reported
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torch_dml_ops

HEADER = ["Call", "Without `patch()`, ms", "With it, ms", "Ratio", "Dispatches"]
MODELS = "MobileNetV3 forward", "YOLOv8n forward", "ViT training step"
_PRODUCTS = "convolution", "convolution_backward", "mm", "bmm", "addmm"
_ROUNDS = 3


@cache
def calls() -> dict[str, Callable[[], Any]]:
    """Each gets about half a million elements."""
    torch.manual_seed(0)
    x, y, rows, q, scores = (
        torch.randn(shape).to(DEVICE) for shape in [*[(2, 32, 96, 96)] * 2, (1152, 512), (2, 4, 256, 32), (2, 50_000)]
    )
    gain, shift, wide = (torch.rand(size).to(DEVICE) for size in (32, 32, 512))
    index, labels = (torch.randint(size, (1152,)).to(DEVICE) for size in (1152, 512))
    half, mask, weights = x.half(), x > y, [torch.randn(128, 128).to(DEVICE).requires_grad_() for _ in range(36)]
    for weight in weights:
        weight.grad = torch.randn(128, 128).to(DEVICE)
    return {
        "x + y": lambda: x + y,
        "relu": x.relu,
        "relu float16": half.relu,
        "relu6": lambda: F.relu6(x),
        "clamp": lambda: x.clamp(-1, 1),
        "maximum": lambda: torch.maximum(x, y),
        "tanh": x.tanh,
        "square": lambda: x**2,
        "rsqrt": x.rsqrt,
        "where": lambda: torch.where(mask, x, y),
        "masked_fill": lambda: x.masked_fill(mask, 0),
        "mask & mask": lambda: mask & mask,
        "to float16": x.half,
        "to float32": half.float,
        "mask to float32": mask.float,
        "permuted copy": lambda: x.permute(0, 2, 3, 1).contiguous(),
        "cat": lambda: torch.cat([x, y], 1),
        "pad": lambda: F.pad(x, (1, 1, 1, 1)),
        "flip": lambda: x.flip(3),
        "max": x.max,
        "max of rows": lambda: rows.max(1),
        "argmax of channels": lambda: x.argmax(1),
        "var of rows": lambda: rows.var(1),
        "log_softmax": lambda: rows.log_softmax(1),
        "index rows": lambda: rows[index],
        "topk": lambda: scores.topk(100),
        "max_pool2d": lambda: F.max_pool2d(x, 3, 2, 1),
        "avg_pool2d": lambda: F.avg_pool2d(x, 2),
        "batch_norm": lambda: F.batch_norm(x, shift, gain, gain, shift),
        "group_norm": lambda: F.group_norm(x, 8, gain, shift),
        "layer_norm": lambda: F.layer_norm(rows, [512], wide, wide),
        "attention": lambda: F.scaled_dot_product_attention(q, q, q),
        "relu + backward": trained(torch.relu, x),
        "silu + backward": trained(F.silu, x),
        "gelu + backward": trained(F.gelu, x),
        "hardswish + backward": trained(F.hardswish, x),
        "leaky_relu + backward": trained(F.leaky_relu, x),
        "max_pool2d + backward": trained(lambda x: F.max_pool2d(x, 3, 2, 1), x),
        "batch_norm + backward": trained(
            lambda x, *affine: F.batch_norm(x, shift, gain, *affine, True), x, gain, shift
        ),
        "group_norm + backward": trained(lambda x, *affine: F.group_norm(x, 8, *affine), x, gain, shift),
        "layer_norm + backward": trained(lambda x, *affine: F.layer_norm(x, [512], *affine), rows, wide, wide),
        "softmax + backward": trained(lambda x: x.softmax(1), rows),
        "cross_entropy + backward": trained(lambda x: F.cross_entropy(x, labels), rows),
        "bce_with_logits + backward": trained(lambda x: F.binary_cross_entropy_with_logits(x, y), x),
        "index rows + backward": trained(lambda x: x[index], rows),
        "dropout + backward": trained(lambda x: F.dropout(x, 0.1), x),
        "SGD step": torch.optim.SGD(weights, 0.01, 0.9, weight_decay=0.1).step,
        "AdamW step": torch.optim.AdamW(weights).step,
        "clip_grad_norm_": lambda: torch.nn.utils.clip_grad_norm_(weights, 1.0),
    }


def _call_cost(name: str) -> Cost:
    return cost(calls()[name])


class _WithoutProducts(TorchDispatchMode):
    """It answers each convolution and matrix product with what the CPU gave the first time."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Any] = []
        self.count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if op._opname not in _PRODUCTS:
            return op(*args, **options or {})
        self.count += 1
        if self.count > len(self.results):
            on_cpu = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
            self.results.append(tree_map_only(torch.Tensor, lambda x: x.contiguous().to(DEVICE), on_cpu))
        return tree_map_only(torch.Tensor, torch.Tensor.detach, self.results[self.count - 1])


@cache
def _model(name: str) -> Callable[[], Any]:
    torch.manual_seed(0)
    if name.startswith("ViT"):
        from transformers import ViTConfig, ViTModel

        network = ViTModel(ViTConfig(192, 4, 3, 768), add_pooling_layer=False).to(DEVICE)
        optimizer, images = torch.optim.AdamW(network.parameters()), torch.rand(4, 3, 224, 224).to(DEVICE)

        def run() -> None:
            optimizer.zero_grad()
            network(images).last_hidden_state.square().mean().backward()
            optimizer.step()
    else:
        network = host.model(name.split()[0]).eval().to(DEVICE)
        run = torch.no_grad()(partial(network, torch.rand(2, 3, 224, 224).to(DEVICE)))
    mode = _WithoutProducts()

    def without_products() -> None:
        mode.count = 0
        with mode:
            run()

    return without_products


def _model_cost(name: str) -> Cost:
    """The time of all threads but the calling one, which on the test device is the GPU's."""
    call, marker, times = _model(name), torch.zeros(1).to(DEVICE), []
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(2):
            start = time.process_time() - time.thread_time()
            call(), marker.cpu()
            times.append(time.process_time() - time.thread_time() - start)
    return Cost(times[-1], "")


def _start(patched: bool) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if patched:
        torch_dml_ops.patch()


def _names() -> list[str]:
    return list(calls())


def rows(models: bool) -> list[list[str]]:
    """Two processes take turns, one of which never calls patch()."""
    pools = [ProcessPoolExecutor(1, get_context("spawn"), _start, (each,)) for each in (False, True)]
    measure, found = _model_cost if models else _call_cost, []
    with pools[0], pools[1]:
        for name in MODELS if models else pools[0].submit(_names).result():
            turns = [[pool.submit(measure, name).result() for pool in pools] for _ in range(_ROUNDS)]
            before, after = map(min, zip(*turns, strict=True))
            times = (f"{each.seconds * 1e3:.3g}" for each in (before, after))
            counts = f"{before.dispatches or 0} → {after.dispatches}" if after.dispatches else ""
            found.append(reported(name, *times, f"{after.seconds / before.seconds:.2f}×", counts))
    return [row[:-1] for row in found] if models else found

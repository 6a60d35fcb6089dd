"""python -m torch_dml_ops: what a bug report needs. Exits non-zero on a wrong result."""

import os
import platform
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from . import _portable, interpolate, roi_pool, value_scale_2d
from ._cpu import core
from ._directml.route import adapter_or_reason

Call = Callable[[Tensor], Tensor]

# A plain box, one with float bin edges, one with corners on halves, and one that is partly outside.
_ROIS = torch.tensor([[0, 2, 4, 30, 20], [1, 0, 0, 112, 9], [0, 1, 5, 21, 13], [1, -9, 14, 40, 60.0]])


def _pool_by_hand(x: Tensor) -> Tensor:
    """roi_pool(x, _ROIS, 7, 0.5) from torch's own operations."""

    def bins(low: int, high: int) -> list[slice]:
        edges = torch.arange(8) * (torch.tensor(high - low + 1.0) / 7)
        starts, stops = (edges[:-1].floor() + low).clamp(min=0), (edges[1:].ceil() + low).clamp(min=0)
        return [slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True)]

    corners = (_ROIS[:, 1:] / 2 + _ROIS[:, 1:].sign() / 2).int().tolist()
    windows = [
        x[int(image), :, rows, columns].flatten(1)
        for image, (left, top, right, bottom) in zip(_ROIS[:, 0], corners, strict=True)
        for rows in bins(top, bottom)
        for columns in bins(left, right)
    ]
    maxima = [window.max(1).values if window.numel() else x.new_zeros(3) for window in windows]
    return torch.stack(maxima).view(-1, 7, 7, 3).movedim(3, 1)


def _resize(**options: Any) -> tuple[Call, Call]:
    return partial(interpolate, **options), partial(torch.nn.functional.interpolate, **options)


def _scale(scale: list[float], bias: list[float]) -> tuple[Call, Call]:
    return partial(value_scale_2d, scale=scale, bias=bias), partial(
        _portable.value_scale_2d, scale=scale, bias=bias, inverse=False
    )


# Ours, and the same from torch on the CPU. Between them they reach every descriptor.
CHECKS: dict[str, tuple[Call, Call]] = {
    "roi_pool": (lambda x: roi_pool(x, _ROIS.to(x.device), 7, 0.5), _pool_by_hand),
    "resample bilinear": _resize(size=(33, 47), mode="bilinear"),
    "resample align_corners": _resize(size=(33, 47), mode="bilinear", align_corners=True),
    "resample nearest": _resize(size=(50, 90), mode="nearest"),
    "resample nearest-exact": _resize(size=(70, 82), mode="nearest-exact"),
    "value_scale_2d": _scale([0.5], [1.0, 2.0, 3.0]),
    "value_scale_2d_tensor": _scale([0.5, 1.0, 2.0], [1.0]),
}


def _results(call: Call, x: Tensor) -> list[Tensor]:
    """The output for inference, the output for training, and the gradient."""
    leaf = x.detach().requires_grad_()
    output = call(leaf)
    grad = (torch.arange(output.numel()) % 5).view(output.shape).to(x.dtype).to(x.device)
    return [each.detach().cpu().float() for each in (call(x), output, *torch.autograd.grad(output, leaf, grad))]


def _check(device: torch.device) -> bool:
    x = torch.randn(2, 3, 20, 60, generator=torch.Generator().manual_seed(0)).half()  # exact in both dtypes
    passed = True
    for name, (ours, reference) in CHECKS.items():
        expected = _results(reference, x.float())
        for dtype, tolerance in ((torch.float32, 2e-5), (torch.float16, 1e-3)):
            try:
                pairs = zip(_results(ours, x.to(dtype).to(device)), expected, strict=True)
                errors = [float((a - b).abs().max() / b.abs().max()) for a, b in pairs]
            except Exception:
                traceback.print_exc(file=sys.stdout)
                errors = [torch.nan] * 3
            good = all(error <= tolerance for error in errors)
            passed &= good
            detail = "inference {:.0e}, training {:.0e}, gradient {:.0e}".format(*errors)
            print(f"  {'ok' if good else 'WRONG':5} {name:23} {str(dtype)[6:]}  relative error: {detail}", flush=True)
    return passed


def _check_adapters() -> bool:
    try:
        import torch_directml
    except ImportError as error:
        print(f"\nDirectML: not available ({error})")
        return True
    print(f"\nDirectML: {torch_directml.device_count()} adapter(s), {torch_directml.directml_dll}", flush=True)
    passed = True
    for index in range(torch_directml.device_count()):
        name = torch_directml.device_name(index).rstrip("\0 ")
        print(f"Adapter {index}: {name}; float64 {torch_directml.has_float64_support(index)}", flush=True)
        adapter = adapter_or_reason(device := torch_directml.device(index))
        print(f"  route: through the CPU, because {adapter}" if isinstance(adapter, str) else f"  route: {adapter}")
        passed &= _check(device)
    return passed


def main() -> int:
    warnings.filterwarnings("ignore", "torch_dml_ops: .* goes through the CPU")  # the route is printed
    versions = {each.name.replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    for name in ("torch-dml-ops", "torch", "torchvision", "torch-directml", "numpy"):
        print(f"{name} {versions.get(name, 'is not installed')}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for name in sorted(os.environ):
        if name.startswith(("TORCH_DML_OPS_", "ATEN_CPU_")):
            print(f"{name}={os.environ[name]}")
    passed = _check_adapters()  # first: autograd serves only the devices that it knew at its first backward
    available = ", ".join(core.instruction_sets())
    print(f"\nCPU: {core.INSTRUCTION_SET} kernels (of {available}), {torch.get_num_threads()} threads")
    return 0 if _check(torch.device("cpu")) and passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""python -m torch_dml_ops: what a bug report needs. Exits non-zero on a wrong result."""

import os
import platform
import sys
import traceback
import warnings
from importlib import metadata
from unittest import mock

import torch
from torch import Tensor

from . import _backend, _portable, patch
from ._cpu import core
from ._directml.runtime.layout import why_untested
from ._directml.runtime.route import adapter_or_reason
from ._samples import Sample, samples


def _results(sample: Sample, x: Tensor) -> list[Tensor]:
    """The output for inference, and where there is a derivative the output for training and each gradient."""
    leaves = [each.detach().requires_grad_() for each in sample.leaves(x)]
    results = [sample(x), output := sample(*leaves)]
    if output.requires_grad:
        grad = (torch.arange(output.numel()) % 5).view(output.shape).to(output.dtype).to(x.device)
        grads = torch.autograd.grad(output, leaves, grad, allow_unused=True)
        results += [each for each in grads if each is not None]
    return [each.detach().cpu().float() for each in results]


def _expected(sample: Sample, device: torch.device) -> list[Tensor]:
    """A GPU must give the CPU's results, and the CPU those of torch's and torchvision's own kernels."""
    with mock.patch.object(_backend, "_cpu", _portable if device.type == "cpu" else _backend._cpu):
        return _results(sample, sample.input)


def _check(device: torch.device) -> bool:
    passed = True
    for sample in samples():
        try:
            expected = _expected(sample, device)
        except ImportError as error:
            print(f"  {'-':5} {sample.name:30} not checked: {error}")
            continue
        errors = []
        for dtype in (torch.float32, torch.float16):
            try:
                pairs = zip(_results(sample, sample.input.to(dtype).to(device)), expected, strict=True)
                errors.append(float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max()))
            except Exception:
                traceback.print_exc(file=sys.stdout)
                errors.append(torch.nan)
        passed &= (good := errors[0] <= 2e-5 and errors[1] <= 1e-3)
        detail = "float32 {:.0e}, float16 {:.0e}".format(*errors)
        print(f"  {'ok' if good else 'WRONG':5} {sample.name:30} relative error: {detail}", flush=True)
    return passed


def _check_patch() -> bool:
    import torch_directml

    from ._check import rules

    with patch():
        if why_untested():  # patch() has warned
            return True
        passed = True
        for index in range(torch_directml.device_count()):
            print(f"Adapter {index} under patch(), which takes about a minute:", flush=True)
            passed &= rules.check(device := torch_directml.device(index))
            _print_faults(device)
    return passed


def _print_faults(device: torch.device) -> None:
    adapter = adapter_or_reason(device)
    for fault in filter(None, () if isinstance(adapter, str) else adapter.faults.values()):
        print(f"  not used: {fault}")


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
        _print_faults(device)
    return _check_patch() and passed


def main() -> int:
    warnings.filterwarnings("ignore", "torch_dml_ops: .*(goes through the CPU|stands in)")  # printed with the adapter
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

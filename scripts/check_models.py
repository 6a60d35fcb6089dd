"""Hold stock detectors on DirectML against the CPU, without and with patch(), and write their tables in the docs.

Needs torch-directml, ultralytics 8.3.100 and transformers 4.49. Only the Linux test device counts bytes.
"""

import argparse
import ctypes
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch_directml
from torch.utils._python_dispatch import TorchDispatchMode

import torch_dml_ops
from torch_dml_ops._directml.runtime import fallback

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]
import detectors  # noqa: E402
import readme  # noqa: E402

KINDS = "detections", "losses", "gradients"
PAGE = """# Detectors on DirectML

Written by `python scripts/check_models.py`; [the method](../patch.md#the-models).

Adapter: {adapter}. Versions: {versions}.

## Relative error against the CPU

| Model | Answer | Without `patch()` | With it | Allowed |
| --- | --- | --- | --- | --- |
{errors}

## Traffic under `patch()`

Bytes read back for the batch of two.

| Model | Inference | Training step | Reads back 1,000 bytes or more over both | Runs on the CPU |
| --- | --- | --- | --- | --- |
{traffic}
"""


def bytes_read_back() -> int:
    if "SOFTGPU_HLSL" not in os.environ:
        return 0
    return ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_int)(("softgpu_counter", ctypes.CDLL("libd3d12.so")))(2)


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = bytes_read_back()
        result = operator(*args, **kwargs or {})
        self.bytes[operator.overloadpacket.__name__] += bytes_read_back() - before
        return result


def traffic(model: torch.nn.Module, device: torch.device) -> str:
    model, (images, targets) = model.to(device), detectors.batch(device)
    with Traffic() as mode:
        with torch.no_grad():
            model.eval()(images)
        inference = mode.bytes.total()
        detectors.backward(model, images, targets)
    largest = ", ".join(f"`{name}` ({size:,})" for name, size in mode.bytes.most_common() if size >= 1000)
    trips = ", ".join(sorted({f"`{trip.operator}`" for trip in fallback.calls}))
    return f"{inference:,} | {mode.bytes.total() - inference:,} | {largest or 'Nothing'} | {trips or 'Nothing'}"


def restored(saved: Path) -> tuple[torch.nn.Module, Any]:
    """Some of the models cannot be pickled."""
    name, state, expected = torch.load(saved, weights_only=True)
    model = detectors.MODELS[name]()
    model.load_state_dict(state)
    return model, expected


def without_the_patch(saved: Path) -> dict[str, float]:
    """Under no_grad, and with boxes in both images, which lets it get furthest."""
    model, expected = restored(saved)
    found, errors = detectors.answers(model, torch_directml.device(), inference=torch.no_grad), {}
    try:
        errors.update(islice(detectors.distances(found, expected), len(KINDS)))
    except Exception as error:
        print(f"Without the patch: {error!r:.200}")
    return errors


def with_the_patch(saved: Path) -> tuple[list[tuple[str, float]], str]:
    model, expected = restored(saved)
    device = torch_directml.device()
    torch_dml_ops.patch()
    return list(detectors.distances(detectors.answers(model, device), expected)), traffic(model, device)


def in_a_new_process(function: Callable[[Path], Any], saved: Path) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, saved).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"only print these rows, of: {', '.join(detectors.MODELS)}")
    names = parser.parse_args().models
    errors, reads, gradients, failed = [], [], [], False
    for name in names or detectors.MODELS:
        expected, allowed = detectors.reference(model := detectors.build(name))
        with tempfile.TemporaryDirectory() as folder:
            torch.save((name, model.state_dict(), expected), saved := Path(folder, "model.pt"))
            try:
                stock, failure = in_a_new_process(without_the_patch, saved), "Raises"
            except BrokenProcessPool:
                stock, failure = {}, "Aborts"
            patched, read = in_a_new_process(with_the_patch, saved)
        for kind in KINDS:
            steps = [(error, most) for (each, error), most in zip(patched, allowed, strict=True) if each == kind]
            error, most = max(steps, key=lambda step: step[0] / step[1])
            failed |= error > most
            before = f"{stock[kind]:.1e}" if kind in stock else failure
            errors.append(f"| {name * (kind == KINDS[0])} | {kind} | {before} | {error:.1e} | {most:.1e} |")
        gradients.append(f"| {name} | {before} | {error:.1e} |")  # the last kind
        reads.append(f"| {name} | {read} |")
        print(*errors[-len(KINDS) :], reads[-1], sep="\n", flush=True)
    if not names:
        packages = "torch", "torchvision", "torch-directml", "ultralytics", "transformers"
        page = PAGE.format(
            adapter=torch_directml.device_name(torch_directml.default_device()).rstrip("\0"),
            versions=", ".join(f"{each} {metadata.version(each)}" for each in packages),
            errors="\n".join(errors),
            traffic="\n".join(reads),
        )
        (ROOT / "docs/benchmarks/models.md").write_text(page, encoding="utf-8")
        header = ["| Model | torch-directml alone | With `patch()` |", "| --- | --- | --- |"]
        readme.write_table("scripts/check_models.py", "\n".join(header + gradients))
    sys.exit("An error is over what is allowed." if failed else 0)


if __name__ == "__main__":
    main()

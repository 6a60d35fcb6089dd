"""Run torch's own test samples on DirectML under patch(), for each ATen operator that the stock detectors call.

Prints those on which DirectML and the CPU differ. Needs expecttest, and what check_models.py needs.
"""

import argparse
import json
import random
import subprocess
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch_directml
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_dml_ops

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import detectors

MOST_SAMPLES = 60  # of one entry and dtype, drawn at random: max_pool2d has 1,440
# The entries of op_db that reach an operator of another name.
INDIRECT = """__getitem__ __rsub__ batch_norm cdist contiguous conv2d conv_transpose2d
    cross_entropy float group_norm interpolate item layer_norm linear log_softmax long matmul max_pool2d nll_loss pad
    relu6 reshape softmax to unique"""
UNPREDICTABLE = "empty", "empty_like", "new_empty", "new_empty_strided", "empty_strided", "uniform", "randint"


class Calls(TorchDispatchMode):
    """Collects the dtypes with which each operator is called."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: dict[str, set[str]] = defaultdict(set)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
            self.dtypes[operator.overloadpacket.__name__].update(str(each.dtype)[6:] for each in tensors[:1])
        return result


def operators_of_the_models() -> dict[str, list[str]]:
    calls = Calls()
    for name in detectors.MODELS:
        model = detectors.build(name)
        with calls:
            list(detectors.answers(model, "cpu", inference=torch.no_grad))
    return {name: sorted(dtypes) for name, dtypes in calls.dtypes.items()}


def groups(called: dict[str, list[str]]) -> Iterator[tuple[str, Any, Callable[..., Any], torch.dtype]]:
    """A label, an entry of op_db, its plain or in-place function, and a dtype."""
    for info in op_db:
        name = info.name.rpartition(".")[2]
        if name in UNPREDICTABLE or info.name.startswith(("masked.", "special.", "sparse.")):
            continue
        dtypes = {*called.get(name, ()), *called.get(f"{name}_", ())}
        if dtypes or name in INDIRECT.split():
            dtypes.add("float32")
        for suffix, function in ("", info.op), ("_", info.inplace_variant):
            for dtype in sorted(dtypes):
                if function and getattr(torch, dtype) in info.supported_dtypes("cpu"):
                    yield f"{info.name}{suffix} {info.variant_test_name} {dtype}", info, function, getattr(torch, dtype)


def outcome(function: Callable[..., Any], sample: Any, device: Any, differentiate: bool) -> list[Any]:
    """The results and the gradients, on the CPU."""

    def leaf(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone().to(device).requires_grad_(differentiate and tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, leaf, ((sample.input, *sample.args), sample.kwargs))
    results = tree_leaves(function(*args, **kwargs | ({"device": device} if "device" in kwargs else {})))
    roots, leaves = ([x for x in tree_leaves(tree) if getattr(x, "requires_grad", False)] for tree in (results, args))
    if roots and leaves:
        weights = [torch.arange(x.numel()).view(x.shape).cos().to(x) for x in roots]
        results += torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), results)


def describe(sample: Any) -> str:
    args, kwargs = tree_map_only(torch.Tensor, lambda x: list(x.shape), ((sample.input, *sample.args), sample.kwargs))
    return f"{args} {kwargs or ''}"[:100]


def work(called: dict[str, list[str]], only: list[str], start: tuple[int, int]) -> None:
    """Reports each sample before running it, so that the parent knows which one aborted."""
    warnings.simplefilter("ignore")
    torch_dml_ops.patch()
    for group, (label, info, function, dtype) in enumerate(groups(called)):
        if group < start[0] or (only and info.name.rpartition(".")[2] not in only):
            continue
        torch.manual_seed(0)
        differentiate = dtype.is_floating_point and info.supports_autograd and function is info.op
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiate))
        for number, sample in enumerate(random.Random(0).sample(samples, min(len(samples), MOST_SAMPLES))):
            if (group, number) < start:
                continue
            try:
                with Calls() as calls:
                    expected = outcome(function, sample, "cpu", differentiate)
            except (RuntimeError, TypeError):  # an in-place form that this sample does not suit
                continue
            print(json.dumps([group, number, label, describe(sample), list(calls.dtypes)]), flush=True)
            try:
                found = outcome(function, sample, torch_directml.device(), differentiate)
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
            except Exception as error:
                torch.ones(2).to(torch_directml.device()).neg().cpu()  # if the device is gone, this ends the worker
                kind = "wrong" if isinstance(error, AssertionError) else "raises"
                print(json.dumps([kind, " ".join(str(error).split())[:150]]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names in op_db; the default is all that the models call")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        called, start = json.load(sys.stdin)
        return work(called, options.only, tuple(start))

    called, start, samples, failures, reached = operators_of_the_models(), (0, 0), 0, 0, set()
    while True:
        command, began = [sys.executable, __file__, "--worker", *options.only], start
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
            json.dump([called, start], worker.stdin)
            worker.stdin.close()
            for report in map(json.loads, worker.stdout):
                if len(report) == 2:
                    print(label, sample, *report, sep=" | ", flush=True)  # noqa: F821
                    failures += 1
                else:
                    group, number, label, sample, operators = report
                    start, samples = (group, number + 1), samples + 1
                    reached.update(operators)
        if not worker.returncode:
            break
        if start == began:
            sys.exit("The worker failed outside a sample.")
        print(label, sample, "aborts, or removes the device", sep=" | ", flush=True)
        failures += 1
    print(
        f"{failures} of {samples} samples differ. They reach {len(reached & called.keys())} of {len(called)} operators."
    )
    print("Not reached:", *sorted(called.keys() - reached))


if __name__ == "__main__":
    main()

"""compare(): it runs a model on the CPU and on a GPU, and finds where the two runs part."""

import inspect
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .audit import Audit
from .copies import Escape
from .report import Comparison
from .runs import run
from .snapshots import Opaque, Snapshot, largest, snapshot, worst
from .trips import Trips, is_unmended, recording

# A gradient that should be 0, such as a bias's before a batch norm, is all rounding. So none counts as smaller than
# this share of the model's largest.
_LEAST_GRADIENT = 1e-2


def _default_device() -> torch.device:
    try:
        import torch_directml
    except ImportError as error:
        raise RuntimeError(f"compare: no device was given, and DirectML is not available: {error}") from error
    if not torch_directml.is_available():
        raise RuntimeError("compare: no device was given, and DirectML has no adapter")
    return torch_directml.device()


def _is_a_batch(model: nn.Module, args: Any) -> bool:
    """Whether it is a list of tensors for a first parameter that asks for a list, or is named as a detector's is."""
    first = next(iter(inspect.signature(model.forward).parameters.values()), None)
    if not first or not isinstance(args, list) or not all(isinstance(each, Tensor) for each in args):
        return False
    wants_list = str(first.annotation).lower().removeprefix("typing.").startswith("list")
    return wants_list or (first.name == "images" and all(each.dim() == 3 for each in args))


def compare(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: torch.device | str | None = None,
    backward: bool = False,
    tolerance: float | None = None,
) -> Comparison:
    """Run copies of a model on the CPU and on DirectML, and find the first module and operator that differ.

    The model, its gradients, the inputs and the random state are left as they were. Any `patch()` applies.

    An output's error is its largest difference over its largest magnitude on the CPU, and a gradient's is the same
    ratio of Euclidean norms. It is inf if shapes, integers, NaNs or infinities differ. Both runs start from one random
    state, so dropout and sampling make the same draws. A near-tie in a sort, a top-k or a threshold may fall either
    way, and counts as a difference. So does a ReLU's input near 0, which can move gradients by about 1%. A fault,
    unlike a near-tie, stays at one module when you try other inputs.

    Args:
        model: An eager module, on any device.
        args: Its positional arguments, as a tuple or a list, or one tensor. All tensors in them are moved. A list is
            one argument if the model takes it for a batch, as torchvision's detectors do.
        kwargs: Its keyword arguments, likewise.
        device: The device to check. The default is DirectML's default adapter.
        backward: Whether to compare the parameters' gradients too, for a weighted sum of the outputs.
        tolerance: The largest relative error that counts as agreement. The default is 1e-3, or 2e-2 if the model or its
            input has float16.

    Returns:
        A `Comparison`, which prints as a report. `ok` says whether the runs agree. `first_difference` is the qualified
        name of the first module to return an output past the tolerance or to raise ("" for the model itself); failing
        that, of the last parameter whose gradient is past it; or None. `first_operator` is the first call on the GPU
        whose result differs from the CPU's on the same operands, or None. It has the operator's `name`, its tensors'
        `dtypes` and `shapes`, and the `file` and `line` that called it. The report also lists what went through the
        CPU, and names any part of the output that cannot be looked into, which is not `ok`.

    Raises:
        TypeError: If an argument has the wrong type, the model holds TorchScript, or it or an input cannot be copied.
        ValueError: If `tolerance` is negative, or the output is empty (with `backward`, has no gradient).
        RuntimeError: If `device` is None and there is no DirectML adapter.
        Whatever the model raises on the CPU. An exception on the GPU goes into the report.

    Example:
        >>> import torch, torch_dml_ops
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Upsample(scale_factor=2, mode="bilinear"))
        >>> with torch_dml_ops.patch():
        ...     result = torch_dml_ops.compare(model, (torch.rand(2, 3, 8, 8),), device="cpu")  # omit it for DirectML
        >>> result.ok, result.first_difference
        (True, None)
    """
    for name, value, kinds, wanted in (
        ("model", model, nn.Module, "a torch.nn.Module"),
        ("args", args, (tuple, list, Tensor), "a tuple of the model's arguments"),
        ("kwargs", {} if kwargs is None else kwargs, Mapping, "a mapping"),
        ("tolerance", 0 if tolerance is None else tolerance, Real, "a number"),
    ):
        if not isinstance(value, kinds):
            raise TypeError(f"compare: {name} must be {wanted}, not {type(value).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("compare: model holds TorchScript, whose layers cannot be watched; pass the eager model")
    args = (args,) if isinstance(args, Tensor) or _is_a_batch(model, args) else args
    if tolerance is None:
        given = chain(model.parameters(), args, (kwargs or {}).values())
        tolerance = 2e-2 if any(isinstance(x, Tensor) and x.dtype is torch.float16 for x in given) else 1e-3
    if not tolerance >= 0:
        raise ValueError(f"compare: tolerance must be at least 0, not {tolerance}")
    device = _default_device() if device is None else torch.device(device)
    inputs = args, dict(kwargs or {})
    result, outputs, trips = Comparison(float(tolerance)), dict[tuple[str, int], Snapshot](), set[Trips]()

    def describe(name: str) -> str:
        return f"{repr(name) if name else 'the model itself'} ({type(model.get_submodule(name)).__name__})"

    def keep(name: str, call: int, output: Any) -> None:
        outputs[name, call] = snapshot(output)

    def check(name: str, call: int, output: Any) -> None:
        # A call that only one run makes is left to the module around it.
        if (expected := outputs.pop((name, call), None)) and (result.first_difference is None or not name):
            error, path = worst(found := snapshot(output), expected)
            result._note(name, describe(name) + f", in {path}" * (path != "output"), error)
            if not name:
                result.output_error = error
                result._opaque = tuple(f"{at} ({x.kind})" for at, x in found.items() if isinstance(x, Opaque))

    gradients = run(model, inputs, torch.device("cpu"), backward, keep)
    if not outputs["", 1]:
        raise ValueError("compare: the model's output holds nothing to compare")
    audit = Audit(device, result.tolerance, trips)
    try:
        found = run(model, inputs, device, backward, check, recording(trips, device), audit)
    except Escape:
        raise
    except Exception as exception:
        result.exception = exception
        result._note("", describe(""), math.inf)
    else:
        least = _LEAST_GRADIENT * max((largest(x, 2) for each in gradients.values() for x in each.values()), default=0)
        for name, expected in reversed(gradients.items()):  # a wrong gradient spreads to the layers before it
            where = f"the gradient of {name!r}, in {describe(name.rpartition('.')[0])}"
            result._note(name, where, worst(found.get(name, {}), expected, 2, least)[0])
    result.first_operator = audit.fault or (None if result.first_difference is None else audit.tie)
    result.through_cpu = tuple(sorted({each.operator for each in trips}))
    result._trips, result._is_unmended = tuple(sorted(trips, key=str)), is_unmended(device)
    return result

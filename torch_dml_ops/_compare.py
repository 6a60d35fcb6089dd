"""Runs a model on the CPU and on a GPU, and finds the first module at which the two runs part."""

import contextlib
import copy
import math
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._directml import fallback

_CPU = torch.device("cpu")
# A gradient that should be 0, such as a bias's before a batch norm, is all rounding. So none counts as smaller than
# this share of the model's largest.
_LEAST_GRADIENT = 1e-2


@dataclass
class Comparison:
    """What `compare` found. Print it for a report."""

    tolerance: float
    first_difference: str | None = None
    error: float = 0.0  # there, or else the largest
    output_error: float | None = None  # of the model itself, if it returned
    exception: Exception | None = None
    through_cpu: tuple[str, ...] = ()
    _where: str = ""

    @property
    def ok(self) -> bool:
        return self.first_difference is None and self.exception is None

    def __bool__(self) -> bool:
        return self.ok

    def _note(self, name: str, where: str, error: float) -> None:
        if self.first_difference is None:
            self.error = max(self.error, error)
            if error > self.tolerance:
                self.first_difference, self._where = name, where

    def __str__(self) -> str:
        error = f"{self.error:.1e}, with a tolerance of {self.tolerance:g}"
        lines = [f"The runs agree: the largest error is {error}."] if self.ok else []
        if self.first_difference is not None:
            lines.append(f"The runs first differ at {self._where}: the error is {error}.")
        if not self.ok and self.output_error is not None:
            lines.append(f"The error of the model's own output is {self.output_error:.1e}.")
        if self.exception:
            lines.append(f"The GPU's run raised {type(self.exception).__name__}: {self.exception}")
        return "\n".join([*lines, f"Through the CPU: {', '.join(self.through_cpu) or 'nothing'}."])


def _tensors(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """All those in containers and in objects' attributes."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, (type, ModuleType)):
        seen.add(id(value))
        items = value if isinstance(value, (list, tuple)) else getattr(value, "__dict__", {}).values()
        for item in value.values() if isinstance(value, dict) else items:
            yield from _tensors(item, seen)


def _copy(value: Any, device: torch.device, *, move_all: bool) -> Any:
    """A deep copy, whose tensors are leaves on `device`. Without `move_all`, those on the CPU stay there."""
    copies = {}
    for tensor in _tensors(value):
        new = tensor.detach().to(_CPU, copy=True).to(device if move_all or not tensor.is_cpu else _CPU)
        is_parameter = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = (nn.Parameter(new, False) if is_parameter else new).requires_grad_(tensor.requires_grad)
    return copy.deepcopy(value, copies)


def _snapshot(value: Any) -> list[Tensor]:
    return [t.detach().to(_CPU, copy=True) for t in _tensors(value) if t.layout is torch.strided and not t.is_nested]


def _error(found: list[Tensor], expected: list[Tensor], order: float = math.inf, least: float = 0.0) -> float:
    """The largest relative error, in this norm. Shapes, integers, NaNs and infinities must be equal."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return math.inf
    errors = [0.0]
    for got, want in zip(found, expected, strict=True):
        differs = (got != want) & ~(got.isnan() & want.isnan())
        if not differs.any():
            continue
        if not (want.is_floating_point() or want.is_complex()):
            return math.inf
        wide = torch.promote_types(want.dtype, torch.float64)
        gap = torch.linalg.vector_norm(got[differs].to(wide) - want[differs], order)
        size = torch.linalg.vector_norm(want.nan_to_num(0, 0, 0), order, dtype=wide).clamp(min=least)
        errors.append(float((gap / size).nan_to_num(math.inf, math.inf)))
    return max(errors)


@contextlib.contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []  # DirectML draws from the CPU's generator
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def _listing_cpu_routes(result: Comparison) -> Iterator[None]:
    before = fallback.calls.copy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_dml_ops: .* goes through the CPU")  # the report says so
        yield
    result.through_cpu = tuple(sorted({trip.operator for trip in fallback.calls - before}))


def _run(
    model: nn.Module, inputs: Any, device: torch.device, backward: bool, watch: Callable[[str, int, Any], None]
) -> dict[str, list[Tensor]]:
    """Calls watch(module's name, number of the call, output) as modules return. Gives the gradients."""
    calls: Counter[str] = Counter()

    def returned(name: str, module: nn.Module, args: Any, output: Any) -> None:
        calls[name] += 1
        watch(name, calls[name], output)

    with _same_draws(device):
        with torch.inference_mode(False):
            model = _copy(model, device, move_all=False).to(device)
            args, kwargs = _copy(inputs, device, move_all=True)
        for name, module in model.named_modules():
            if name:
                module.register_forward_hook(partial(returned, name), always_call=True)  # with None, if it raises
        with torch.inference_mode(False) if backward else torch.no_grad():
            watch("", 1, output := model(*args, **kwargs))
            if not backward:
                return {}
            if not (roots := [each for each in _tensors(output) if each.requires_grad]):
                raise ValueError("compare: backward is true, but none of the model's outputs requires a gradient")
            # Not ones, which a softmax or a normalisation would turn into zeros.
            generator = torch.Generator().manual_seed(0)
            weights = [(torch.rand(root.shape, generator=generator, device=_CPU) + 0.5).to(root) for root in roots]
            torch.autograd.backward(roots, weights)
    return {name: _snapshot(parameter.grad) for name, parameter in model.named_parameters()}


def _default_device() -> torch.device:
    try:
        import torch_directml
    except ImportError as error:
        raise RuntimeError(f"compare: no device was given, and DirectML is not available: {error}") from error
    if not torch_directml.is_available():
        raise RuntimeError("compare: no device was given, and DirectML has no adapter")
    return torch_directml.device()


def compare(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: torch.device | str | None = None,
    backward: bool = False,
    tolerance: float = 1e-3,
) -> Comparison:
    """Run copies of a model on the CPU and on DirectML, and find the first module whose outputs differ.

    The model, its gradients, the inputs and the random state are left as they were. Any `patch()` applies.

    An output's error is its largest difference over its largest magnitude on the CPU, and a gradient's is the same
    ratio of Euclidean norms. It is inf if shapes, integers, NaNs or infinities differ. Both runs start from one random
    state, so dropout and sampling make the same draws. A near-tie in a sort, a top-k or a threshold may fall either
    way, and counts as a difference. So does a ReLU's input near 0, which can move gradients by about 1%. A fault,
    unlike a near-tie, stays at one module when you try other inputs.

    Args:
        model: An eager module, on any device.
        args: Its positional arguments, as a tuple or a list, or one tensor. All tensors in them are moved.
        kwargs: Its keyword arguments, likewise.
        device: The device to check. The default is DirectML's default adapter.
        backward: Whether to compare the parameters' gradients too, for a weighted sum of the outputs.
        tolerance: The largest relative error that counts as agreement.

    Returns:
        A `Comparison`, which prints as a report. `ok` says whether the runs agree. `first_difference` is the qualified
        name of the first module to return an output past the tolerance or to raise ("" for the model itself); failing
        that, of the last parameter whose gradient is past it; or None.

    Raises:
        TypeError: If an argument has the wrong type, or the model holds TorchScript.
        ValueError: If `tolerance` is negative, or the output has no tensor (with `backward`, none with a gradient).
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
        ("tolerance", tolerance, Real, "a number"),
    ):
        if not isinstance(value, kinds):
            raise TypeError(f"compare: {name} must be {wanted}, not {type(value).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("compare: model holds TorchScript, whose layers cannot be watched; pass the eager model")
    if not tolerance >= 0:
        raise ValueError(f"compare: tolerance must be at least 0, not {tolerance}")
    device = _default_device() if device is None else torch.device(device)
    inputs = (args,) if isinstance(args, Tensor) else args, dict(kwargs or {})
    result, outputs = Comparison(float(tolerance)), dict[tuple[str, int], list[Tensor]]()

    def describe(name: str) -> str:
        return f"{repr(name) if name else 'the model itself'} ({type(model.get_submodule(name)).__name__})"

    def keep(name: str, call: int, output: Any) -> None:
        outputs[name, call] = _snapshot(output)

    def check(name: str, call: int, output: Any) -> None:
        # A call that only one run makes is left to the module around it.
        if (expected := outputs.pop((name, call), None)) and (result.first_difference is None or not name):
            result._note(name, describe(name), error := _error(_snapshot(output), expected))
            result.output_error = None if name else error

    gradients = _run(model, inputs, _CPU, backward, keep)
    if not outputs["", 1]:
        raise ValueError("compare: the model's output holds no dense tensor to compare")
    with _listing_cpu_routes(result):
        try:
            found = _run(model, inputs, device, backward, check)
        except Exception as exception:
            result.exception = exception
            result._note("", describe(""), math.inf)
            return result
    largest = max((float(g.nan_to_num(0, 0, 0).norm()) for each in gradients.values() for g in each), default=0.0)
    for name, expected in reversed(gradients.items()):  # a wrong gradient spreads to the layers before it
        where = f"the gradient of {name!r}, in {describe(name.rpartition('.')[0])}"
        result._note(name, where, _error(found.get(name, []), expected, 2, _LEAST_GRADIENT * largest))
    return result

import array
import collections
import dataclasses
import decimal
import doctest
import functools
import math
import pickle
import random
import sys
from operator import attrgetter, itemgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import Detector, detector_inputs
from torch import nn

import torch_dml_ops as dml


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def second_time(fault, otherwise=lambda x: x):
    """A module that goes wrong in the second run, which lets the CPU stand for a faulty device."""
    functions = iter([otherwise, fault])
    return Apply(lambda x: next(functions)(x))


def layers():
    return [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Conv2d(4, 2, 1)]


@pytest.fixture
def images():
    return torch.rand(2, 3, 8, 8)


def test_the_docstring():
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    assert runner.run(*finder.find(dml.compare, globs={})) == (0, 4)


@pytest.mark.parametrize("backward", [False, True])
def test_a_right_model_agrees_even_in_training(our_device, images, backward):
    result = dml.compare(nn.Sequential(*layers()), (images,), device=our_device, backward=backward)
    assert (result.ok, result.first_difference, result.first_operator) == (True, None, None), result
    assert "agree" in str(result)


def test_nothing_is_changed(our_device, images):
    noise = Apply(lambda x: x.add_(random.random() + np.random.rand()))
    model = nn.Sequential(noise, *layers()).to(our_device)
    model[1].weight.grad = torch.ones_like(model[1].weight)

    def state():
        tensors = [*model.state_dict().values(), model[1].weight.grad, images, torch.get_rng_state()]
        return [t.cpu().tolist() for t in tensors], random.getstate(), np.random.get_state()[2]

    before = state()
    assert dml.compare(model, images, device=our_device, backward=True).ok
    assert state() == before
    assert model[1].bias.grad is None
    assert not any(module._forward_hooks for module in model.modules())
    assert not torch.is_warn_always_enabled()


@given(st.integers(0, 4), st.floats(2e-3, 1e3))
def test_the_first_module_to_return_a_difference_is_named(place, error):
    blocks = [nn.Sequential(nn.Identity()) for _ in range(5)]
    blocks[place].append(second_time(lambda x: x * (1 + error)))
    result = dml.compare(nn.Sequential(*blocks), torch.rand(9), device="cpu")
    assert (result.ok, result.first_difference) == (False, f"{place}.1")
    assert result.error == pytest.approx(error, rel=1e-3)
    assert f"'{place}.1' (Apply): the error is {result.error:.1e}" in str(result)


@pytest.mark.parametrize(
    ("expected", "found", "error"),
    [
        ([1.0, 4], [1.5, 4], 0.125),
        ([1.0, math.nan, math.inf], [1.5, math.nan, math.inf], 0.5),
        ([1.0, 2], [1.0, math.nan], math.inf),
        ([1.0, math.inf], [1.0, -math.inf], math.inf),
        ([0.0], [1e-9], math.inf),
        ([1.0], [1.0, 1], math.inf),
        ([50_000], [50_001], math.inf),
        ([True], [False], math.inf),
        ([2j], [1 + 2j], 0.5),
        ([], [], 0),
    ],
)
def test_errors(expected, found, error):
    model = second_time(lambda _: torch.tensor(found), lambda _: torch.tensor(expected))
    result = dml.compare(model, [None], device="cpu")
    assert (result.error, result.first_difference) == (error, "" if error else None)


def test_the_tolerance():
    for tolerance, ok in ((0.02, True), (0.005, False), (0, False)):
        assert dml.compare(second_time(lambda x: x * 1.01), torch.ones(1), device="cpu", tolerance=tolerance).ok is ok


def test_a_wrong_gradient_names_the_parameter_nearest_to_it():
    def model():
        doubled_gradient = second_time(lambda x: 2 * x - x.detach())
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False), doubled_gradient, nn.Linear(3, 3))

    assert dml.compare(model(), torch.rand(2, 3), device="cpu").ok
    with torch.inference_mode():
        result = dml.compare(model(), torch.rand(2, 3), device="cpu", backward=True)
    assert result.first_difference == "1.weight"
    assert "the gradient of '1.weight', in '1' (Linear)" in str(result)


def test_an_exception_on_the_gpu_is_reported_and_one_on_the_cpu_is_raised():
    result = dml.compare(nn.Sequential(nn.ReLU(), second_time(lambda x: 1 / 0)), torch.ones(1), device="cpu")
    assert (result.ok, result.first_difference) == (False, "1")
    assert "raised ZeroDivisionError: division by zero" in str(result)
    with pytest.raises(ZeroDivisionError):
        dml.compare(Apply(lambda: 1 / 0), device="cpu")


@dataclasses.dataclass
class Batch:
    images: list
    targets: dict


def test_tensors_are_found_in_any_container(our_device):
    devices = []

    def function(batch, *, scale):
        devices.append({each.device for each in (batch.images[0], batch.targets["boxes"], scale)})
        return Batch([batch.images[0] * scale], {"boxes": batch.targets["boxes"] + len(devices)})

    batch = Batch([torch.rand(3)], {"boxes": torch.rand(4), "name": "a"})
    result = dml.compare(Apply(function), [batch], {"scale": torch.ones(1)}, device=our_device)
    assert devices == [{torch.device("cpu")}, {our_device}]
    assert (result.first_difference, result.exception) == ("", None)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_models_as_users_bring_them(our_device):
    shared = nn.Linear(4, 4)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    for model in (nn.Sequential(shared, shared), nn.utils.weight_norm(nn.Linear(4, 4))):
        assert (result := dml.compare(model, torch.rand(2, 4), device=our_device, backward=True)).ok, result
    assert (result := dml.compare(nn.Sequential(encoder), torch.rand(2, 3, 4), device="cpu")).ok, result
    assert (result := dml.compare(Detector(), detector_inputs(), device=our_device, backward=True)).ok, result


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    value: object


class Private:
    """Its slots are inherited, have mangled names, or are never filled."""

    __slots__ = "__value", "unused"

    def __init__(self, value):
        self.__value = value

    value = property(lambda self: self.__value)


class Heir(Private):
    pass


class Listing(list):
    def __init__(self, value):
        self.value = value


def in_a_cycle(x):
    cycle = [x]
    cycle.append(cycle)
    return cycle


def array_of_objects(x):
    objects = np.empty(1, object)
    objects[0] = x
    return objects


# Each puts a tensor into a container, and takes it out again.
HOLDERS = {
    **{kind.__name__: (kind, attrgetter("value")) for kind in (Slotted, Frozen, Private, Heir, Listing)},
    "namespace": (lambda x: SimpleNamespace(value=x), attrgetter("value")),
    "deque": (lambda x: collections.deque([x]), itemgetter(0)),
    "set": (lambda x: {x}, lambda held: next(iter(held))),
    "key": (lambda x: {x: 0}, lambda held: next(iter(held))),
    "mapping": (lambda x: collections.UserDict(a=x), itemgetter("a")),
    "partial": (lambda x: functools.partial(torch.neg, x), lambda held: held.args[0]),
    "cycle": (in_a_cycle, itemgetter(0)),
    "array of objects": (array_of_objects, itemgetter(0)),
}
OUTPUTS = {name: hold for name, (hold, _) in HOLDERS.items()} | {
    "array": lambda x: x.numpy(),
    "reversed array": lambda x: x.numpy()[::-1],
    "array of integers": lambda x: x.numpy().astype(np.uint16),
    "array of strings": lambda x: x.numpy().astype(str),
    "numpy's number": lambda x: x.numpy().sum(),
    "floats": lambda x: x.tolist(),
    "integers": lambda x: x.long().tolist(),
    "ragged": lambda x: [x[0].tolist(), x[1, :1].tolist()],
    "float": lambda x: x.sum().item(),
    "string": lambda x: f"{x.sum():.0f} cats",
    "length": lambda x: [0.5] * int(x.sum()),
    "name of a key": lambda x: {f"class {x.sum():.0f}": 1},
    "array.array": lambda x: array.array("f", x.flatten().tolist()),
    "bytearray": lambda x: bytearray(x.byte().flatten().tolist()),
    "decimal": lambda x: decimal.Decimal(x.sum().item()),
    "image": lambda x: Image.fromarray(x.byte().numpy()),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :1]]),
    "distribution": lambda x: torch.distributions.Normal(x, 1),
    "module": lambda x: nn.ParameterList([x]),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_difference_is_seen_in_any_output(kind):
    def compared(factor):
        model = second_time(lambda x: (x, OUTPUTS[kind](x * factor)), lambda x: (x, OUTPUTS[kind](x * 1)))
        return dml.compare(model, torch.tensor([[1.0, 2], [3, 4]]), device="cpu")

    assert (result := compared(1)).ok, result
    assert ((result := compared(2)).ok, result.first_difference) == (False, "")
    assert "in output[1]" in str(result)


def test_a_list_of_floats_is_judged_as_a_tensor_is():
    model = second_time(lambda _: [[1e-9], [5.0]], lambda _: [[0.0], [5.001]])
    assert dml.compare(model, [None], device="cpu").error == pytest.approx(2e-4, rel=1e-3)


def test_the_device_is_no_difference(our_device):
    assert dml.compare(Apply(lambda x: (x, x.device, x.dtype, torch.relu)), torch.ones(1), device=our_device).ok


@pytest.mark.parametrize(
    ("hide", "kind"),
    [
        (lambda x: (each for each in x), "generator"),
        (lambda x: lambda: x, "function"),
        (lambda x: memoryview(x.numpy()), "memoryview"),
    ],
)
def test_what_cannot_be_looked_into_is_named_and_is_not_ok(hide, kind):
    hider = Apply(lambda x: {"seen": x, "hidden": hide(x)})
    result = dml.compare(hider, torch.ones(2), device="cpu")
    assert (result.ok, result.first_difference) == (False, None)
    assert f"cannot look: output['hidden'] ({kind})" in str(result)
    assert "agree" not in str(result)
    assert dml.compare(nn.Sequential(hider, Apply(itemgetter("seen"))), torch.ones(2), device="cpu").ok


@pytest.mark.parametrize("kind", HOLDERS)
def test_an_input_is_moved_in_any_container(our_device, kind):
    (hold, take), devices, x = HOLDERS[kind], [], torch.ones(2)
    model = Apply(lambda held: devices.append(take(held).device) or take(held).add_(1))
    assert (result := dml.compare(model, [hold(x)], device=our_device)).ok, result
    assert (devices, x.tolist()) == ([torch.device("cpu"), our_device], [1, 1])


class Shared(SimpleNamespace):
    def __deepcopy__(self, memo):
        return self


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (Shared(x=torch.ones(1)), r"cannot move kwargs\['batch'\]\.x"),
        ((x for x in [torch.ones(1)]), "cannot copy the inputs: .*generator"),
    ],
)
def test_an_input_that_cannot_be_moved_is_an_error(held, message):
    with pytest.raises(TypeError, match=message):
        dml.compare(Apply(lambda batch: torch.ones(1)), kwargs={"batch": held}, device="cpu")


class Counting(nn.BatchNorm1d):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def assert_untouched(layer):
    assert (layer.calls, layer.running_mean.tolist(), layer.weight.grad) == (0, [0, 0], None)


@pytest.mark.parametrize(
    "wrapping",
    [
        "f = m.forward; m.forward = lambda x: f(x)",
        "m.forward = (lambda f: lambda x: f(x))(m.forward)",
        "m.forward = lambda x, f=m.forward: f(x)",
        "m.forward = lambda x, *, f=m.forward: f(x)",
        "m.forward = lambda x: [m[0](each) for each in [x]][0]",
        "f = m.forward; g = lambda x: f(x); m.forward = functools.partial(lambda h, x: h(x), lambda x: g(x))",
        "saved = {'f': m[0].forward}; m[0].forward = lambda x: saved['f'](x)",
        "m.forward = torch.enable_grad()(m.forward)",
        "m.register_forward_hook(lambda module, args, output: m[0](output))",
    ],
)
def test_a_wrapped_forward_runs_on_the_copy(our_device, wrapping):
    model = nn.Sequential(Counting(2))
    exec(wrapping, {"m": model, "functools": functools, "torch": torch})
    assert (result := dml.compare(model, torch.rand(5, 2), device=our_device, backward=True)).ok, result
    assert_untouched(model[0])


def test_a_way_to_the_original_that_cannot_be_copied_is_an_error():
    class Global(nn.Module):
        def forward(self, x):
            return F.batch_norm(x, model[1].running_mean, model[1].running_var, training=True)

    model = nn.Sequential(Global(), Counting(2))
    with pytest.raises(TypeError, match=r"still uses the original's '1\.running_mean'"):
        dml.compare(model, torch.rand(5, 2), device="cpu")
    assert_untouched(model[1])


@pytest.mark.slow
def test_a_compiled_model(our_device):
    model = torch.compile(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), backend="eager")
    assert (result := dml.compare(model, torch.rand(2, 3), device=our_device, backward=True)).ok, result


def test_a_result_pickles_under_its_first_name():
    result = dml.compare(nn.ReLU(), torch.ones(1), device="cpu")
    assert pickle.loads(pickle.dumps(result)) == result
    assert pickle.loads(b"ctorch_dml_ops._compare\nComparison\n.") is type(result)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": torch.relu}, TypeError, "model must be a torch.nn.Module, not builtin"),
        ({"model": torch.jit.ScriptModule()}, TypeError, "model holds TorchScript"),
        ({"args": {"input": torch.ones(1)}}, TypeError, "args must be a tuple"),
        ({"kwargs": []}, TypeError, "kwargs must be a mapping"),
        ({"tolerance": "small"}, TypeError, "tolerance must be a number"),
        ({"tolerance": math.nan}, ValueError, "tolerance must be at least 0"),
        ({"backward": True}, ValueError, "none of the model's outputs requires a gradient"),
        ({"model": Apply(lambda x: [None])}, ValueError, "nothing to compare"),
        ({"device": None}, RuntimeError, "DirectML is not available"),
    ],
)
def test_bad_arguments(monkeypatch, changes, error, message):
    monkeypatch.setitem(sys.modules, "torch_directml", None)
    with pytest.raises(error, match=message):
        dml.compare(**{"model": nn.ReLU(), "args": (torch.ones(1),), "device": "cpu"} | changes)

import dataclasses
import doctest
import math
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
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
    assert (result.ok, result.first_difference) == (True, None), result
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


def test_it_finds_a_real_fault_and_obeys_the_patch(directml, images):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(11, mode="bilinear"), nn.ReLU())
    assert dml.compare(model, images).first_difference == "1"
    with dml.patch():
        assert dml.compare(model, images, backward=True).ok


def test_it_finds_a_lost_write(directml, images):
    def write(x):
        x = x.clone()
        x[1, 0] = 5
        return x

    assert dml.compare(nn.Sequential(nn.ReLU(), Apply(write)), images).first_difference == "1"


def test_operators_that_go_through_the_cpu_are_listed_every_time(directml, images):
    model = Apply(lambda x: (F.logsigmoid(x), dml.value_scale_2d(x.double(), 2, 1)))
    for _ in range(2):
        result = dml.compare(model, images)
        assert result.ok
        assert result.through_cpu == ("aten::log_sigmoid_forward", "value_scale_2d")
        assert "Through the CPU: aten::log_sigmoid_forward, value_scale_2d." in str(result)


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
        ({"model": Apply(lambda x: x.tolist())}, ValueError, "no dense tensor"),
        ({"device": None}, RuntimeError, "DirectML is not available"),
    ],
)
def test_bad_arguments(monkeypatch, changes, error, message):
    monkeypatch.setitem(sys.modules, "torch_directml", None)
    with pytest.raises(error, match=message):
        dml.compare(**{"model": nn.ReLU(), "args": (torch.ones(1),), "device": "cpu"} | changes)

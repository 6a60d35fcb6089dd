"""compare() names the operator at fault, and what went through the CPU."""

import contextlib
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch import nn
from torchvision.ops import DeformConv2d

import torch_dml_ops as dml

aten = torch.ops.aten


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Large(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(3, 4))

    def forward(self, x):
        x = x @ self.weight
        x = torch.tanh(x / 4)
        y = x.clone()
        y[:, 1:].sigmoid_()
        with torch.no_grad():
            scale = y.abs().amax()
        return (y * scale).cumsum(1)


def line_of(text):
    lines, first = inspect.getsourcelines(Large)
    return first + next(number for number, line in enumerate(lines) if text in line)


@pytest.fixture
def inject(patched):
    """inject(op, kernel): within it, DirectML's result for the operator is this kernel's, from tensors on the CPU."""
    from torch_dml_ops._patch.dispatcher import install_rule
    from torch_dml_ops._patch.rules import Rule, table

    @contextlib.contextmanager
    def injected(op, kernel):
        def instead(*args, **options):
            results = kernel(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args))
            return results.to(patched) if isinstance(results, torch.Tensor) else [x.to(patched) for x in results]

        rule = table()[op]
        try:
            install_rule(Rule(op, instead=instead, why="A test"), op)
            yield
        finally:
            install_rule(rule, op)

    return injected


def test_a_wrong_kernel_is_named_with_its_operands_and_its_line(inject):
    with inject(aten.tanh.out, lambda x: x.tanh() * 1.01):
        result = dml.compare(nn.Sequential(nn.ReLU(), Large()), torch.rand(2, 3))
    call = result.first_operator
    assert (result.ok, result.first_difference) == (False, "1")
    assert (call.name, call.dtypes, call.shapes) == ("aten.tanh.default", (torch.float32,), ((2, 4),))
    assert (call.file, call.line) == (__file__, line_of("tanh"))
    assert "aten.tanh.default(float32[2, 4]) has an error of 1.0e-02" in str(result)
    assert f"called at {__file__}:{call.line}: x = torch.tanh(x / 4)" in str(result)
    assert pickle.loads(pickle.dumps(result)) == result
    assert dml.compare(Large(), torch.rand(2, 3), backward=True).first_operator is None


@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_a_wrong_derivative_is_named_with_the_line_of_its_forward_call(inject, name):
    with inject(getattr(aten, f"{name}_backward").grad_input, lambda grad, output: grad):
        assert dml.compare(Large(), torch.rand(2, 3)).first_operator is None
        result = dml.compare(Large(), torch.rand(2, 3), backward=True)
    call = result.first_operator
    assert (result.first_difference, call.name) == ("weight", f"aten.{name}_backward.default")
    assert (call.file, call.line) == (__file__, line_of(name))
    assert "in the backward pass" in str(result)


def test_a_kernel_that_raises_is_named(inject):
    def kernel(x):
        raise RuntimeError("Unknown error -2147024809")

    with inject(aten.tanh.out, kernel):
        result = dml.compare(Large(), torch.rand(2, 3))
    assert (result.ok, result.first_operator.line) == (False, line_of("tanh"))
    assert "aten.tanh.default(float32[2, 4]) raises RuntimeError" in str(result)
    assert "Unknown error -2147024809" in str(result)


def test_a_call_that_the_cpu_would_refuse_too_is_not_blamed(patched):
    for mistake in lambda x: x @ x, lambda x: x.view(7):
        result = dml.compare(Apply(lambda x, mistake=mistake: x if x.is_cpu else mistake(x)), torch.rand(2, 3))
        assert (type(result.exception), result.first_operator) == (RuntimeError, None)


def test_a_tensor_left_on_the_cpu_is_pointed_out(patched):
    result = dml.compare(Apply(lambda x: x + torch.ones(3)), torch.rand(3))
    assert "aten.add.Tensor(float32[3], float32[3] on the CPU) raises RuntimeError" in str(result)


@pytest.mark.parametrize(
    ("op", "kernel", "function", "problem"),
    [
        (aten.floor.out, lambda x: (x - 1e-3).floor(), torch.floor, "has an error"),
        (aten.sigmoid.out, lambda x: x.tanh(), torch.sigmoid_, "has an error"),
        (aten.argmax.out, lambda x, *_: x.argmin(), torch.argmax, "has an error of inf"),
        (
            aten.roll.default,
            lambda x, *_: x.half(),
            lambda x: x.roll(0),
            "gives float16[6] where the CPU gives float32",
        ),
        (
            aten.topk.values,
            lambda x, k, *_: (x.topk(k)[0], torch.arange(k)),
            lambda x: x.topk(2),
            "has an error of inf",
        ),
    ],
    ids=["step", "in place", "integers", "dtype", "indices"],
)
def test_kinds_of_fault(inject, op, kernel, function, problem):
    with inject(op, kernel):
        call = dml.compare(Apply(function), torch.arange(6.0)).first_operator
    assert call.name.startswith(str(op.overloadpacket))
    assert problem in str(call)


def test_a_fault_that_the_output_hides_is_still_named(inject):
    with inject(aten.tanh.out, lambda x: x):
        result = dml.compare(Apply(lambda x: x.tanh().argmax()), torch.rand(5))
    assert (result.ok, result.first_operator.name) == (True, "aten.tanh.default")


def test_a_tie_is_named_only_if_nothing_else_explains_a_difference(inject):
    x = torch.ones(4)
    with inject(aten.topk.values, lambda x, k, *_: [each.flip(0) for each in x.topk(k)]):
        assert dml.compare(Apply(lambda x: x.topk(2).values), x).first_operator is None
        assert "no fault" in str(dml.compare(Apply(lambda x: x.topk(2).indices), x).first_operator)
        with inject(aten.tanh.out, lambda x: x):
            assert dml.compare(Apply(lambda x: x.topk(2).values.tanh()), x).first_operator.name == "aten.tanh.default"


def test_rounding_in_a_sum_that_cancels_is_no_fault(inject):
    x = torch.randn(1000)
    with inject(aten.sum.IntList_out, lambda x, *_: x.double().sum().float()):
        result = dml.compare(Apply(lambda x: x.sum(0)), torch.cat([x, -x]))
    assert (result.ok, result.first_operator) == (False, None)
    assert "No operator differs" in str(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_draws_unset_memory_and_writes_are_no_fault(patched, dtype):
    def function(x):
        y = torch.empty_like(x)
        y[0], y[1:] = x[0], F.dropout(x[1:])
        torch.add(y, torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x), out=x)
        return x.mul_(x) + torch.rand_like(x) + x.sum().item()

    assert (result := dml.compare(Apply(function), torch.rand(4, 5).to(dtype))).first_operator is None, result


def test_trips_through_the_cpu_are_listed_with_their_bytes_every_time(patched):
    model = Apply(lambda x, y: (x.cummax(0), x.cummax(1), dml.value_scale_2d(y, 2, 1)))
    for _ in range(2):
        result = dml.compare(model, (torch.rand(2, 3), torch.rand(1, 2, 3, 4).double()))
        assert (result.ok, result.through_cpu) == (True, ("_cummax_helper", "value_scale_2d"))
        assert "Through the CPU: _cummax_helper, value_scale_2d." in str(result)
        assert "value_scale_2d, 1 call, 192 bytes read back: DirectML has no float64" in str(result)
        assert "_cummax_helper, 2 calls, " in str(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_deformable_convolution_is_listed_if_it_goes_through_the_cpu(patched, dtype):
    inputs = torch.rand(1, 2, 3, 3, dtype=dtype), torch.rand(1, 2, 3, 3, dtype=dtype)
    result = dml.compare(DeformConv2d(2, 2, 1).to(dtype), inputs, backward=True)
    assert (result.ok, result.first_operator) == (True, None)
    assert [name for name in result.through_cpu if "deform" in name] == (
        ["deform_conv2d", "deform_conv2d_backward"] if dtype is torch.float64 else []
    )


@pytest.mark.slow
def test_real_faults_and_trips_before_the_first_patch(directml):
    done = run_python(
        code="""
        import torch, torchvision, torch_dml_ops as dml
        from torch import nn

        class Write(nn.Module):
            def forward(self, x):
                x = x.clone()
                x[1, 0] = 5
                return x

        images = torch.rand(2, 2, 8, 8)
        resize = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Upsample(11, mode="bilinear"), nn.ReLU())
        write = nn.Sequential(nn.ReLU(), Write())
        result = dml.compare(resize, images)
        assert (result.first_difference, result.first_operator.name) == ("1", "aten.upsample_bilinear2d.default")
        assert "Without patch()" in str(result)
        assert dml.compare(write, images).first_difference == "1"
        for _ in range(2):
            assert dml.compare(nn.LogSigmoid(), images).through_cpu == ("aten::log_sigmoid_forward",)
        deform = torchvision.ops.DeformConv2d(2, 2, 1)
        assert dml.compare(deform, (images, images)).through_cpu == ("torchvision::deform_conv2d",)
        dml.patch()
        assert dml.compare(resize, images, backward=True).ok and dml.compare(write, images).ok
        """
    )
    assert done.returncode == 0, done.stderr

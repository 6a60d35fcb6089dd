"""grid_sample on DirectML under patch(), against torch's CPU kernel."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from deformable import SOME, assert_all_near, both_laid_out, positions, with_gradients
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, layouts, random_values, seeds
from torchvision.transforms.v2 import functional as transforms

import torch_dml_ops as dml

MODES, PADDINGS = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]


def sampler(mode="bilinear", padding="zeros", align_corners=False):
    return partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align_corners)


def check(call, x, grid, device, layout="contiguous"):
    grad = random_values((*x.shape[:2], *grid.shape[1:3]), x.dtype, 9)
    with dml.patch():
        (*strided, strided_grad), (*plain, grad) = both_laid_out([x, grid, grad], layout, device)
        actual = with_gradients(call, strided, lambda _: strided_grad)
    assert_all_near(actual, with_gradients(call, [each.float() for each in plain], grad.type_as), [x.dtype] * 3)


@pytest.mark.parametrize("mode", MODES)
@SOME
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 12), st.integers(1, 12)),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from(PADDINGS),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([torch.float32, torch.float16]),
    layouts,
    seeds,
)
def test_matches_the_cpu(directml, mode, shape, size, padding, switches, dtype, layout, seed):
    align_corners, wild, poisoned = switches
    x = random_values(shape, dtype, seed)
    if poisoned:
        x[x > 2] = math.nan
    # With the other paddings, torch's own backward writes outside the tensor for what is not a number.
    grid = positions((shape[0], *size, 2), 1.3, 1 / 4, dtype, seed, wild and padding == "zeros")
    check(sampler(mode, padding, align_corners), x, grid, directml, layout)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_coordinates_that_are_not_finite(directml, mode, padding):
    x, call = torch.randn(2, 2, 3, 4), sampler(mode, padding)
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.3])
    grid = torch.cartesian_prod(values, values).view(2, 2, 4, 2)
    with dml.patch():
        output, grad_input, _ = with_gradients(call, [x.to(directml), grid.to(directml)], torch.ones_like)
    assert_all_near([output], [call(x, grid)], [torch.float32])
    assert grad_input.isfinite().all()


def test_the_ordered_backward(directml, deterministic, monkeypatch):
    monkeypatch.setattr("torch_dml_ops._directml.operators.sampling._ADDS_PER_DISPATCH", 100)
    check(sampler("bicubic", "reflection"), torch.randn(2, 3, 4, 5), torch.randn(2, 5, 6, 2), directml)


@pytest.mark.parametrize("which", [0, 1])
def test_one_gradient_alone(directml, which):
    def gradient(device):
        tensors = [random_values(shape, torch.float32, 0).to(device) for shape in ((2, 3, 4, 5), (2, 3, 3, 2))]
        leaf = tensors[which].requires_grad_()
        return torch.autograd.grad(sampler()(*tensors).sum(), leaf)[0].cpu()

    with dml.patch():
        torch.testing.assert_close(gradient(directml), gradient("cpu"))


@pytest.mark.parametrize(("shape", "size"), [((0, 2, 3, 3), (2, 2)), ((2, 0, 3, 3), (2, 2)), ((2, 2, 3, 3), (0, 2))])
def test_no_elements(directml, shape, size):
    tensors = torch.ones(shape), torch.zeros(shape[0], *size, 2)
    with dml.patch():
        output, *grads = with_gradients(sampler(), [each.to(directml) for each in tensors], torch.detach)
    assert output.shape == (*shape[:2], *size)
    torch.testing.assert_close(grads, list(map(torch.zeros_like, tensors)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nothing_leaves_the_gpu(directml, counters, dtype):
    leaves = [torch.randn(2, 2, 2, 2).to(dtype).to(directml).requires_grad_() for _ in range(2)]
    with dml.patch():
        cost = counters(lambda: torch.autograd.grad(sampler()(*leaves), leaves, leaves[0].detach()))
    assert (cost["uploaded"], cost["read_back"]) == (0, 0)


def test_a_rotated_image_stays_on_the_gpu(directml, counters):
    images = torch.rand(2, 3, 20, 30)
    on_gpu, rotate = images.to(directml), partial(transforms.rotate, angle=25, interpolation=2)
    with dml.patch():
        assert counters(lambda: rotate(on_gpu))["read_back"] < 100
        torch.testing.assert_close(rotate(on_gpu).cpu(), rotate(images), rtol=0, atol=1e-4)


def test_float64_goes_through_the_cpu_with_a_warning(directml):
    x, grid = torch.randn(2, 2, 3, 3, 2, dtype=torch.float64)
    with dml.patch(), pytest.warns(RuntimeWarning, match="grid_sample goes through the CPU.*no float64"):
        assert_equal(sampler()(x.to(directml), grid.to(directml)), sampler()(x, grid))


@pytest.mark.parametrize(
    ("x", "grid", "mode", "message"),
    [
        (torch.ones(2, 3, 4), torch.ones(2, 3, 3, 2), 0, "input must be"),
        (torch.ones(2, 3, 0, 4), torch.ones(2, 3, 3, 2), 0, "input must be"),
        (torch.ones(2, 3, 4, 4), torch.ones(1, 3, 3, 2), 0, r"grid must have shape \[2, H, W, 2\]"),
        (torch.ones(2, 3, 4, 4), torch.ones(2, 3, 3, 3), 0, "grid must have shape"),
        (torch.ones(2, 3, 4, 4), torch.ones(2, 3, 3, 2).half(), 0, "grid is torch.float16"),
        (torch.ones(2, 3, 4, 4).long(), torch.ones(2, 3, 3, 2).long(), 0, "input must have a floating-point dtype"),
        (torch.ones(2, 3, 4, 4), torch.ones(2, 3, 3, 2), 3, "interpolation_mode"),
    ],
)
def test_an_error_names_the_argument(directml, x, grid, mode, message):
    with dml.patch(), pytest.raises(RuntimeError, match=message):
        torch.grid_sampler_2d(x.to(directml), grid.to(directml), mode, 0, False)

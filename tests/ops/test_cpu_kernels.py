"""The paths inside the CPU kernels for boxes: tables, rounds, threads, channel counts, scratch memory and growth."""

import math
import sys

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, laid_out, layouts, random_values, scratch_megabytes, seeds, wide

from torch_dml_ops._cpu.nms import nms
from torch_dml_ops._cpu.roi_align import roi_align, roi_align_backward
from torch_dml_ops._cpu.roi_pool import roi_pool, roi_pool_backward

dtypes = st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16])


@pytest.fixture(autouse=True)
def restored_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def random_rois(count, shape, seed, side=None):
    """Some pass the map's edges, and a third lie on whole and half cells."""
    generator = torch.Generator().manual_seed(seed)
    size = torch.tensor([shape[3], shape[2]])
    corner = torch.rand(count, 2, generator=generator) * (size + 4) - 3
    boxes = torch.cat([corner, corner + torch.rand(count, 2, generator=generator) ** 2 * (side or size + 2)], 1)
    boxes[::3] = (2 * boxes[::3]).round() / 2
    return torch.cat([torch.randint(shape[0], (count, 1), generator=generator), boxes], 1)


def assert_near(actual, expected, tolerance=1e-5):
    """Non-finite in the same places, and elsewhere the same but for rounding."""
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    actual, expected = actual.where(finite, 0), expected.where(finite, 0)
    atol = (1e-13 if actual.dtype == torch.float64 else tolerance) * max(1, expected.abs().max())
    torch.testing.assert_close(actual.double(), expected.double(), rtol=torch.finfo(actual.dtype).eps, atol=atol)


def check_roi_align(x, rois, bins, ratio, aligned, grad=None):
    leaf = wide(x).detach().requires_grad_()
    rois = rois.to(leaf.dtype)
    expected = torchvision.ops.roi_align(leaf, rois, bins, 1.0, ratio, aligned)
    assert_near(roi_align(x, rois, 1.0, *bins, ratio, aligned), expected.detach())
    grad = random_values(expected.shape, x.dtype, 1) if grad is None else grad
    expected.backward(wide(grad))
    assert_near(roi_align_backward(grad, rois, 1.0, x.shape, ratio, aligned), leaf.grad)


@given(
    st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 4, 9, 16, 17, 40]), st.integers(1, 60), st.integers(1, 60)),
    st.tuples(st.integers(1, 15), st.integers(1, 15)),
    st.integers(1, 12),
    st.sampled_from([-1, 0, 1, 2, 2, 3, 5]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtypes,
    layouts,
    st.integers(1, 4),
    seeds,
)
def test_roi_align(shape, bins, boxes, ratio, switches, dtype, layout, threads, seed):
    (aligned, inverted, poisoned), rois = switches, random_rois(boxes, shape, seed)
    x, grad = random_values(shape, dtype, seed), random_values((boxes, shape[1], *bins), dtype, seed)
    if inverted:  # with an adaptive ratio, torchvision raises if only one side is
        rois[::2] = rois[::2, [0, 3, 2, 1, 4]] if ratio > 0 else rois[::2, [0, 3, 4, 1, 2]]
        rois[::2, 3:] -= 30 * (ratio <= 0)
    if poisoned:
        x[x > 2.5], x[x < -2.8], x[:, ::2, 0, 0], grad[grad > 3] = math.nan, math.inf, math.nan, math.nan
    torch.set_num_threads(threads)
    check_roi_align(laid_out(x, layout, "cpu")[0], rois, bins, ratio, aligned, grad)


@pytest.mark.parametrize(
    ("shape", "boxes", "side", "bins", "ratio"),
    [
        pytest.param((1, 5, 600, 600), 3, 2000, (3, 2), -1, id="a window that no table holds"),
        pytest.param((2, 20, 300, 400), 6, 300, (7, 7), 2, id="sparse samples"),
        pytest.param((1, 2, 300, 400), 6, 300, (7, 7), 1, id="sparse samples of few channels"),
        pytest.param((1, 4, 150, 160), 300, 100, (7, 7), 2, id="sparse samples in a shared table"),
        pytest.param((1, 18, 200, 120), 300, 20, (7, 7), 2, id="a ring of rows and many bands"),
        pytest.param((1, 1, 300, 500), 20, 400, (28, 28), -1, id="mask targets"),
        pytest.param((1, 5, 30, 30), 3, 30, (70, 50), 2, id="boxes in pieces"),
        pytest.param((1, 4, 2, 140_000), 3, None, (1, 900), -1, id="a row wider than a table"),
        pytest.param((1, 4, 40_000, 2), 3, None, (2, 1), -1, id="a bin over many bands"),
        pytest.param((1, 35, 20, 20), 330, 20, (14, 14), 1, id="a streamed output"),
        pytest.param((1, 4, 9, 9), 2, 9, (2, 1), 200, id="a high ratio"),
    ],
)
def test_roi_align_paths(shape, boxes, side, bins, ratio):
    torch.set_num_threads(2)
    check_roi_align(random_values(shape, torch.float64, 0), random_rois(boxes, shape, 0, side), bins, ratio, False)


@pytest.mark.parametrize("images", [1, 7, 90_000])
@pytest.mark.parametrize("channels", [1, 4])
def test_roi_align_in_rounds(images, channels):
    shape = images, channels, 3, 4
    check_roi_align(random_values(shape, torch.float64, 0), random_rois(140_000, shape, 0), (1, 2), 1, True)


@pytest.mark.parametrize("channels", [1, 6])
def test_roi_align_is_the_same_on_any_number_of_threads(channels):
    shape = 1, channels, 90, 70
    rois, grad = random_rois(200, shape, 0), random_values((200, channels, 7, 9), torch.float32, 0)
    x, results = random_values(shape, torch.float32, 0), []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        results.append((roi_align(x, rois, 1.0, 7, 9, 0, True), roi_align_backward(grad, rois, 1.0, shape, 0, True)))
    for forward, backward in results[1:]:
        assert_near(forward, results[0][0], 1e-6)
        assert_equal(backward, results[0][1])


@pytest.mark.parametrize("side", [1e5, 1e8, 2.0**30])
def test_a_huge_box_costs_only_the_cells_that_it_covers(side):
    """Samples are at most a cell apart, so a map of ones sums to about its area over a bin's."""
    x, rois = torch.ones(1, 5, 40, 40, dtype=torch.float64), torch.tensor([[0, -side, -side, side, side]]).double()
    pooled = roi_align(x, rois, 1.0, 3, 3, -1, False)
    expected = torch.zeros_like(pooled)
    expected[..., 1, 1] = (41 / (2 * side / 3)) ** 2
    torch.testing.assert_close(pooled, expected, rtol=0.06 if side <= 1e8 else 0.6, atol=0)  # sample numbers round
    grad = roi_align_backward(torch.ones_like(pooled), rois, 1.0, x.shape, -1, False)
    torch.testing.assert_close(grad.sum(), pooled.sum(), rtol=1e-9, atol=0)
    assert roi_align(x.float(), rois.float(), 1.0, 3, 3, -1, False).abs().max() < 1e-5


@pytest.mark.parametrize("shape", [(1, 0, 3, 3), (1, 5, 0, 3), (1, 1, 3, 0)])
def test_roi_align_of_an_empty_map(shape):
    rois, zeros = torch.tensor([[0.0, 0, 0, 1, 1]]), torch.zeros(1, shape[1], 2, 2)
    assert_equal(roi_align(torch.ones(shape), rois, 1.0, 2, 2, 2, True), zeros)
    assert roi_align_backward(zeros, rois, 1.0, shape, 2, True).shape == shape


def test_roi_pool_backward_of_many_images():
    """Work that grew as images times boxes would take minutes."""
    shape = 300_000, 1, 2, 2
    x, rois = random_values(shape, torch.float32, 0).requires_grad_(), random_rois(shape[0], shape, 0)
    expected = torchvision.ops.roi_pool(x, rois, 1)
    grad = random_values(expected.shape, torch.float32, 1)
    pooled, indices = roi_pool(x.detach(), rois, 1.0, 1, 1, True)
    assert_equal(pooled, expected.detach())
    assert_equal(roi_pool_backward(grad, rois, indices, shape), torch.autograd.grad(expected, x, grad)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "count", "bins", "ratio"),
    [
        ((1, 16, 1200, 1200), 2, 7, -1),
        ((1, 16, 500, 500), 2, 7, -1),
        ((1, 1, 2, 4000), 6000, 1, -1),
        ((1, 16, 2, 1_000_000), 1, 2, -1),
        ((1, 1, 8, 8), 600_000, 1, 2),
    ],
)
def test_scratch_is_under_64_mb_a_thread(shape, count, bins, ratio):
    setup = f"x, rois = torch.ones{shape}, torch.tensor([[0.0, 0, 0, {shape[3]}, {shape[2]}]]).repeat({count}, 1)"
    forward = f"dml.roi_align(x, rois, {bins}, 1.0, {ratio})"
    backward = f"torch.ops.dml._roi_align_backward(y, rois, 1.0, 1, *x.shape[2:], {ratio}, False)"
    assert scratch_megabytes(setup, forward).peak < 64
    assert scratch_megabytes(f"{setup}; y = {forward}", backward).peak < 64


@given(
    st.one_of(st.integers(0, 70), st.integers(0, 700)),
    st.one_of(st.sampled_from([-1e-60, -0.5, 0, 0.005, 0.1, 0.25, 1 / 3, 0.5, 0.7, 1, 2, math.nan]), st.floats(0, 1)),
    st.sampled_from([1, 1, 1, 1e-11, 1e-22, 1e18, 1e36]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtypes,
    dtypes,
    layouts,
    seeds,
)
def test_nms(count, threshold, unit, switches, dtype, score_dtype, layout, seed):
    whole, apart, wild = switches
    generator = torch.Generator().manual_seed(seed)
    u = torch.rand(count, 4, generator=generator, dtype=torch.float64)
    boxes = torch.cat([8 * u[:, :2], 8 * u[:, :2] + 12 * u[:, 2:] - int(wild)], 1)
    boxes = boxes.round() if whole else boxes  # IoUs that lie on the threshold
    boxes += 7680 * apart * torch.randint(5, (count, 1), generator=generator)
    scores = random_values((count,), score_dtype, seed).round(decimals=1)
    if wild:
        odd = random_values((count, 4), torch.float32, seed)
        boxes[odd > 2.3], boxes[odd < -2.3], boxes[odd.abs() < 0.01] = math.inf, -math.inf, math.nan
        scores[scores > 1.5], scores[scores < -1.5] = math.nan, -math.inf
    strided, boxes = laid_out((boxes * unit).to(dtype), layout, "cpu")
    expected = torchvision.ops.nms(wide(boxes), scores.to(wide(boxes).dtype), threshold)
    assert_equal(nms(strided, laid_out(scores, "sliced", "cpu")[0], threshold), expected)


def test_nms_keeps_thousands():
    corners = torch.rand(4000, 2) * 600
    boxes, scores = torch.cat([corners, corners + 5 + 40 * torch.rand(4000, 2)], 1), torch.rand(4000)
    expected = torchvision.ops.nms(boxes, scores, 0.4)
    assert 2500 < len(expected) < 3900
    assert_equal(nms(boxes, scores, 0.4), expected)


def test_nms_orders_by_the_scores_own_dtype():
    scores = torch.tensor([1, 1 + 1e-12], dtype=torch.float64)
    assert nms(torch.tensor([[0.0, 0, 1, 1]] * 2), scores, 0.5).tolist() == [1]

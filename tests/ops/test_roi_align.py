import math

import numpy as np
import pytest
import torch
import torchvision
from boxes import BAD_BOXES, KINDS, random_boxes
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, assert_rounded, float_dtypes, laid_out, layouts, ramp, random_values, seeds, wide

import torch_dml_ops as dml


@pytest.mark.parametrize(
    ("left", "right", "ratio", "aligned", "expected"),
    [
        (2, 6, 2, False, [3, 5]),
        (2, 6, 2, True, [2.5, 4.5]),
        (3, 3, -1, True, [0]),
        (3, 3.5, 2, False, [3.5]),
        (7, 10, 1, True, [7, 7, 0]),
        (6, 2, 1, True, [4.5, 2.5]),
        (6, 2, -1, True, [0, 0]),
    ],
)
def test_known_values(device, left, right, ratio, aligned, expected):
    rois = torch.tensor([[0.0, left, 0, right, 1]]).to(device)
    output = dml.roi_align(ramp(8, device), rois, (1, len(expected)), 1, ratio, aligned)
    assert output.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("corner", [0, -5e7])
def test_a_huge_box_answers_at_once(request, device, corner):
    x = torch.ones(2, 3, 8, 8).to(device).requires_grad_()
    output = dml.roi_align(x, torch.tensor([[1, corner, corner, corner + 1e8, corner + 1e8]]).to(device), 2)
    output.backward(torch.ones_like(output))
    if request.node.callspec.params["device"] in ("portable", "cuda"):
        assert output.isnan().all()
    else:
        assert 0 < output.cpu().max() < 1e-12
        assert x.grad.cpu().sum().item() == pytest.approx(output.cpu().sum().item(), rel=1e-4, abs=0)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 30), st.integers(1, 30)),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    count=st.integers(0, 20),
    kind=st.sampled_from(KINDS),
    scale=st.sampled_from([1.0, 0.25, 1 / 16, 0.3, 3.0]),
    ratio=st.sampled_from([-1, 0, 1, 2, 3, 5]),
    aligned=st.booleans(),
    layout=layouts,
    seed=seeds,
    data=st.data(),
)
def test_generated_cases(device, shape, size, count, kind, scale, ratio, aligned, layout, seed, data):
    if kind == "huge" or (kind == "inverted" and aligned):
        ratio = max(ratio, 1)  # or torchvision would hang or raise
    dtype = data.draw(st.sampled_from(float_dtypes(device)))
    x, grad = random_values(shape, dtype, seed), random_values((count, shape[1], *size), dtype, seed + 1)
    if data.draw(st.booleans()):
        x[x > 2.3], x[x < -2.5], grad[grad > 2.8] = math.nan, math.inf, math.nan
    (on_device, x), (grad_on_device, grad) = laid_out(x, layout, device), laid_out(grad, data.draw(layouts), device)
    rois = random_boxes(kind, count, shape, scale, seed)

    def oracle(x, grad):
        leaf = wide(x).clone().requires_grad_()
        output = torchvision.ops.roi_align(leaf, rois.to(leaf.dtype), size, scale, ratio, aligned)
        return output.detach(), torch.autograd.grad(output, leaf, wide(grad))[0]

    leaf = on_device.detach().requires_grad_()
    output = dml.roi_align(leaf, rois.to(device), size, scale, ratio, aligned)
    assert output.is_contiguous()
    results = output.detach().cpu(), torch.autograd.grad(output, leaf, grad_on_device)[0].cpu()
    magnitudes = oracle(*(each.nan_to_num(0, 0, 0).abs() for each in (x, grad)))
    for actual, expected, magnitude in zip(results, oracle(x, grad), magnitudes, strict=True):
        finite = expected.isfinite()
        assert torch.equal(actual.isfinite(), finite)
        largest = magnitude.max().item() if magnitude.numel() else 0
        assert_rounded(actual[finite], expected[finite], dtype, 200 * torch.finfo(expected.dtype).eps * (1 + largest))


@pytest.mark.parametrize("ratio", [-1, 3, 7])
def test_samples_on_the_edge_are_dropped_as_in_torchvision(device, ratio):
    """These boxes put samples within a rounding of one cell outside the map."""
    starts, sides = torch.cartesian_prod(torch.arange(-30, 0) / 3, torch.arange(1, 120) / 3).T
    rois = torch.stack([0 * starts, starts, 0 * starts, starts + sides, 0 * starts + 1], 1)
    x = torch.ones(1, 1, 1, 5)
    expected = torchvision.ops.roi_align(x, rois, (1, 7), 1, ratio)
    torch.testing.assert_close(dml.roi_align(x.to(device), rois.to(device), (1, 7), 1, ratio).cpu(), expected)


@pytest.mark.parametrize("boxes", [torch.zeros(0, 5), [torch.zeros(0, 4)] * 2], ids=["tensor", "list"])
def test_no_boxes(device, boxes):
    x = torch.randn(2, 3, 4, 4).to(device).requires_grad_()
    output = dml.roi_align(x, boxes.to(device) if torch.is_tensor(boxes) else [b.to(device) for b in boxes], (2, 5))
    assert output.shape == (0, 3, 2, 5)
    output.sum().backward()
    assert_equal(x.grad, torch.zeros(2, 3, 4, 4))


@pytest.mark.parametrize("shape", [(1, 0, 4, 4), (1, 2, 0, 4), (1, 2, 4, 0)])
def test_empty_features(device, shape):
    x = torch.zeros(shape).to(device).requires_grad_()
    output = dml.roi_align(x, torch.tensor([[0.0, 0, 0, 3, 3]]), 2)
    assert_equal(output.detach(), torch.zeros(1, shape[1], 2, 2))
    assert torch.autograd.grad(output, x, output.detach())[0].shape == shape


def test_arguments_as_users_bring_them(device):
    x = torch.randn(3, 4, 9, 9)
    boxes = [torch.tensor([[1, 2, 7, 8], [0, 0, 3, 3]]), torch.zeros(0, 4).long(), torch.tensor([[2, 2, 5, 8]])]
    expected = torchvision.ops.roi_align(x, [each.float() for each in boxes], 3, 1.0, 2, True)
    for dtype, size in ((torch.int64, [3, 3]), (torch.float16, torch.tensor([3, 3])), (torch.float32, np.int64(3))):
        moved = tuple(each.to(dtype).to(device) for each in boxes)
        torch.testing.assert_close(dml.RoIAlign(size, 1, np.int64(2), True)(x.to(device), moved).cpu(), expected)


@pytest.mark.parametrize("box", BAD_BOXES)
def test_bad_box_on_the_cpu_is_named(our_device, box):
    with pytest.raises(ValueError, match=f"roi_align: row 1 of rois.*{'batch index' if box[0] != 0 else 'coordinate'}"):
        dml.roi_align(ramp(4, our_device), torch.tensor([(0.0, 0, 0, 1, 1), box]), 2)


@pytest.mark.parametrize("ratio", [-1, 2])
def test_bad_box_on_a_gpu_gives_nan_and_no_gradient(request, device, ratio):
    x, rois = ramp(4, device).requires_grad_(), torch.tensor([*BAD_BOXES, (0, 1, 0, 3, 0)]).to(device)
    if request.node.callspec.params["device"] == "cpu":
        with pytest.raises(ValueError, match="row 0 of rois"):
            torch.ops.dml._roi_align_backward(torch.ones(len(rois), 1, 1, 1), rois, 1.0, 1, 1, 4, ratio, False)
        return
    output = dml.roi_align(x, rois, 1, 1, ratio)
    assert_equal(output.detach().flatten(), torch.tensor([math.nan] * len(BAD_BOXES) + [2]))
    output.backward(torch.ones_like(output))
    assert x.grad.flatten().tolist() == [0, 0.25, 0.5, 0.25]


@pytest.mark.parametrize("ratio", [-1, 2])
def test_deterministic_backward_repeats(our_device, deterministic, ratio):
    x, grad = torch.randn(2, 70, 9, 9, requires_grad=True), torch.randn(400, 70, 7, 7)
    rois = random_boxes("fractional", 400, x.shape, 1, 0)
    leaf = x.detach().to(our_device).requires_grad_()
    output = dml.roi_align(leaf, rois.to(our_device), 7, 1, ratio)
    first, second = (torch.autograd.grad(output, leaf, grad.to(our_device), retain_graph=True)[0].cpu() for _ in "12")
    assert torch.equal(first, second)
    torchvision.ops.roi_align(x, rois, 7, 1, ratio).backward(grad)
    torch.testing.assert_close(first, x.grad, rtol=1e-4, atol=2e-4)


def test_module_is_torchvisions():
    ours, theirs = dml.RoIAlign((7, 5), 0.25, 2), torchvision.ops.RoIAlign((7, 5), 0.25, 2)
    assert (repr(ours), vars(ours)) == (repr(theirs), vars(theirs))

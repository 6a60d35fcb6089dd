"""Each variant of our operators' shaders is reached by a user's call, and gives the oracle's result."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import assert_equal, assert_rounded, detector_inputs, laid_out, ops, programs_of, random_values
from torchvision.models.detection.roi_heads import paste_masks_in_image

import torch_dml_ops as dml
from torch_dml_ops._directml.operators import roi_align, roi_pool

FLOATS = torch.float32, torch.float16


def with_gradient(function, x, grad=None):
    output = function(leaf := x.detach().requires_grad_())
    grad = random_values(output.shape, torch.float16, 1) if grad is None else grad
    return output.detach(), torch.autograd.grad(output, leaf, grad.to(output.dtype).to(x.device))[0]


def check_roi_pool(device, x, rois, bins):
    expected = with_gradient(lambda x: torchvision.ops.roi_pool(x, rois, bins, 0.5), x.float())
    output, gradient = with_gradient(lambda x: dml.roi_pool(x, rois.to(device), bins, 0.5), x.to(device))
    assert_equal(dml.roi_pool(x.to(device), rois.to(device), bins, 0.5), expected[0].to(x.dtype))
    assert_equal(output, expected[0].to(x.dtype))
    assert_rounded(gradient, expected[1], x.dtype, 1e-5 * expected[1].abs().max().item())


def check_roi_align(device, x, rois, ratio):
    expected = with_gradient(lambda x: torchvision.ops.roi_align(x, rois, (3, 5), 0.5, ratio), x.float())
    actual = with_gradient(lambda x: dml.roi_align(x, rois.to(device), (3, 5), 0.5, ratio), x.to(device))
    for ours, right in zip(actual, expected, strict=True):
        assert_rounded(ours, right, x.dtype, 1e-5 * right.abs().max().item())


def test_roi_pool(directml, programs_run, request):
    rois = detector_inputs(37, 60)[1]
    rois[0, 1:] = torch.tensor([0, 0, 112, 9])  # ROI_POOLING gets this one wrong
    for ordered in False, True:
        if ordered:
            request.getfixturevalue("deterministic")
        for dtype in FLOATS:
            x, other = (random_values((2, 11, 60, 60), dtype, seed) for seed in range(2))
            check_roi_pool(directml, x, rois, 7)
            gathering = other, rois, ops.roi_pool_with_indices(x, rois, 0.5, 7, 7)[1]  # as a double backward does
            found = ops._roi_pool_gather(*(each.to(directml) for each in gathering))
            assert_equal(found, ops._roi_pool_gather(*gathering))
    assert_equal(dml.roi_pool(torch.ones(1, 1, 0, 3).to(directml), rois[:1] * 0, 1), torch.zeros(1, 1, 1, 1))
    assert programs_run >= programs_of("roi_pool", "roi_pool_plan", "roi_pool_backward", "roi_pool_gather", "clear")


@pytest.mark.slow
def test_roi_align(directml, programs_run):
    for dtype, channels, ratio in product(FLOATS, (1, 5, 19), (0, 2)):
        check_roi_align(directml, random_values((2, channels, 19, 21), dtype, 0), detector_inputs(9, 20)[1], ratio)
    assert programs_run >= programs_of("roi_align", "roi_align_plan", "roi_align_backward")


@pytest.mark.slow
def test_resample(directml, programs_run):
    sizes = (37, 21), (13, 45), (39, 47), (5, 7), (101, 91), (80, 9), (3, 80)
    for dtype, size, mode in product((*FLOATS, torch.uint8), sizes, ("bilinear", "bicubic")):
        x = random_values((2, 3, 37, 45), dtype, 0)
        expected = F.interpolate(x.float(), size, mode=mode, antialias=True)
        expected = expected.clamp(0, 255) if dtype is torch.uint8 else expected
        actual = dml.interpolate(x.to(directml), size, mode=mode, antialias=True)
        assert_rounded(actual, expected, dtype, 1e-5 * expected.abs().max().item())
    for dtype, size in product((*FLOATS, torch.uint8), [(2, 17, 19), (9, 17, 19), (40, 15, 16)]):
        x = random_values((1, 2, 6, 16, 18), dtype, 0)
        expected = F.interpolate(x.float(), size, mode="area")
        assert_rounded(dml.interpolate(x.to(directml), size, mode="area"), expected, dtype, 1e-4)
    assert programs_run == programs_of("resample")


def test_preprocess_and_paste_masks(directml, programs_run):
    for dtype, result, mode in product((torch.uint8, torch.float32), FLOATS, ("linear", "cubic-antialias")):
        x, options = random_values((3, 60, 70), dtype, 0), {"mode": mode, "fit": "center"}
        expected = dml.preprocess(x.clone().requires_grad_(x.is_floating_point()), (13, 19), **options)[0]
        assert_rounded(dml.preprocess(x, (13, 19), **options, dtype=result, device=directml)[0], expected, result, 1e-5)
    for dtype in FLOATS:
        masks, boxes = random_values((5, 1, 6, 6), dtype, 0), detector_inputs()[1][:, 1:]
        expected = paste_masks_in_image(masks.float(), boxes, (25, 27))
        assert_rounded(dml.paste_masks(masks.to(directml), boxes, (25, 27)), expected, dtype, 1e-5)
    assert programs_run >= programs_of("preprocess", "paste_masks")


def test_value_scale_2d(directml, programs_run):
    scale, bias = torch.rand(2, 5, 1, 1) + 0.5
    for dtype, shape in product((*FLOATS, torch.uint8), [(2, 5, 3, 7), (2, 5, 47, 47)]):
        x, result = random_values(shape, dtype, 0), torch.float32 if dtype is torch.uint8 else dtype
        assert_rounded(dml.value_scale_2d(x.to(directml), scale, bias), x * scale + bias, result, 1e-4)
        assert_rounded(dml.normalize(x.to(directml), bias, scale), (x - bias) / scale, result, 1e-4)
    attention = torch.rand(1, 6, 2, 3), [(2, 3)], torch.rand(1, 4, 2, 1, 2, 2).half(), torch.rand(1, 4, 2, 1, 2)
    moved = (each if isinstance(each, list) else each.to(directml) for each in attention)
    assert_rounded(
        dml.deformable_attention(*moved), dml.deformable_attention(*attention), torch.float32, 1e-5
    )  # widens
    check_roi_pool(directml, x.half(), detector_inputs()[1], 2)  # narrows its sums
    assert programs_run >= programs_of("value_scale_2d")


@pytest.mark.parametrize("dtype", FLOATS)
def test_boxes_that_share_their_cells(directml, dtype):
    x, rois = random_values((1, 3, 9, 9), dtype, 0), torch.tensor([[0, 4, 4, 5.0, 5]]).repeat(3000, 1)
    check_roi_pool(directml, x, rois, 7)
    check_roi_align(directml, x, rois, 2)


def test_more_boxes_than_one_dispatch_takes(directml, new_adapter, monkeypatch):
    monkeypatch.setattr(roi_align, "_MOST_PLAN_WORDS", 1000)
    monkeypatch.setattr(roi_pool, "_ADDS_PER_DISPATCH", 8)
    x, rois = detector_inputs(300)
    check_roi_pool(directml, x, rois, 7)
    check_roi_align(directml, x, rois, 2)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
@pytest.mark.parametrize("call", [lambda x: dml.resample(x, [1.2, 1.2], "linear"), lambda x: dml.normalize(x, 1, 2)])
def test_channels_last_is_read_where_it_lies(directml, counters, call, dtype):
    x, host = laid_out(random_values((2, 3, 9, 11), dtype, 0), "channels_last", directml)
    assert counters(lambda: call(x))["dispatches"] == 1
    torch.testing.assert_close(call(x).cpu(), call(host), **{"atol": 1, "rtol": 0} if dtype is torch.uint8 else {})


def test_numbers_past_float32(directml):
    x = torch.ones(1, 2, 1, 1, dtype=torch.uint8)
    assert_equal(dml.value_scale_2d(x.to(directml), [1e300, -1e300], 0), dml.value_scale_2d(x, [1e300, -1e300], 0))

import math

import numpy as np
import pytest
import torch
import torchvision
from boxes import BAD_BOXES, KINDS, random_boxes
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, assert_rounded, float_dtypes, laid_out, layouts, ops, ramp, random_values, seeds, wide

import torch_dml_ops as dml

NAN, INF, FLT_MAX = math.nan, math.inf, torch.finfo(torch.float32).max


def oracle(x, rois, scale, height, width):
    output, indices = torch.ops.torchvision.roi_pool(wide(x), rois.to(wide(x).dtype), scale, height, width)
    return output.to(x.dtype), indices


def assert_matches(x, rois, scale, size, device, on_device=None):
    expected, expected_indices = oracle(x, rois, scale, *size)
    args = x.to(device) if on_device is None else on_device, rois.to(device), scale, *size
    output, indices = ops.roi_pool_with_indices(*args)
    assert_equal(ops.roi_pool(*args), expected)
    assert_equal(output, expected)
    assert_equal(indices, expected_indices)
    assert output.is_contiguous()


@pytest.mark.parametrize(
    ("features", "box", "scale", "values", "indices"),
    [
        (range(8), (0, 0, 5, 0), 0.5, [3], [3]),
        (range(58), (0, 0, 56, 0), 1, [8, 16, 24, 32, 40, 48, 57], [8, 16, 24, 32, 40, 48, 57]),
        (range(8), (5, 0, 2, 0), 1, [5, 5], [5, 5]),
        (range(8), (6, 0, 13, 0), 1, [7, 0, 0, 0], [7, -1, -1, -1]),
        ([-4, -2, -3, -5], (0, 0, 3, 0), 1, [-2], [1]),
        ([NAN, 1], (0, 0, 1, 0), 1, [-FLT_MAX, 1], [-1, 1]),
        ([1, 2, 2, 1], (0, 0, 3, 0), 1, [2], [1]),
        (range(8), (-(2**30), 0, 2**30 - 128, 0), 1, [0, 7], [-1, 7]),
    ],
    ids=["half away", "float edges", "inverted", "empty bins", "negative", "nan", "tie", "widest"],
)
def test_known_values(device, features, box, scale, values, indices):
    x = torch.tensor([[[list(features)]]], dtype=torch.float32).to(device)
    args = x, torch.tensor([[0.0, *box]]).to(device), scale, 1, len(values)
    assert ops.roi_pool(*args).flatten().tolist() == values
    assert [result.flatten().tolist() for result in ops.roi_pool_with_indices(*args)] == [values, indices]


def test_half_features_keep_float32_geometry(device):
    rois = torch.tensor([[0, 1031.6, 0, 1031.6, 0]])
    for boxes in (rois, rois.to(device)):
        output = dml.roi_pool(ramp(80).half().to(device), boxes, 1, 1 / 16)
        assert (output.dtype, output.item()) == (torch.float16, 64)


@pytest.mark.parametrize("bins", [7, 14, 28])
def test_every_side_up_to_300(device, bins):
    sides = torch.arange(300.0)
    zeros = torch.zeros(300)
    rois = torch.stack([zeros, zeros + 2, zeros + 1, sides + 2, sides.flip(0) + 1], 1)
    rising = torch.arange(304.0 * 304).view(304, 304)  # shows every bin's last cell, and negated its first
    assert_matches(torch.stack([rising, -rising, torch.randn(304, 304)])[None], rois, 1.0, (bins, bins), device)


@pytest.mark.parametrize("kind", KINDS)
def test_many_boxes(device, kind):
    x = torch.randn(2, 19, 38, 63).mul(4).round()  # with ties
    assert_matches(x, random_boxes(kind, 1000, x.shape, 1 / 8, 0), 1 / 8, (7, 7), device)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40), st.integers(1, 40)),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    count=st.integers(0, 80),
    kind=st.sampled_from(KINDS),
    scale=st.sampled_from([1.0, 0.25, 1 / 16, 0.3, 3.0, -1.0]),
    layout=layouts,
    seed=seeds,
    data=st.data(),
)
def test_generated_cases(device, shape, size, count, kind, scale, layout, seed, data):
    dtype = data.draw(st.sampled_from(float_dtypes(device)))
    x = random_values(shape, dtype, seed)
    if data.draw(st.booleans()):
        x = x.round()
        for value, replacement in ((-1, NAN), (-2, -INF), (3, INF), (-3, torch.finfo(dtype).min)):
            x[x == value] = replacement
    on_device, x = laid_out(x, layout, device)
    rois = random_boxes(kind, count, shape, scale, seed)
    assert_matches(x, rois, scale, size, device, on_device)

    grad_on_device, grad = laid_out(random_values((count, shape[1], *size), dtype, seed), data.draw(layouts), device)
    leaf, reference = on_device.detach().requires_grad_(), wide(x).detach().requires_grad_()
    (actual,) = torch.autograd.grad(dml.roi_pool(leaf, rois.to(device), size, scale), leaf, grad_on_device)
    torchvision.ops.roi_pool(reference, rois.to(reference.dtype), size, scale).backward(wide(grad))
    if device.type == "cpu":
        assert_equal(actual, reference.grad.to(dtype))
    else:
        assert_rounded(actual, reference.grad, dtype, 1e-5 * (1 + reference.grad.abs().max().item()) * max(size))


@given(shape=st.tuples(*[st.integers(1, 5)] * 4), count=st.integers(1, 5), seed=seeds, data=st.data())
def test_forged_indices_are_ignored(device, shape, count, seed, data):
    dtype = data.draw(st.sampled_from(float_dtypes(device)))
    plane = shape[2] * shape[3]
    choices = torch.tensor([-(2**31), -2, -1, 0, plane - 1, plane, plane + 1, 2**30, 2**31 - 1], dtype=torch.int32)
    indices = choices[random_values((count, shape[1], 2, 3), torch.uint8, seed).long() % len(choices)]
    rois = random_boxes("integer", count, shape, 1, seed)
    x, grad = (random_values(size, dtype, seed).mul(2).round() for size in (shape, indices.shape))
    valid = (indices >= 0) & (indices < plane)

    leaf = wide(x).clone().requires_grad_()
    picked = leaf[rois[:, 0].long()].flatten(2).gather(2, (indices * valid).flatten(2).long()).view_as(grad) * valid
    picked.backward(wide(grad))
    on_device = rois.to(device), indices.to(device)
    assert_equal(ops._roi_pool_gather(x.to(device), *on_device), picked.detach().to(dtype))
    assert_equal(ops._roi_pool_backward(grad.to(device), *on_device, shape[0], *shape[2:]), leaf.grad.to(dtype))


@pytest.mark.parametrize(
    ("shape", "size"),
    [((1, 2, 700, 600), (2, 3)), ((1, 17, 20, 30), (70, 90)), ((1, 1, 3, 5000), (1, 1500))],
    ids=["window past a table", "many bins", "one long row"],
)
def test_large_windows_and_outputs(device, shape, size):
    whole = torch.tensor([[0, 0, 0, shape[3] - 1.0, shape[2] - 1], [0, -50, -900, shape[3], shape[2]]])
    rois = torch.cat([whole, random_boxes("outside", 5, shape, 1, 0)])
    assert_matches(torch.randn(shape).round(), rois, 1.0, size, device)


@pytest.mark.parametrize("threads", [1, 3, 32])
def test_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for channels, count in ((3, 8), (3, 500), (70, 8)):
            x = torch.randn(2, channels, 400, 300)
            assert_matches(x, random_boxes("small", count, x.shape, 1, 0), 1.0, (7, 7), "cpu")
    finally:
        torch.set_num_threads(before)


def test_boxes_that_are_all_beside_the_map(device):
    rois = torch.tensor([[0.0, -90, 0, -50, 59], [0, 0, 70, 59, 120]]).repeat(20, 1)
    assert_matches(torch.randn(1, 2, 60, 60), rois, 1.0, (2, 2), device)


@pytest.mark.parametrize(("dtype", "boxes"), [(torch.float32, 1300), (torch.float16, 2400), (torch.float64, 600)])
def test_streamed_output_with_odd_channels(dtype, boxes):
    x = torch.randn(1, 37, 20, 20).to(dtype)
    assert_matches(x, random_boxes("fractional", boxes, x.shape, 1, 0), 1.0, (7, 7), "cpu")


def test_more_boxes_than_one_plan_holds():
    x = torch.randn(2, 1, 8, 8)
    assert_matches(x, random_boxes("fractional", 300_000, x.shape, 1, 0), 1.0, (2, 2), "cpu")


def test_stride_zero_gradient(device):
    x = ramp(4, device).requires_grad_()
    dml.roi_pool(x, torch.tensor([[0.0, 0, 0, 3, 0]]).to(device), (1, 2)).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("as_list", [False, True])
def test_no_boxes(device, as_list):
    x = torch.randn(1, 3, 4, 4).to(device).requires_grad_()
    output = dml.roi_pool(x, [torch.zeros(0, 4).to(device)] if as_list else torch.zeros(0, 5).to(device), (2, 5))
    assert output.shape == (0, 3, 2, 5)
    output.sum().backward()
    assert_equal(x.grad, torch.zeros(1, 3, 4, 4))


@pytest.mark.parametrize("shape", [(1, 0, 4, 4), (1, 2, 0, 4), (1, 2, 4, 0)])
def test_empty_features(device, shape):
    assert_matches(torch.zeros(shape), torch.tensor([[0.0, 0, 0, 3, 3]]), 1.0, (2, 2), device)


def test_boxes_as_users_bring_them(device):
    x = torch.randn(3, 4, 9, 9)
    boxes = [
        torch.tensor([[1, 2, 7, 8], [0, 0, 3, 3]]),
        torch.zeros(0, 4, dtype=torch.long),
        torch.tensor([[2, 2, 5, 8]]),
    ]
    expected = torchvision.ops.roi_pool(x, [each.float() for each in boxes], 3)
    for dtype in (torch.int64, torch.int32, torch.float16, torch.float32):
        moved = [each.to(dtype).to(device) for each in boxes]
        assert_equal(dml.roi_pool(x.to(device), moved, [3, 3], 1), expected)
        assert_equal(dml.RoIPool(3, 1)(x.to(device), tuple(moved)), expected)
    columns = torch.tensor([[0, 0, 2], [1, 0, 2], [2, 0, 2], [7, 3, 5], [8, 3, 8.0]])
    for rois in (columns.to(device).T, columns.T.double(), columns.T.long().to(device)):
        assert_equal(dml.roi_pool(x.to(device), rois, torch.Size([3, 3])), expected)
    for size in (torch.tensor([3, 3]), torch.tensor(3), np.array([3, 3]), np.int64(3)):
        assert_equal(dml.roi_pool(x.to(device), columns.T, size), expected)


def test_channels_last_output_can_be_viewed(device):
    x = torch.randn(1, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    rois = torch.tensor([[0.0, 0, 0, 5, 5], [0, 1, 1, 4, 4]])
    assert_equal(dml.roi_pool(x.to(device), rois, 2).view(2, -1), oracle(x, rois, 1, 2, 2)[0].view(2, -1))


@pytest.mark.parametrize("box", BAD_BOXES)
def test_bad_box_on_the_cpu_is_named(our_device, box):
    cause = "batch index" if box[0] != 0 else "coordinate"
    with pytest.raises(ValueError, match=f"row 1 of rois.*{cause}"):
        dml.roi_pool(ramp(4, our_device), torch.tensor([(0.0, 0, 0, 1, 1), box]), 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bad_box_on_a_gpu_gives_nan_and_no_gradient(request, device, dtype):
    if request.node.callspec.params["device"] == "cpu":
        with pytest.raises(ValueError, match="row 0 of rois"):
            ops._roi_pool_backward(ramp(1), torch.ones(1, 5), ramp(1).int(), 1, 1, 1)
        return
    x = ramp(4).to(dtype).to(device).requires_grad_()
    rois = torch.tensor([*BAD_BOXES, (0, 0, 0, 3, 0)]).to(device)
    output = dml.roi_pool(x, rois, 1)
    for result in (output, dml.roi_pool(x.detach(), rois, 1)):
        assert_equal(result.detach().flatten(), torch.tensor([NAN] * len(BAD_BOXES) + [3], dtype=dtype))
    output.backward(torch.ones_like(output))
    assert x.grad.flatten().tolist() == [0, 0, 0, 1]


def test_deterministic_backward_is_the_cpus(our_device, deterministic):
    x, grad = torch.randn(1, 3, 9, 9), torch.randn(2000, 3, 7, 7)
    rois = torch.tensor([[0.0, 1, 1, 7, 7]]).repeat(2000, 1)
    (expected,) = torch.autograd.grad(torchvision.ops.roi_pool(x.requires_grad_(), rois, 7), x, grad)
    leaf = x.detach().to(our_device).requires_grad_()
    for _ in range(2):
        output = dml.roi_pool(leaf, rois.to(our_device), 7)
        assert_equal(torch.autograd.grad(output, leaf, grad.to(our_device))[0], expected)


def test_module_is_torchvisions():
    ours, theirs = dml.RoIPool((7, 5), 0.25), torchvision.ops.RoIPool((7, 5), 0.25)
    assert (repr(ours), ours.output_size, ours.spatial_scale) == (repr(theirs), (7, 5), 0.25)
    assert not ours.state_dict()

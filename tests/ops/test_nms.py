import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, float_dtypes, laid_out, layouts, random_values, seeds, wide

import torch_dml_ops as dml


@pytest.mark.parametrize(
    ("boxes", "scores", "dtype", "kept"),
    [
        ([(0, 0, 2, 2)] * 3, [1, 1, 1], torch.float32, [0]),
        ([(0, 0, 2, 1), (0, 0, 1, 1)], [1, 2], torch.float32, [1, 0]),
        ([(1, 1, 1, 1)] * 2, [1, 1], torch.float32, [0, 1]),
        ([(0, 0, 1000, 1000), (10, 10, 1000, 1000), (900, 0, 1900, 1000)], [3, 2, 1], torch.float16, [0, 2]),
        ([(0, 0, 2, 2)] * 2, [1, math.nan], torch.float32, [1]),
        ([], [], torch.float32, []),
    ],
    ids=["tie", "at the threshold", "no area", "float16 areas", "nan score", "no boxes"],
)
def test_known_values(device, boxes, scores, dtype, kept):
    boxes = torch.tensor(boxes, dtype=dtype).view(-1, 4).to(device)
    result = dml.nms(boxes, torch.tensor(scores, dtype=dtype).to(device), 0.5)
    assert (result.tolist(), result.dtype, result.device) == (kept, torch.int64, boxes.device)


@given(
    count=st.integers(0, 40) | st.integers(0, 1500),
    spread=st.sampled_from([0.5, 3, 30]),
    threshold=st.sampled_from([0, 0.1, 0.25, 1 / 3, 0.5, 0.7, 1, -1]) | st.floats(0, 1),
    kind=st.sampled_from(["plain", "integer", "inverted", "not finite"]),
    layout=layouts,
    seed=seeds,
    data=st.data(),
)
def test_generated_cases(device, count, spread, threshold, kind, layout, seed, data):
    dtype = data.draw(st.sampled_from(float_dtypes(device)))
    corner, side = random_values((2, count, 2), torch.float64, seed)
    side = side * 4 if kind == "inverted" else side.abs() * 4
    boxes = torch.cat([corner * spread, corner * spread + side], 1)
    scores = random_values([count], dtype, seed + 1)
    if kind == "integer":  # with ties, and overlaps right at the threshold
        boxes, scores = boxes.round(), scores.round()
    if kind == "not finite":
        boxes[boxes > 2 * spread + 5], boxes[boxes < -2 * spread], scores[scores > 1] = math.nan, -math.inf, math.nan
    on_device, boxes = laid_out(boxes.to(dtype), layout, device)
    scores_on_device, scores = laid_out(scores, data.draw(layouts), device)
    expected = torchvision.ops.nms(wide(boxes), wide(scores), threshold)
    assert_equal(dml.nms(on_device, scores_on_device, threshold), expected)


@given(
    count=st.integers(0, 40) | st.integers(0, 1500),
    classes=st.sampled_from([1, 3, 90]),
    class_dtype=st.sampled_from([torch.int64, torch.int32, torch.uint8, torch.float32]),
    threshold=st.sampled_from([0, 0.25, 0.5]),
    layout=layouts,
    seed=seeds,
    data=st.data(),
)
def test_generated_classes(device, count, classes, class_dtype, threshold, layout, seed, data):
    dtype = data.draw(st.sampled_from(float_dtypes(device)))
    corner, side = random_values((2, count, 2), dtype, seed) * 4
    made = torch.cat([corner, corner + side.abs()], 1), random_values([count], dtype, seed + 1)
    made += ((random_values([count], torch.uint8, seed) % classes).to(class_dtype),)
    ours, (boxes, scores, idxs) = zip(*(laid_out(each, layout, device) for each in made), strict=True)
    is_kept = torch.zeros(count, dtype=torch.bool)
    for rows in ((idxs == each).nonzero()[:, 0] for each in idxs.unique()):
        is_kept[rows[torchvision.ops.nms(wide(boxes[rows]), wide(scores[rows]), threshold)]] = True
    order = scores.sort(descending=True, stable=True).indices
    assert_equal(dml.batched_nms(*ours, threshold), order[is_kept[order]])


def test_classes_are_compared_exactly(device):
    boxes, idxs = torch.tensor([[-5.0, -5, 1e7, 1e7]] * 3), torch.tensor([2**40, 2**40 + 1, 2**40])
    assert dml.batched_nms(boxes.to(device), torch.ones(3).to(device), idxs.to(device), 0.5).tolist() == [0, 1]


def test_one_wait_for_any_number_of_classes(directml, counters):
    args = [each.to(directml) for each in (torch.rand(5000, 4), torch.rand(5000), torch.arange(5000) % 90)]
    assert counters(lambda: dml.batched_nms(*args, 0.5))["waits"] == 1
    assert counters(lambda: dml.nms(*args[:2], 0.5))["waits"] == 1


def test_classes_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match=r"idxs must be \[N\] for 2 boxes, not \[3\]"):
        dml.batched_nms(torch.ones(2, 4), torch.ones(2), torch.ones(3), 0.5)


def test_scores_keep_their_own_dtype_and_may_stay_on_the_cpu(device):
    scores = torch.tensor([1, 1 + 1e-12], dtype=torch.float64, requires_grad=True)
    assert dml.nms(torch.tensor([[0.0, 0, 1, 1]] * 2).half().to(device), scores, 0).tolist() == [1]


def test_vmap_names_results_of_different_lengths():
    boxes = torch.tensor([[[0.0, 0, 1, 1], [0, 0, 1, 1]], [[0, 0, 1, 1], [2, 2, 3, 3]]])
    with pytest.raises(ValueError, match=r"dml::nms: vmap needs results of one shape, not \[\[1\], \[2\]\]"):
        torch.vmap(dml.nms, (0, None, None))(boxes, torch.ones(2), 0.5)

import pytest
import torch
import torchvision
from boxes import BAD_BOXES
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, assert_rounded, laid_out, layouts, random_values, seeds
from torchvision.ops.poolers import LevelMapper

import torch_dml_ops as dml

SCALES = [1 / 4, 1 / 8, 1 / 16]
CANON = {"canonical_size": 24, "canonical_level": 3}


def levels_of(channels, dtype=torch.float32, seed=0):
    return [random_values((2, channels, int(64 * s), int(96 * s)), dtype, seed + i) for i, s in enumerate(SCALES)]


def boxes_of(counts, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corners, sides = (torch.rand(sum(counts), 2, generator=generator) for _ in range(2))
    return list(torch.cat([corners * 60, corners * 60 + 2 ** (sides * 4.5 + 2)], 1).split(counts))


def by_torchvision(levels, boxes, bins, mode, ratio):
    if mode == "align":
        pool = torchvision.ops.MultiScaleRoIAlign(list("012"), bins, ratio, canonical_scale=24, canonical_level=3)
        return pool(dict(zip("012", levels, strict=True)), boxes, [(64, 96)] * 2)
    chosen = LevelMapper(2, 4, 24, 3)(boxes)
    pooled = [torchvision.ops.roi_pool(x, boxes, bins, scale) for x, scale in zip(levels, SCALES, strict=True)]
    return torch.stack(pooled)[chosen, range(len(chosen))]


@given(
    counts=st.tuples(st.integers(0, 30), st.integers(1, 30)),
    channels=st.sampled_from([1, 3, 16, 19]),
    bins=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    mode=st.sampled_from(["align", "max"]),
    ratio=st.sampled_from([2, 0, 1]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    layout=layouts,
    seed=seeds,
)
def test_generated_cases(device, counts, channels, bins, mode, ratio, dtype, layout, seed):
    levels, hosts = zip(*(laid_out(x, layout, device) for x in levels_of(channels, dtype, seed)), strict=True)
    levels, hosts = [x.detach().requires_grad_() for x in levels], [x.float().detach().requires_grad_() for x in hosts]
    boxes, options = boxes_of(counts, seed), {"mode": mode, "sampling_ratio": ratio, **CANON}
    expected = by_torchvision(hosts, boxes, bins, mode, ratio)
    args = [each.to(device) for each in boxes], bins, SCALES
    for pooled in (dml.pool_pyramid(x, *args, **options) for x in ([x.detach() for x in levels], levels)):
        assert_rounded(pooled, expected, dtype, 2e-5 * (mode == "align"))
    grad = random_values(expected.shape, dtype, seed)
    right = torch.autograd.grad(expected, hosts, grad.float(), materialize_grads=True)
    for ours, theirs in zip(torch.autograd.grad(pooled, levels, grad.to(device)), right, strict=True):
        assert_rounded(ours, theirs, dtype, 2e-4)


def test_boxes_on_the_boundary_between_levels(device):
    near = torch.tensor([24.0, 48]).view(torch.int32)[:, None] + torch.arange(-40, 9, dtype=torch.int32)
    boxes = torch.nn.functional.pad(near.view(torch.float32).view(-1, 1).repeat(1, 2), (2, 0))
    levels = [torch.full((1, 1, 20, 20), float(level)).to(device) for level in range(3)]
    chosen = dml.pool_pyramid(levels, [boxes.to(device)], 1, SCALES, mode="max", **CANON).cpu().flatten()
    assert_equal(chosen.long(), LevelMapper(2, 4, 24, 3)([boxes]))
    assert len(chosen.unique()) == 3


def test_no_boxes(device):
    levels = [x.to(device).requires_grad_() for x in levels_of(3)]
    pooled = dml.pool_pyramid(dict(enumerate(levels)), torch.zeros(0, 5), 2, SCALES)
    assert pooled.shape == (0, 3, 2, 2)
    for grad in torch.autograd.grad(pooled, levels, pooled.detach()):
        assert not grad.cpu().any()


@pytest.mark.parametrize("mode", ["align", "max"])
def test_second_derivatives(mode):
    levels = [x[:, :, :3, :3].clone().requires_grad_() for x in levels_of(1, torch.float64)]
    boxes = [torch.tensor([[0.0, 0, side, side] for side in (9, 30, 50)])]
    assert torch.autograd.gradgradcheck(lambda *x: dml.pool_pyramid(x, boxes, 2, SCALES, mode=mode, **CANON), levels)


@pytest.mark.parametrize("mode", ["align", "max"])
def test_it_never_waits(directml, counters, mode):
    levels, boxes = [x.to(directml).requires_grad_() for x in levels_of(3)], boxes_of([9, 9])[0]
    rois = torch.nn.functional.pad(boxes, (1, 0)).to(directml)

    def step():
        pooled = dml.pool_pyramid(levels, rois, 3, SCALES, mode=mode, **CANON)
        torch.autograd.grad(pooled, levels, pooled.detach())

    assert counters(step)["waits"] == 0


@pytest.mark.parametrize("mode", ["align", "max"])
def test_a_bad_box_on_a_gpu_gives_nan(directml, mode):
    rois = torch.tensor([(0, 1, 1, 50, 50), *BAD_BOXES[1:], (2, 0, 0, 60, 60)])
    rois[rois == 3e9] = 1e12
    pooled = dml.pool_pyramid([x.to(directml) for x in levels_of(1)], rois.to(directml), 1, SCALES, mode=mode, **CANON)
    assert pooled.cpu().isnan().flatten().tolist() == [False] + [True] * (len(rois) - 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": [], "spatial_scales": []}, r"features has 0 level"),
        ({"spatial_scales": SCALES[:2]}, "spatial_scales 2"),
        ({"spatial_scales": SCALES[::-1]}, "spatial_scales must halve"),
        ({"spatial_scales": [1, 0, 1]}, r"features\[1\] needs cells and a positive scale"),
        ({"features": [*levels_of(1)[:2], levels_of(2)[2]]}, r"features\[2\] differs from features\[0\]"),
        ({"boxes": torch.tensor([[0, 0, 0, 9, 9], [2, 0, 0, 90, 90]])}, "pool_pyramid.* 1 "),
        ({"boxes": torch.tensor([[0, 0, 0, 9, torch.nan]])}, "pool_pyramid.* 0 "),
        ({"output_size": 0}, "pool_pyramid.*0"),
        ({"mode": "mean"}, "mode must be"),
        ({"canonical_size": 0}, "canonical_size must be"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"features": levels_of(1), "boxes": boxes_of([2, 2]), "output_size": 2, "spatial_scales": SCALES}
    with pytest.raises(ValueError, match=message):
        dml.pool_pyramid(**good | change)

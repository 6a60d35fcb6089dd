import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_rounded, float_dtypes, laid_out, layouts, random_values, scratch_megabytes, seeds, wide
from torchvision.models.detection.roi_heads import paste_masks_in_image

import torch_dml_ops as dml


def by_torchvision(masks, boxes, size, padding):
    """It fails on a box that is wholly outside. So it gets a larger image, if only on the far sides."""
    return paste_masks_in_image(masks, boxes, (size[0] + 200, size[1] + 200), padding)[..., : size[0], : size[1]]


@given(
    count=st.integers(0, 5),
    cells=st.tuples(st.integers(1, 14), st.integers(1, 14)),
    size=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    padding=st.integers(0, 2),
    is_whole=st.booleans(),
    layout=layouts,
    seed=seeds,
    data=st.data(),
)
def test_generated_cases(device, count, cells, size, padding, is_whole, layout, seed, data):
    dtype = data.draw(st.sampled_from(float_dtypes(device)))
    masks, host = laid_out(random_values((count, 1, *cells), dtype, seed), layout, device)
    far, sides = random_values((2, count, 2), torch.float32, seed + 1).abs().clamp(max=3) * 20
    boxes = torch.cat([far - sides, far], 1).round(decimals=0 if is_whole else 3)
    pasted = dml.paste_masks(masks, boxes.to(device), size, padding)
    assert_rounded(pasted, by_torchvision(wide(host), boxes, size, padding), dtype, 5e-5)


def test_boxes_outside_the_image_or_far_larger(device):
    boxes = torch.tensor([[-30.0, -30, -9, -9], [50, 0, 60, 9], [-4e6, -4e6, 4e6, 4e6], [6, 6, 2, 2]])
    pasted = dml.paste_masks(torch.ones(4, 1, 4, 4).to(device), boxes.to(device), (9, 10)).cpu()
    assert pasted.mean((1, 2, 3)).tolist() == pytest.approx([0, 0, 1, 0])


@pytest.mark.filterwarnings("ignore:.*needs torch's own operators")
def test_gradients(device):
    masks, boxes = torch.rand(2, 1, 5, 5), torch.tensor([[2.0, 3, 14.5, 9], [-7, 6, 8, 30]])
    leaves, weights = [x.clone().requires_grad_() for x in (masks.to(device), masks)], torch.rand(2, 1, 19, 21)
    with_ours, with_theirs = dml.paste_masks(leaves[0], boxes, (19, 21)), by_torchvision(leaves[1], boxes, (19, 21), 1)
    torch.autograd.backward([with_ours, with_theirs], [weights.to(device), weights])
    torch.testing.assert_close([with_ours.cpu(), leaves[0].grad.cpu()], [with_theirs, leaves[1].grad])


def test_one_dispatch_and_no_wait(directml, counters):
    masks, boxes = torch.rand(100, 1, 28, 28).to(directml), (torch.rand(100, 4) * 30).to(directml)
    cost = counters(lambda: dml.paste_masks(masks, boxes, 40))
    assert (cost["dispatches"], cost["waits"]) == (1, 0)


def test_a_bad_box(our_device):
    masks, boxes = torch.ones(2, 1, 3, 3).to(our_device), torch.tensor([[0, 0, 2, 2], [0, torch.inf, 2, 2]])
    with pytest.raises(ValueError, match=r"row 1 of boxes is \[0.0, inf"):
        dml.paste_masks(masks, boxes, 4)
    if not masks.is_cpu:
        assert dml.paste_masks(masks, boxes.to(our_device), 4).cpu().isnan().sum((1, 2, 3)).tolist() == [0, 16]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": torch.ones(2, 3, 3)}, r"masks must be \[K, 1, rows, columns\]"),
        ({"masks": torch.ones(2, 1, 3, 3).bool()}, "masks.*bool"),
        ({"boxes": torch.ones(3, 4)}, r"boxes \[K, 4\], not .* \[3, 4\]"),
        ({"image_size": (0, 4)}, "each side of image_size"),
        ({"padding": -1}, "padding must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dml.paste_masks(**{"masks": torch.ones(2, 1, 3, 3), "boxes": torch.ones(2, 4), "image_size": 4} | change)


@pytest.mark.slow
@pytest.mark.toolchain
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_it_needs_no_scratch(dtype):
    setup = f"masks, boxes = torch.rand(50, 1, 28, 28).to(torch.{dtype}), torch.tensor([[0.0, 0, 1e3, 1e3]] * 50)"
    assert scratch_megabytes(setup, "dml.paste_masks(masks, boxes, 1000)").peak < 16

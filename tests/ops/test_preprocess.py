import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_rounded, laid_out, layouts, random_values, seeds

import torch_dml_ops as dml

MODES = {
    "linear": {"mode": "bilinear"},
    "cubic": {"mode": "bicubic"},
    "area": {"mode": "area"},
    "linear-antialias": {"mode": "bilinear", "antialias": True},
    "cubic-antialias": {"mode": "bicubic", "antialias": True},
}
MEAN, STD, FILL = [0.4, 0.5, 0.6, 0.1, 0.2], [0.2, 0.3, 0.25, 1, 2], [-1, 0.5, 2, 3, 4]
sides = st.integers(2, 45)


def by_torch(image, size, mode, fit, reverse=False):
    """One image's part of the batch, by torch's own operators."""
    channels, *shape = image.shape
    x = image / 255 if image.dtype is torch.uint8 else image.float()
    zoom = min(size[0] / shape[0], size[1] / shape[1])
    rows, columns = size if fit == "stretch" else (max(round(side * zoom), 1) for side in shape)
    # Ultralytics' rounding.
    top, left = (round((a - b) / 2 - 0.1) * (fit == "center") for a, b in zip(size, (rows, columns), strict=True))
    x = x.flip(0) if reverse else x
    if columns == 1 and "antialias" in mode:  # torch gets one column wrong
        x = F.interpolate(x[None].mT, (columns, rows), **MODES[mode])[0].mT
    else:
        x = F.interpolate(x[None], (rows, columns), **MODES[mode])[0]
    mean, std, fill = (torch.tensor(each[:channels]).view(-1, 1, 1) for each in (MEAN, STD, FILL))
    result = fill.float().repeat(1, *size)
    result[:, top : top + rows, left : left + columns] = (x - mean) / std
    return result


@given(
    shapes=st.lists(st.tuples(sides, sides), min_size=1, max_size=3),
    size=st.tuples(sides, sides),
    channels=st.sampled_from([3, 3, 1, 2, 4]),
    dtypes=st.tuples(
        st.sampled_from([torch.uint8, torch.uint8, torch.float32, torch.float16]),
        st.sampled_from([torch.float32, torch.float16]),
    ),
    mode=st.sampled_from(list(MODES)),
    fit=st.sampled_from(["stretch", "top_left", "center"]),
    flags=st.tuples(st.booleans(), st.booleans()),
    layout=layouts,
    seed=seeds,
)
def test_generated_cases(device, shapes, size, channels, dtypes, mode, fit, flags, layout, seed):
    reverse, uploads = flags
    made = (random_values((1, channels, *shape), dtypes[0], seed + i) for i, shape in enumerate(shapes))
    images, hosts = zip(*(laid_out(x, layout, "cpu" if uploads else device) for x in made), strict=True)
    options = {"mode": mode, "fit": fit, "fill": FILL[:channels], "reverse_channels": reverse, "dtype": dtypes[1]}
    batch, _ = dml.preprocess(images, size, MEAN[:channels], STD[:channels], **options, device=device)
    assert (batch.device, batch.is_contiguous()) == (device, True)
    assert_rounded(batch, torch.stack([by_torch(x[0], size, mode, fit, reverse) for x in hosts]), dtypes[1], 3e-4)


@pytest.mark.parametrize("mode", ["linear", "linear-antialias"])
def test_a_cameras_frames(our_device, mode):
    frames = random_values((2, 540, 1500, 3), torch.uint8, 0).permute(0, 3, 1, 2)
    options = {"mode": mode, "fit": "center", "fill": FILL[:3], "reverse_channels": True, "device": our_device}
    batch, _ = dml.preprocess([frames, frames[0, :, 7:, 100:333]], (300, 320), MEAN[:3], STD[:3], **options)
    expected = [by_torch(x, (300, 320), mode, "center", True) for x in (*frames, frames[0, :, 7:, 100:333])]
    assert_rounded(batch, torch.stack(expected), torch.float32, 1e-3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(30, 20), (45, 12), (18, 60), (10, 15)])
def test_whole_ratios(our_device, mode, size):
    frame = random_values((90, 60, 3), torch.uint8, 0).permute(2, 0, 1)
    batch, _ = dml.preprocess(frame, size, MEAN[:3], STD[:3], mode=mode, device=our_device)
    assert_rounded(batch[0], by_torch(frame, size, mode, "stretch"), torch.float32, 1e-4)


@pytest.mark.filterwarnings("ignore:.*needs torch's own operators")
def test_many_channels_on_directml_warn(directml):
    image = random_values((5, 9, 7), torch.uint8, 0)
    with pytest.warns(RuntimeWarning, match="preprocess is built from other operators.*four channels"):
        batch, _ = dml.preprocess(image, 12, MEAN, STD, fit="center", fill=FILL, device=directml)
    assert_rounded(batch[0], by_torch(image, (12, 12), "linear", "center"), torch.float32, 1e-4)


@pytest.mark.filterwarnings("ignore:.*needs torch's own operators")
def test_gradients(device):
    image = random_values((3, 9, 14), torch.float32, 0)
    leaves, weights = [x.clone().requires_grad_() for x in (image.to(device), image)], torch.rand(3, 11, 12)
    batch, _ = dml.preprocess(leaves[0], (11, 12), MEAN[:3], STD[:3], fit="center", fill=FILL[:3])
    batch.backward(weights[None].to(device))
    by_torch(leaves[1], (11, 12), "linear", "center").backward(weights)
    torch.testing.assert_close(leaves[0].grad.cpu(), leaves[1].grad)


@pytest.mark.filterwarnings("ignore:.*needs torch's own operators")
def test_values_as_users_bring_them(device):
    image = random_values((3, 5, 7), torch.uint8, 0).to(device)
    expected = dml.preprocess(image, (6, 6), [1.0, 2.0, 3.0], [2.0] * 3)[0].cpu()
    for mean in (1, 2, 3), torch.tensor([1, 2, 3]).numpy(), torch.tensor([1.0, 2, 3]).view(3, 1, 1).to(device):
        torch.testing.assert_close(dml.preprocess((image,), torch.Size([6, 6]), mean, 2)[0].cpu(), expected)


@given(
    shape=st.tuples(st.integers(1, 3000), st.integers(1, 3000)), fit=st.sampled_from(["stretch", "top_left", "center"])
)
def test_the_placement_finds_the_image_in_the_batch(shape, fit):
    batch, placement = dml.preprocess([torch.ones(1, 2, 2), torch.ones(1).expand(1, *shape)], (60, 91), fit=fit)
    covered = batch[1, 0].nonzero().flip(1)
    box = torch.cat([covered.amin(0), covered.amax(0) + 1])
    assert placement.size[1].tolist() == (box[2:] - box[:2]).flip(0).tolist()
    whole = torch.tensor([0.0, 0, shape[1], shape[0]])
    torch.testing.assert_close(placement.restore(box, 1), whole)
    torch.testing.assert_close(placement.restore(box.half().view(1, 2, 2), -1), whole.view(1, 2, 2))


@pytest.mark.parametrize("mode", ["linear", "linear-antialias"])
def test_it_uploads_only_the_bytes_and_never_waits(directml, counters, mode):
    frames = [random_values((*shape, 3), torch.uint8, 0).permute(2, 0, 1) for shape in [(200, 300), (120, 90)]]
    cost = counters(lambda: dml.preprocess(frames, 64, MEAN[:3], STD[:3], mode=mode, fit="center", device=directml))
    assert (cost["waits"], cost["uploaded"]) == (0, sum(each.nbytes for each in frames))
    assert cost["dispatches"] <= 2 * (1 + ("antialias" in mode))


RGB = torch.zeros(3, 8, 9)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (([], 4), {}, "images is an empty list"),
        (([RGB, RGB[:1]], 4), {}, r"images\[1\] has 1 channel\(s\), but images\[0\] has 3"),
        (([RGB, RGB.permute(1, 2, 0)], 4), {}, r"needs .permute\(2, 0, 1\)"),
        ((RGB.permute(1, 2, 0), 4, [1, 2, 3]), {}, r"mean has 3 values.*needs .permute"),
        ((RGB.numpy(), 4), {}, "images must be a tensor, not ndarray"),
        ((RGB[0], 4), {}, r"images must be \[C, H, W\]"),
        (([RGB, RGB[:, :0]], 4), {}, r"images\[1\] must be .* not \[3, 0, 9\]"),
        ((RGB.long(), 4), {}, "images.*int64"),
        ((RGB, (4, 0)), {}, "each side of size must be 1"),
        ((RGB, 4.5), {}, "size must be an int or"),
        ((RGB, 4, 0, [1, 0, 1]), {}, "std cannot hold a zero"),
        ((RGB, 4), {"fit": "crop"}, "fit must be one of"),
        ((RGB, 4), {"mode": "bilinear"}, "mode must be one of"),
        ((RGB, 4), {"dtype": torch.uint8}, "dtype must be one of"),
        ((RGB, 4), {"fill": [1, 2]}, "fill has 2 values"),
    ],
)
def test_bad_input_is_named(args, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dml.preprocess(*args, **options)


def test_restore_names_bad_input():
    placement = dml.preprocess(RGB, 4)[1]
    with pytest.raises(IndexError, match="index is 1, but the batch has 1"):
        placement.restore(torch.zeros(4), 1)
    with pytest.raises(ValueError, match=r"boxes must be .*\[2, 5\]"):
        placement.restore(torch.zeros(2, 5), 0)

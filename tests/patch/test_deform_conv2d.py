"""torchvision's deform_conv2d under patch(), against its own CPU kernel."""

import math
import sys
from functools import partial

import pytest
import torch
import torchvision
from deformable import SOME, assert_all_near, both_laid_out, on_threads, positions, with_gradients
from hypothesis import given
from hypothesis import strategies as st
from support import float_dtypes, layouts, random_values, scratch_megabytes, seeds, wide

import torch_dml_ops as dml

PLAIN = (3, 1, 1, 1)  # kernel, stride, padding, dilation


def convolve(x, offset, weight, bias, mask=None, *, sides=(PLAIN, PLAIN)):
    _, *options = zip(*sides, strict=True)
    return torchvision.ops.deform_conv2d(x, offset, weight, bias, *options, mask=mask)


def inputs(shape=(2, 6, 5, 7), outputs=4, groups=(2, 3), sides=(PLAIN, PLAIN), dtype=torch.float32, seed=0, wild=False):
    """Input, offset, weight, bias and mask, for (groups, offset groups)."""
    size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, (k, s, p, d) in zip(shape[2:], sides, strict=True)]
    kernel = sides[0][0], sides[1][0]
    places = groups[1] * math.prod(kernel)
    offset = positions((shape[0], 2 * places, *size), 1.5, 1, dtype, seed, wild)
    offset = offset.nan_to_num(1e4, math.inf, -math.inf)  # for a NaN, torchvision's kernel reads outside the tensor
    shapes = shape, (outputs, shape[1] // groups[0], *kernel), (outputs,), (shape[0], places, *size)
    x, *others = (random_values(each, dtype, seed + 3 + i) for i, each in enumerate(shapes))
    return [x, offset, *others]


def check(tensors, device, sides=(PLAIN, PLAIN), layout="contiguous"):
    dtype, call = tensors[0].dtype, partial(convolve, sides=sides)
    grad = random_values((len(tensors[0]), len(tensors[2]), *tensors[1].shape[2:]), dtype, 9)
    with dml.patch():
        (*strided, strided_grad), (*plain, grad) = both_laid_out([*tensors, grad], layout, device)
        actual = with_gradients(call, strided, lambda _: strided_grad)
    assert_all_near(actual, with_gradients(call, map(wide, plain), grad.type_as), [dtype] * len(actual))
    assert actual[0].is_contiguous()


side = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 2), st.integers(1, 2))


@SOME
@given(
    st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 5, 16, 37]), st.integers(0, 8), st.integers(0, 8)),
    st.integers(1, 9),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.tuples(side, side),
    st.tuples(st.booleans(), st.booleans()),
    layouts,
    st.integers(1, 3),
    seeds,
    st.data(),
)
def test_matches_torchvision(our_device, sizes, outputs, groups, sides, switches, layout, threads, seed, data):
    (masked, wild), dtype = switches, data.draw(st.sampled_from(float_dtypes(our_device)))
    size = [max(d * (k - 1) + 1 - 2 * p, 1) + more for (k, _, p, d), more in zip(sides, sizes[2:], strict=True)]
    shape = sizes[0], sizes[1] * math.lcm(*groups), *size
    tensors = inputs(shape, outputs * groups[0], groups, sides, dtype, seed, wild)
    with on_threads(threads):
        check(tensors[: 4 + masked], our_device, sides, layout)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("groups", [(1, 1), (1, 3), (3, 2), (96, 1), (6, 96)], ids=str)
@pytest.mark.parametrize("slab_bytes", [100, 3000, 20_000])
def test_slabs_and_tiles_on_the_cpu(monkeypatch, slab_bytes, groups, layout):
    monkeypatch.setattr(sys.modules["torch_dml_ops._cpu.deform_conv2d"], "_SLAB_BYTES", slab_bytes)
    monkeypatch.setattr(sys.modules["torch_dml_ops._cpu.deform_conv2d"], "_TILE_BYTES", 3 * slab_bytes)
    with on_threads(2):
        check(inputs((3, 96, 5, 6), 2 * groups[0], groups), "cpu", layout=layout)


@pytest.mark.parametrize("ordered", [False, True])
def test_tiles_on_directml(request, directml, monkeypatch, ordered):
    if ordered:
        request.getfixturevalue("deterministic")
    monkeypatch.setattr(sys.modules["torch_dml_ops._directml.operators.deform_conv2d"], "_TILE_BYTES", 5000)
    check(inputs(), directml)


def test_offsets_of_zero_which_is_how_training_starts(our_device):
    x, offset, *others = inputs()
    check([x, torch.zeros_like(offset), *others], our_device)


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]], ids=["y", "x", "both"])
def test_a_nan_offset_spoils_only_its_own_pixel(our_device, axes):
    x, offset, *others = inputs()
    offset[1, 8:10, 2, 3] = 0  # the kernel's centre
    far, spoiled = offset.clone(), offset.clone()
    far[1, 8:10, 2, 3], spoiled[1, [8 + axis for axis in axes], 2, 3] = 1e4, math.nan
    expected = with_gradients(convolve, [x, far, *others], torch.ones_like)
    expected[0][1, :2, 2, 3] = math.nan  # the first group of weights
    with dml.patch():
        actual = with_gradients(convolve, [each.to(our_device) for each in (x, spoiled, *others)], torch.ones_like)
    assert_all_near(actual[:2], expected[:2], [torch.float32] * 2)


def test_a_kernel_that_overhangs_by_less_than_a_stride(our_device):
    sides = (3, 2, 0, 1), PLAIN
    x, *others = inputs((2, 6, 3, 7), sides=sides)
    check([x[:, :, :2], *others], our_device, sides)


def test_no_images(our_device):
    check(inputs((0, 6, 5, 7)), our_device)


def test_the_module_without_a_bias_and_under_autocast():
    module, (x, offset, *_) = torchvision.ops.DeformConv2d(6, 4, 3, padding=1, bias=False), inputs()
    expected = with_gradients(module, [x, offset], torch.ones_like)
    with dml.patch(), torch.autocast("cpu"), torch.profiler.profile() as profile:
        actual = with_gradients(module, [x, offset], torch.ones_like)
    assert_all_near(actual, expected, [torch.float32] * 3)
    assert "aten::baddbmm" in {event.name for event in profile.events()}  # torchvision's kernel has none


def test_the_result_can_be_changed_in_place(our_device):
    def call(*tensors):
        return convolve(*tensors).relu_()

    with dml.patch():
        actual = with_gradients(call, [each.to(our_device) for each in inputs()], torch.ones_like)
    assert_all_near(actual, with_gradients(call, inputs(), torch.ones_like), [torch.float32] * 6)


def test_the_cpus_gradients_repeat():
    with dml.patch(), on_threads(3):
        first, second = (with_gradients(convolve, inputs((1, 48, 20, 20)), torch.sin) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nothing_is_read_back(directml, counters, dtype):
    leaves = [each.to(directml).requires_grad_() for each in inputs(dtype=dtype)]
    grad = torch.ones(2, 4, 5, 7, dtype=dtype).to(directml)
    with dml.patch():
        assert counters(lambda: torch.autograd.grad(convolve(*leaves), leaves, grad))["read_back"] == 0


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[0], "input must have 4 dimensions"),
        (0, lambda x: x.long(), "input must have one of the dtypes"),
        (0, lambda x: x[:, :4], "weight has shape .* 4 channels in 2 groups"),
        (1, lambda x: x[:3], "weight has shape"),
        (1, lambda x: x.half(), "weight is torch.float16"),
        (1, lambda x: x.repeat(1, 1, 3, 1), "weight spans 9 cells, but input has only 7"),
        (2, lambda x: x[:1], r"offset must have shape \[2, 54, 5, 7\]"),
        (2, lambda x: x[..., :6], "offset must have shape"),
        (3, lambda x: x[:, :9], r"mask must have shape \[2, 27, 5, 7\]"),
        (4, lambda x: x[:3], "bias must have 4 elements"),
        (5, lambda _: 0, "stride must be 1 to"),
        (8, lambda _: -1, "padding must be 0 to"),
        (9, lambda _: 2**40, "dilation must be 1 to"),
        (11, lambda _: 0, "in 0 groups"),
        (12, lambda _: 4, "offset has 4 groups"),
    ],
)
def test_an_error_names_the_argument(our_device, place, change, message):
    x, offset, weight, bias, mask = inputs()
    args = [x, weight, offset, mask, bias, 1, 1, 1, 1, 1, 1, 2, 3, True]
    args[place] = change(args[place])
    args = [each.to(our_device) if torch.is_tensor(each) else each for each in args]
    with dml.patch():
        with pytest.raises(RuntimeError, match=message):
            torch.ops.torchvision.deform_conv2d(*args)
        with pytest.raises(RuntimeError, match=message):
            torch.ops.torchvision._deform_conv2d_backward(torch.ones(2, 4, 5, 7).to(our_device), *args)


def test_a_gradient_of_another_shape_is_named():
    x, offset, weight, bias, mask = inputs()
    with dml.patch(), pytest.raises(RuntimeError, match=r"grad must have shape \[2, 4, 5, 7\]"):
        torch.ops.torchvision._deform_conv2d_backward(x, x, weight, offset, mask, bias, *[1] * 6, 2, 3, True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.slow
@pytest.mark.parametrize(("channels", "outputs", "side"), [(128, 4, 400), (1024, 1024, 8)])
def test_scratch_is_under_64_mb_a_thread(monkeypatch, channels, outputs, side):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # or glibc keeps some freed tiles, by chance
    shapes = (1, outputs, side, side), (1, channels, side, side), (outputs, channels, 3, 3), (1, 18, side, side)
    setup = f"dml.patch(); args = [torch.ones(shape) for shape in {(*shapes, (1, 1), (outputs,))}]"
    call = "torch.ops.torchvision._deform_conv2d_backward(*args, *[1] * 8, False)"
    assert scratch_megabytes(setup, call).peak < 64

"""torch's own resizes and adaptive pools on DirectML, under patch()."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, ramp, random_values
from torchvision.transforms import InterpolationMode, v2

import torch_dml_ops as dml

aten = torch.ops.aten
CALLS = {
    "bicubic": partial(F.interpolate, size=(17, 5), mode="bicubic"),
    "bicubic aligned": partial(F.interpolate, size=(17, 5), mode="bicubic", align_corners=True),
    "bicubic scaled": partial(F.interpolate, scale_factor=(1.05, 0.6), mode="bicubic"),
    "bilinear antialias": partial(F.interpolate, size=(4, 5), mode="bilinear", antialias=True),
    "bilinear antialias scaled": partial(F.interpolate, scale_factor=(1.7, 0.6), mode="bilinear", antialias=True),
    "bicubic antialias": partial(F.interpolate, size=(4, 19), mode="bicubic", antialias=True),
    "area": partial(F.interpolate, size=(4, 5), mode="area"),
    "pool to more cells": partial(F.adaptive_avg_pool2d, output_size=(20, None)),
    "pool one image": lambda x: F.adaptive_avg_pool2d(x.flatten(0, 1), 6),
    "pool 1d": lambda x: F.adaptive_avg_pool1d(x.flatten(0, 1), 5),
    "pool 3d": partial(F.adaptive_avg_pool3d, output_size=(2, 4, 5)),
}


def value_and_gradient(call, x, grad):
    leaf = x.detach().requires_grad_()
    output = call(leaf)
    return output.detach(), torch.autograd.grad(output, leaf, grad)[0]


def test_area_windows(patched):
    assert F.adaptive_avg_pool2d(ramp(5, patched), (1, 3)).flatten().tolist() == pytest.approx([0.5, 2, 3.5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(patched, name, dtype):
    x = torch.randn(2, 3, 9, 13).to(dtype)
    grad = torch.randn_like(CALLS[name](x.float())).to(dtype)
    actual = value_and_gradient(CALLS[name], x.to(patched), grad.to(patched))
    expected = value_and_gradient(CALLS[name], x.float(), grad.float())
    torch.testing.assert_close([each.cpu() for each in actual], [each.to(dtype) for each in expected])


@pytest.mark.parametrize("name", CALLS)
def test_nothing_leaves_the_gpu(patched, counters, name):
    x = torch.rand(2, 3, 9, 13).to(patched)
    grad = CALLS[name](x)
    cost = counters(lambda: value_and_gradient(CALLS[name], x, grad))
    assert (cost["uploaded"], cost["read_back"]) == (0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "nearest-exact"])
@pytest.mark.parametrize("decoded", [False, True])
def test_torchvisions_resize(patched, counters, interpolation, dtype, decoded):
    image, resize = random_values((3, 45, 70), dtype, 0), v2.Resize(20, InterpolationMode(interpolation))
    on_device = image.permute(1, 2, 0).contiguous().to(patched).permute(2, 0, 1) if decoded else image.to(patched)
    expected = resize(image.float())
    output = resize(on_device).cpu()
    assert output.dtype == dtype
    if dtype == torch.uint8:
        assert (output - expected.clamp(0, 255)).abs().max() < 0.501
    else:
        torch.testing.assert_close(output, expected)
    cost = counters(lambda: resize(on_device))
    assert cost["read_back"] == 0
    assert cost["uploaded"] <= 256 * (dtype == torch.uint8)  # a constant of the cast back


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8, torch.float16])
def test_nearest_takes_the_dtypes_that_it_took(directml, counters, dtype):
    x = torch.randint(-128, 128, (2, 3, 5, 7)).mul(torch.randint(2, (5, 7))).to(dtype).to(directml)
    stock = F.interpolate(x, scale_factor=2).cpu()
    with dml.patch():
        assert_equal(F.interpolate(x, scale_factor=2), stock)
        assert counters(lambda: F.interpolate(x, scale_factor=2))["read_back"] == 0


def test_bilinear_of_int8_and_bool(patched):
    x = torch.tensor([[[[-128, 0, 100]]]], dtype=torch.int8)
    assert F.interpolate(x.to(patched), (1, 6), mode="bilinear").flatten().tolist() == [-128, -96, -32, 25, 75, 100]
    assert F.interpolate(x.bool().to(patched), (1, 6), mode="bilinear").flatten().tolist() == [1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("name", CALLS)
def test_float64_still_works(patched, name):
    x = torch.rand(2, 3, 9, 13, dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="no (exact )?float64"):
        torch.testing.assert_close(CALLS[name](x.to(patched)).cpu(), CALLS[name](x))


@pytest.mark.parametrize(
    ("images", "call"),
    [
        (0, partial(F.interpolate, size=3)),
        (0, CALLS["bicubic"]),
        (0, CALLS["bilinear antialias"]),
        (0, CALLS["area"]),
        (2, partial(F.adaptive_avg_pool2d, output_size=(0, 3))),
    ],
)
def test_empty_tensors(patched, images, call):
    x = torch.rand(images, 3, 9, 13)
    output, gradient = value_and_gradient(call, x.to(patched), call(x).to(patched))
    assert output.shape == call(x).shape
    assert_equal(gradient, torch.zeros_like(x))


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(
    ("overload", "arguments"),
    [
        (aten.upsample_bilinear2d.out, lambda x: ([7, 9], False)),
        (aten._upsample_bicubic2d_aa.out, lambda x: ([3, 4], False)),
        (aten.upsample_bicubic2d_backward.grad_input, lambda x: ([5, 7], [2, 3, 4, 4], True)),
        (aten.adaptive_avg_pool2d.out, lambda x: ([3, 4],)),
        (aten.adaptive_avg_pool3d.out, lambda x: ([2, 3, 4],)),
        (aten._adaptive_avg_pool2d.out, lambda x: ([3, 4],)),
        (aten._adaptive_avg_pool2d_backward.out, lambda x: (x.new_ones(2, 3, 8, 9),)),
        (aten.adaptive_avg_pool3d_backward.grad_input, lambda x: (x.new_ones(2, 4, 8, 9),)),
    ],
)
def test_out_forms(patched, overload, arguments, fits):
    x, name = torch.rand(2, 3, 5, 7), overload._schema.arguments[-1].name
    expected = overload(x, *arguments(x), **{name: torch.empty(0)})
    x, out = x.to(patched), torch.zeros(expected.shape if fits else 0).to(patched)
    assert overload(x, *arguments(x), **{name: out}) is out
    torch.testing.assert_close(out.cpu(), expected)


def test_bad_pools_are_refused(patched):
    with pytest.raises(RuntimeError, match=r"Expected 3D or 4D tensor, but got \[4, 4\]"):
        aten._adaptive_avg_pool2d(torch.rand(4, 4).to(patched), [2, 2])
    with pytest.raises(RuntimeError, match="expected dtype float for `output`"):
        aten.adaptive_avg_pool2d.out(ramp(5, patched), [1, 3], out=torch.zeros(1, 1, 1, 3).half().to(patched))

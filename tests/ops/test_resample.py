import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support import assert_equal, assert_rounded, float_dtypes, laid_out, layouts, ops, ramp, random_values, seeds, wide

import torch_dml_ops as dml

COORDINATES = ["half_pixel", "asymmetric", "align_corners"]
MODES = ["nearest", "linear", "cubic", "area", "linear-antialias", "cubic-antialias", "lanczos-antialias"]
FILTERED_IN_ATEN = {
    "cubic": "upsample_bicubic2d",
    "linear-antialias": "_upsample_bilinear2d_aa",
    "cubic-antialias": "_upsample_bicubic2d_aa",
    "lanczos-antialias": "_upsample_lanczos2d_aa",
}
# interpolate's arguments for each mode that has more than two taps.
FILTERS = {
    "cubic": {"mode": "bicubic"},
    "area": {"mode": "area"},
    "linear-antialias": {"mode": "bilinear", "antialias": True},
    "cubic-antialias": {"mode": "bicubic", "antialias": True},
}


def weight(mode, distance):
    if mode == "linear-antialias":
        return (1 - distance).clamp(min=0)
    if mode == "lanczos-antialias":
        return distance.sinc() * (distance / 3).sinc() * (distance < 3)
    a = -0.75 if mode == "cubic" else -0.5
    near, far = (a + 2) * distance**3 - (a + 3) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance < 1, near, far * (distance < 2))


def filtered_matrix(cells, samples, scale, mode, coordinates):
    basis, aligned = torch.eye(cells, dtype=torch.float64)[None, None], coordinates == "align_corners"
    if mode == "area":
        return F.adaptive_avg_pool1d(basis[0], samples)[0]
    if cells == samples and mode != "cubic":
        return basis[0, 0]
    in_torch = coordinates != "asymmetric" and (aligned or mode == "cubic" or not scale or samples <= cells * scale)
    if in_torch and hasattr(torch.ops.aten, FILTERED_IN_ATEN[mode]) and not (aligned and "lanczos" in mode):
        return getattr(torch.ops.aten, FILTERED_IN_ATEN[mode])(basis, [cells, samples], aligned, None, scale)[0, 0]

    step = (cells - 1) / max(samples - 1, 1) * (samples > 1) if aligned else 1 / (scale or samples / cells)
    position = torch.arange(samples).double() * step + (0 if coordinates == "asymmetric" else step / 2 - 0.5)
    if mode == "cubic":
        taps = torch.arange(-2, cells + 3)
        return basis[0, 0][:, taps.clamp(0, cells - 1)] @ weight(
            mode, (taps[:, None] - position.clamp(max=cells)).abs()
        )
    weights = weight(mode, (torch.arange(cells)[:, None] - position).abs() / max(step, 1))
    if not aligned:
        if (position + 0.5 - cells).abs().min() < 1e-4:  # on the very edge, rounding decides
            reject()
        weights[:, position + 0.5 > cells] = basis[0, 0, :, -1:]
    return weights / weights.sum(0)


def matrix(cells, samples, scale, mode, coordinates):
    """One axis as a [cells, samples] matrix: from torch's 1-D kernels, where torch has the rule."""
    if mode not in ("nearest", "linear"):
        return filtered_matrix(cells, samples, scale, mode, coordinates)
    basis = torch.eye(cells, dtype=torch.float64 if mode == "linear" else torch.float32)[None]
    aten, aligned = torch.ops.aten, coordinates == "align_corners"
    if mode == "linear" and cells == samples:
        return basis[0]
    if mode == "linear" and coordinates != "asymmetric":
        return aten.upsample_linear1d(basis, [samples], aligned, scale)[0]
    if mode == "linear":
        position = (torch.arange(samples).double() / (scale or samples / cells)).clamp(max=cells - 1)
        return (1 - (torch.arange(cells)[:, None] - position).abs()).clamp(min=0)
    if aligned:
        step = torch.tensor(cells - 1.0) / (samples - 1) if samples > 1 else 0.0
        return basis[0][:, (torch.arange(samples) * step + 0.5).long()].double()
    kernel = aten.upsample_nearest1d if coordinates == "asymmetric" else aten._upsample_nearest_exact1d
    return kernel(basis, [samples], scale)[0].double()


def apply(x, matrices):
    x = x.double()
    for dim, each in enumerate(matrices, -len(matrices)):
        x = (x.movedim(dim, -1) @ each).movedim(-1, dim)
    return x


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([0, 4], {"size": [4], "mode": "linear"}, [0, 1, 3, 4]),
        ([0, 4], {"size": [4], "mode": "linear", "coordinates": "align_corners"}, [0, 4 / 3, 8 / 3, 4]),
        ([0, 4], {"size": [4], "mode": "linear", "coordinates": "asymmetric"}, [0, 2, 4, 4]),
        (range(5), {"size": [3], "coordinates": "asymmetric"}, [0, 1, 3]),
        (range(5), {"size": [3]}, [0, 2, 4]),
        (range(49), {"scales": [2 / 49]}, [12]),
        ([0, 6, 12], {"scales": [1.5], "mode": "linear"}, [0, 3, 7, 11]),
        ([0, 6, 12], {"size": [4], "mode": "linear"}, [0, 3.75, 8.25, 12]),
        ([0, 2, 4, 6], {"size": [1], "mode": "linear"}, [3]),
        (range(5), {"size": [3], "mode": "area"}, [0.5, 2, 3.5]),
        (range(2), {"size": [3], "mode": "area"}, [0, 0.5, 1]),
        (range(5), {"scales": [0.7], "mode": "area", "coordinates": "align_corners"}, [0.5, 2, 3.5]),
        ([0, 7, 14, 0], {"size": [2], "mode": "linear-antialias"}, [5, 7]),
        ([0, 0, 32, 0], {"size": [2], "mode": "cubic"}, [-3, 19]),
        ([1, 2], {"scales": [1e-300], "size": [3], "mode": "cubic-antialias"}, [2, 2, 2]),
        ([1, 2], {"scales": [2], "size": [3]}, [1, 1, 2]),
        ([1, 2], {"scales": (1, 1, 1, 2), "size": (1, 1, 1, 6)}, [1, 1, 2, 2, 2, 2]),
        ([1, 2], {"scales": [1e-300], "size": [3], "coordinates": "asymmetric"}, [1, 2, 2]),
    ],
)
def test_known_values(device, values, options, expected):
    x = torch.tensor([[[list(values)]]], dtype=torch.float32).to(device)
    for output in (ops.resample(x, **options), dml.resample(x, **options), dml.Resample(**options)(x)):
        assert output.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_uint8(device):
    x = torch.tensor([[0, 255, 7]], dtype=torch.uint8).to(device)
    assert dml.resample(x, [2]).tolist() == [[0, 0, 255, 255, 7, 7]]
    assert dml.resample(x, [2], "linear").tolist() == [[0, 64, 191, 193, 69, 7]]


def test_uint8_overshoot_is_clamped(device):
    x = torch.tensor([[[[0, 0, 255, 255]]]], dtype=torch.uint8)
    exact = F.interpolate(x.float(), (1, 16), mode="bicubic")
    assert exact.min() < -10 < 265 < exact.max()
    assert_equal(dml.resample(x.to(device), None, "cubic", [16]), exact.round().clamp(0, 255).byte())


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_float16_overflows_to_infinity(device, mode):
    x = torch.tensor([[[[0, 0, 65000, 65000, 0, 0, 0, 0, math.inf, 0, 0, 0]]]]).half()
    expected = dml.resample(x.float(), [2], mode).half()
    assert expected.isinf().sum() >= 2
    output = dml.resample(x.to(device), [2], mode).cpu()
    # Beside an infinite cell, DirectML's linear descriptor gives NaN.
    torch.testing.assert_close(output.where(~output.isnan() | (mode != "linear"), math.inf), expected)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_torchs_cells(device, mode):
    pairs = [(cells, samples) for cells in range(1, 25) for samples in range(1, 25)]
    for cells, samples in [*pairs, (2, 41), (2, 47), (4, 82), (1920, 1333), (640, 1067), (3000, 2999)]:
        expected = F.interpolate(ramp(cells)[0], samples, mode=mode)
        assert_equal(dml.interpolate(ramp(cells)[0].to(device), samples, mode=mode), expected)


@st.composite
def calls(draw):
    count = draw(st.integers(1, 4))
    longest = (300, 50, 14, 7)[count - 1]
    cells = [draw(st.integers(1, longest)) for _ in range(count)]
    leading = [draw(st.sampled_from([1, 2, 3, 9])) for _ in range(draw(st.integers(0, min(2, 5 - count))))]
    form = draw(st.sampled_from(["size", "scales", "both"]))
    sizes = [draw(st.sampled_from([n, 2 * n, -(-n // 2)]) | st.integers(1, longest)) for n in cells]
    scales = [draw(st.sampled_from([1.0, 2.0, 1.5, 1.01, 3.0]) | st.floats(1.001 / n, 3)) for n in cells]
    return (*leading, *cells), None if form == "size" else scales, None if form == "scales" else sizes


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=settings().max_examples // 2 + 1)
@given(calls(), st.sampled_from(COORDINATES), layouts, seeds, st.data())
def test_generated_cases(device, mode, call, coordinates, layout, seed, data):
    shape, scales, size = call
    dtype = data.draw(st.sampled_from([*float_dtypes(device), torch.uint8]))
    on_device, x = laid_out(random_values(shape, dtype, seed), layout, device)
    cells = shape[-len(scales or size) :]
    samples = size or [math.floor(n * scale) for n, scale in zip(cells, scales, strict=True)]
    axes = zip(cells, samples, scales or [None] * len(cells), strict=True)
    matrices = [matrix(*axis, mode, coordinates) for axis in axes]
    # A position is only as exact as its float: the error grows with the axis.
    error = (1e-15 if dtype == torch.float64 else 5e-7) * (2 + sum(cells))

    leaf = on_device.detach().requires_grad_(dtype != torch.uint8)
    output = ops.resample(leaf, scales, mode, size, coordinates)
    if mode == "nearest":
        assert_equal(output.detach(), apply(x, matrices).to(dtype))
    else:
        expected = apply(x, matrices).clamp(0, 255) if dtype == torch.uint8 else apply(x, matrices)
        assert_rounded(output.detach(), expected, dtype, error * x.abs().max().item())
    if dtype != torch.uint8:
        grad_on_device, grad = laid_out(random_values(output.shape, dtype, seed + 1), data.draw(layouts), device)
        (actual,) = torch.autograd.grad(output, leaf, grad_on_device)
        transposed = [each.T for each in matrices]
        largest = max(apply(grad.abs(), [each.abs() for each in transposed]).max().item(), grad.abs().max().item())
        terms = math.prod(int(each.count_nonzero(1).max()) for each in matrices)  # each addition rounds
        error += terms * torch.finfo(wide(grad).dtype).eps / 2
        assert_rounded(actual, apply(grad, transposed), dtype, error * largest)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1, 3, 270, 480), (187, 333)),
        ((1, 3, 48, 2500), (80, 4200)),
        ((2, 70, 25, 42), (50, 84)),
        ((1, 2, 100, 9000), (7, 11)),
        ((1, 5000, 3, 3), (5, 4)),
        ((1, 3, 2, 1), (300, 500)),
        ((1, 6, 130, 211), (27, 44)),
        ((1, 2, 3000, 5), (3, 2)),
        ((1, 3, 2, 40000), (5, 40)),
    ],
)
@pytest.mark.parametrize("options", [{"mode": "bilinear"}, FILTERS["cubic-antialias"]], ids=["two taps", "many"])
def test_image_sizes(device, shape, size, layout, options):
    on_device, x = laid_out(torch.rand(shape), layout, device)
    grad_on_device, grad = laid_out(torch.rand(*shape[:2], *size), layout, device)
    leaf, reference = on_device.detach().requires_grad_(), x.double().requires_grad_()
    output, expected = dml.interpolate(leaf, size, **options), F.interpolate(reference, size, **options)
    error = 2e-7 * (sum(shape[2:]) + 100)
    assert_rounded(output.detach(), expected.detach(), torch.float32, error)
    expected.backward(grad.double())
    actual = torch.autograd.grad(output, leaf, grad_on_device)[0]
    assert_rounded(actual, reference.grad, torch.float32, error * reference.grad.max().item())


@pytest.mark.parametrize(("cells", "samples"), [(1000, 10**6), (16000, 44100), (44100, 16000), (2, 40000)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_long_axes(device, cells, samples, mode):
    x, ones = torch.rand(1, 1, cells), torch.ones(1, 1, samples)
    rule = "asymmetric" if mode == "nearest" else "half_pixel"
    leaf, reference = x.clone().to(device).requires_grad_(), x.clone().requires_grad_()
    output, expected = dml.interpolate(leaf, samples, mode=mode), F.interpolate(reference, samples, mode=mode)
    actual = output.detach().cpu(), torch.autograd.grad(output, leaf, ones.to(device))[0].cpu()
    on_cpu = dml.interpolate(x, samples, mode=mode), ops._resample_backward(ones, None, mode, [cells], rule)
    torch.testing.assert_close(actual, on_cpu, rtol=1e-4, atol=1e-4)
    in_torch = expected, torch.autograd.grad(expected, reference, ones)[0]
    torch.testing.assert_close(actual, in_torch, rtol=1e-4, atol=1e-7 * cells)  # it may round a position otherwise


@pytest.mark.parametrize(
    ("shape", "size"), [((2, 2_100_000), [1]), ((2, 2049, 2048), [1, 1]), ((70, 70, 70, 3), [1] * 4)]
)
def test_millions_of_cells_in_one_sample(device, shape, size):
    x = torch.rand(shape)
    expected = x.double().mean(list(range(-len(size), 0)), keepdim=True).float()
    torch.testing.assert_close(dml.resample(x.to(device), None, "area", size).cpu(), expected)
    total = ops._resample_backward(x.to(device), None, "nearest", size, "half_pixel").cpu()
    torch.testing.assert_close(total * expected.numel() / x.numel(), expected)


def test_one_axis_shrinks_far_and_another_grows_far(device):
    x = torch.rand(1, 100_000, 2)
    expected = x.double().mean(1, keepdim=True).float().expand(100_000, 1, 2)
    torch.testing.assert_close(dml.resample(x.to(device), None, "area", [100_000, 1, 2]).cpu(), expected)
    output = dml.resample(x.to(device), None, "area", [100_000, 1, 4])  # in one pass, 10^10 terms
    torch.testing.assert_close(output.cpu(), expected.repeat_interleave(2, 2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_an_image_does_not_depend_on_its_batch(mode, dtype):
    x = random_values((40, 2, 31, 90), dtype, 0)
    for size in ([77, 201], [9, 21]):
        parts = [dml.resample(part, None, mode, size) for part in x.split(1)]
        assert torch.equal(dml.resample(x, None, mode, size), torch.cat(parts))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("width", [13, 70, 150, 333])
@pytest.mark.parametrize("mode", MODES)
def test_a_nan_reaches_only_the_samples_that_weigh_it(device, mode, width, layout):
    x = torch.rand(1, 3, 2, 101)
    clean = dml.resample(x, None, mode, [width])
    x[0, 1, 1, [0, 40, 100]] = torch.tensor([math.nan, math.inf, math.nan])
    output = dml.resample(laid_out(x, layout, device)[0], None, mode, [width]).cpu()
    weights = matrix(101, width, None, mode, "half_pixel")
    certain = weights[[0, 40, 100]].abs().amax(0) > 1e-4
    possible = F.max_pool1d(certain[None].float(), 3, 1, 1)[0].bool()  # a window's last weight may be 0
    finite = output.isfinite()
    assert not finite[0, 1, 1, certain].any()
    assert (~finite).sum() == (~finite[0, 1, 1, possible]).sum()
    torch.testing.assert_close(output[finite], clean[finite], rtol=0, atol=3e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_nan_stays_among_its_neighbours(device, mode):
    x = torch.zeros(1, 3, 9, 40)
    x[0, 1, 4, 0] = math.nan
    leaf = torch.zeros(1, 3, 6, 27).to(device).requires_grad_()
    forward = dml.resample(x.to(device), [2, 2], mode).cpu()
    backward = torch.autograd.grad(dml.resample(leaf, None, mode, [9, 40]), leaf, x.to(device))[0].cpu()
    for result, near in ((forward, np.s_[0, 1, 7:11, :3]), (backward, np.s_[0, 1, 2:4, :2])):
        assert result[near].isnan().sum() == result.isnan().sum() > 0


@pytest.mark.parametrize(
    ("shape", "layout"), [((2, 3, 4, 5), torch.channels_last), ((2, 3, 4, 5, 6), torch.channels_last_3d)]
)
def test_channels_last_is_kept(shape, layout):
    x = torch.randn(shape).contiguous(memory_format=layout)
    for input in (x, x[..., 1:]):
        assert dml.interpolate(input, scale_factor=2).is_contiguous(memory_format=layout)


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear"}, *FILTERS.values()])
@pytest.mark.parametrize("size", [4, 20])
def test_strides_are_torchs(options, size):
    photo, batch = torch.rand(6, 7, 3).permute(2, 0, 1), torch.rand(2, 6, 7, 4).permute(0, 3, 1, 2)
    for x in (photo[None], photo.expand(2, -1, -1, -1), batch, batch[:1], batch[:, :1], batch[:, ::2], batch.mT):
        torch.testing.assert_close(
            dml.interpolate(x, size, **options), F.interpolate(x, size, **options), check_stride=True
        )


def test_empty_batch(device):
    x = torch.zeros(0, 3, 4, 4).to(device)
    assert dml.resample(x, [2, 2]).shape == dml.resample(x, [1, 1, 2, 2]).shape == (0, 3, 8, 8)


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (3, {"size": 11, "mode": "linear"}),
        (3, {"scale_factor": 1.7}),
        (4, {"size": (5, 12), "mode": "bilinear", "align_corners": True}),
        (4, {"size": torch.Size([7, 3]), "mode": "bilinear", "align_corners": False}),
        (4, {"size": [np.int64(9), 4], "mode": "nearest-exact"}),
        (4, {"scale_factor": 2}),
        (4, {"scale_factor": (1.3, 2), "mode": "bilinear"}),
        (4, {"scale_factor": 1.3, "mode": "bilinear", "recompute_scale_factor": True}),
        (5, {"scale_factor": 1.5, "mode": "trilinear"}),
        (3, {"scale_factor": 0.6, "mode": "area"}),
        (4, {"scale_factor": (0.5, 1.7), "mode": "area"}),
        (5, {"size": (3, 4, 7), "mode": "area"}),
        (4, {"scale_factor": (1.1, 0.6), "mode": "bicubic"}),
        (4, {"size": (9, 4), "mode": "bicubic", "align_corners": True}),
        (4, {"scale_factor": (1.1, 0.6), "mode": "bicubic", "antialias": True}),
        (4, {"size": (3, 4), "mode": "bilinear", "antialias": True, "align_corners": True}),
    ],
)
def test_interpolate_is_torchs(device, rank, options):
    x = torch.randn((2, 3, 7, 6, 5)[:rank])
    torch.testing.assert_close(dml.interpolate(x.to(device), **options).cpu(), F.interpolate(x, **options))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, FILTERS["area"], FILTERS["cubic-antialias"]])
def test_compile_with_a_dynamic_size(options):
    def resize(x):
        return dml.interpolate(x, x.shape[-1] * 2, **options), dml.interpolate(x, scale_factor=0.5, **options)

    torch._dynamo.reset()
    compiled = torch.compile(resize, fullgraph=True, dynamic=True, backend="aot_eager")
    # torch 2.4 cannot evaluate its guard on a fractional scale, for F.interpolate either, and compiles again.
    with torch._dynamo.config.patch(error_on_recompile=torch.__version__ >= "2.5"):
        for shape in ((2, 3, 7, 9), (2, 3, 12, 5)):
            x = torch.rand(shape).contiguous(memory_format=torch.channels_last)
            torch.testing.assert_close(compiled(x), resize(x), check_stride=True)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"), reason="this torch has no Lanczos")
def test_lanczos_is_torchs():
    x, options = torch.randn(2, 3, 19, 6), {"size": (7, 11), "mode": "lanczos", "antialias": True}
    torch.testing.assert_close(dml.interpolate(x, **options), F.interpolate(x, **options))


@pytest.mark.parametrize("scale", [np.float32(0.7), np.float64(0.7), np.float16(0.7), [np.float32(0.7)]])
@pytest.mark.parametrize("options", [{}, {"recompute_scale_factor": True}, {"mode": "area"}])
def test_scale_factors_of_other_types(scale, options):
    x = ramp(10)[0]
    assert_equal(dml.interpolate(x, None, scale, **options), F.interpolate(x, None, scale, **options))


@pytest.mark.parametrize("rank", [2, 3, 4, 5, 6])
@pytest.mark.parametrize(
    "mode", ["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area", "cubic"]
)
def test_interpolate_refuses_what_torch_refuses(rank, mode):
    x = torch.rand([3] * rank)
    for options in ({}, {"antialias": True}, {"align_corners": False}, {"align_corners": True, "antialias": True}):
        try:
            expected = F.interpolate(x, 2, mode=mode, **options)
        except (ValueError, NotImplementedError):
            with pytest.raises((ValueError, NotImplementedError), match="interpolate: "):
                dml.interpolate(x, 2, mode=mode, **options)
        else:
            torch.testing.assert_close(dml.interpolate(x, 2, mode=mode, **options), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planes", "channels_last"])
@pytest.mark.slow
def test_an_output_larger_than_the_cache(dtype, layout):
    x = torch.rand(23, 3, 31, 37).to(dtype, memory_format=layout)
    found = dml.interpolate(x, (499, 521), mode="bilinear")
    assert found.nbytes > 32 << 20
    assert_equal(found, torch.cat([dml.interpolate(image, (499, 521), mode="bilinear") for image in x.split(1)]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.filterwarnings("ignore:.*a copy of strided int64")
def test_nearest_takes_label_maps_and_masks(device, dtype, layout):
    labels = torch.randint(-(2**62), 2**62, (2, 3, 5, 7))
    x, host = laid_out(labels > 0 if dtype is torch.bool else labels.to(dtype), layout, device)
    cells = F.interpolate(torch.arange(35.0).view(1, 1, 5, 7), (11, 4), mode="nearest-exact").long()[0, 0]
    assert_equal(dml.resample(x, None, "nearest", [11, 4]), host.flatten(2)[..., cells])
    with pytest.raises(TypeError, match="input"):
        dml.resample(x, [2, 2], "linear")

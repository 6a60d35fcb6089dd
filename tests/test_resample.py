import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, assert_rounded, float_dtypes, laid_out, layouts, ops, ramp, random_values, seeds, wide

import torch_dml_ops as dml

COORDINATES = ["half_pixel", "asymmetric", "align_corners"]


def matrix(cells, samples, scale, mode, coordinates):
    """One axis as a [cells, samples] matrix: from torch's 1-D kernels, where torch has the rule."""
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


@given(calls(), st.sampled_from(["nearest", "linear"]), st.sampled_from(COORDINATES), layouts, seeds, st.data())
def test_generated_cases(device, call, mode, coordinates, layout, seed, data):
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
        assert_rounded(output.detach(), apply(x, matrices), dtype, error * x.abs().max().item())
    if dtype != torch.uint8:
        grad_on_device, grad = laid_out(random_values(output.shape, dtype, seed + 1), data.draw(layouts), device)
        (actual,) = torch.autograd.grad(output, leaf, grad_on_device)
        transposed = [each.T for each in matrices]
        largest = max(apply(grad.abs(), transposed).max().item(), grad.abs().max().item())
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
        ((1, 2, 300, 9000), (7, 11)),
        ((1, 5000, 3, 3), (5, 4)),
        ((1, 3, 2, 1), (300, 500)),
    ],
)
def test_image_sizes(device, shape, size, layout):
    on_device, x = laid_out(torch.rand(shape), layout, device)
    grad_on_device, grad = laid_out(torch.rand(*shape[:2], *size), layout, device)
    leaf, reference = on_device.detach().requires_grad_(), x.double().requires_grad_()
    output, expected = dml.interpolate(leaf, size, mode="bilinear"), F.interpolate(reference, size, mode="bilinear")
    error = 2e-7 * (sum(shape[2:]) + 100)
    assert_rounded(output.detach(), expected.detach(), torch.float32, error)
    expected.backward(grad.double())
    actual = torch.autograd.grad(output, leaf, grad_on_device)[0]
    assert_rounded(actual, reference.grad, torch.float32, error * reference.grad.max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
@pytest.mark.parametrize(
    ("size", "layout"), [((1001, 77), "contiguous"), ((15, 5003), "contiguous"), ((277, 281), "channels_last")]
)
def test_outputs_large_enough_to_bypass_the_cache(dtype, size, layout):
    x = laid_out(random_values((1, 111 if dtype == torch.uint8 else 67, 9, 31), dtype, 0), layout, "cpu")[0]
    for mode in ("nearest", "linear"):
        parts = [dml.resample(part.contiguous(), None, mode, size) for part in x.split(8, 1)]
        assert torch.equal(dml.resample(x, None, mode, size), torch.cat(parts, 1))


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
    ],
)
def test_interpolate_is_torchs(device, rank, options):
    x = torch.randn((2, 3, 7, 6, 5)[:rank])
    torch.testing.assert_close(dml.interpolate(x.to(device), **options).cpu(), F.interpolate(x, **options))


@pytest.mark.parametrize("options", [{"mode": "bicubic"}, {"mode": "area"}, {"mode": "bilinear", "antialias": True}])
def test_other_modes_go_to_torch(options):
    x = torch.randn(1, 2, 9, 9)
    assert_equal(dml.interpolate(x, 4, **options), F.interpolate(x, 4, **options))

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, assert_rounded, float_dtypes, laid_out, layouts, ops, random_values, seeds
from torchvision import transforms, tv_tensors

import torch_dml_ops as dml
from torch_dml_ops import _cpu
from torch_dml_ops._layout import scaled_output


def test_known_values(device):
    assert ops.value_scale_2d(torch.ones(1, 4, 1, 1).to(device), 2, [0, 1, 2, 3]).flatten().tolist() == [2, 3, 4, 5]
    output = ops.value_scale_2d(torch.tensor([[[0, 255]]], dtype=torch.uint8).to(device), 1 / 255, [-0.5])
    assert output.dtype == torch.float32
    assert output.flatten().tolist() == pytest.approx([-0.5, 0.5], abs=1e-7)


@given(
    shape=st.lists(st.sampled_from([1, 3]) | st.integers(1, 20), min_size=3, max_size=4),
    shared=st.tuples(st.booleans(), st.booleans()),
    form=st.sampled_from(["numbers", "cpu tensors", "device tensors"]),
    layout=layouts,
    seed=seeds,
    data=st.data(),
)
def test_generated_cases(device, shape, shared, form, layout, seed, data):
    dtype = data.draw(st.sampled_from([*float_dtypes(device), torch.uint8]))
    on_device, x = laid_out(random_values(shape, dtype, seed), layout, device)
    values = [random_values([1 if one else shape[-3]], torch.float32, seed + i) for i, one in enumerate(shared, 1)]
    reference = [each.double().clone().requires_grad_() for each in (x, *values)]
    expected = reference[0] * reference[1].view(-1, 1, 1) + reference[2].view(-1, 1, 1)

    leaves = [on_device.detach().requires_grad_(dtype != torch.uint8)]
    for each in values:
        moved = each.to(device if form == "device tensors" else "cpu")
        leaves.append(each.tolist() if form == "numbers" else moved.requires_grad_())
    output = dml.value_scale_2d(*leaves)
    error = 1e-6 * (1 + x.abs().max().item())
    assert_rounded(output.detach(), expected.detach(), torch.float32 if dtype == torch.uint8 else dtype, error)

    grad = random_values(shape, output.dtype, seed + 3)
    expected.backward(grad.double())
    for leaf, twin, terms in zip(leaves, reference, (1, x.numel(), x.numel()), strict=True):
        if getattr(leaf, "requires_grad", False):
            (actual,) = torch.autograd.grad(output, leaf, grad.to(device), retain_graph=True)
            assert_rounded(actual, twin.grad, leaf.dtype, error * terms)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("height", [101, 2001])  # the second is large enough to bypass the cache
def test_cpu_rounds_as_torch_does(layout, height):
    x, bias = torch.randn(2, 3, height, 203).contiguous(memory_format=layout), torch.randn(3)
    output = dml.value_scale_2d(x, 0.37, bias.tolist())
    assert_equal(output, x * 0.37 + bias.view(3, 1, 1))
    assert output.is_contiguous(memory_format=layout)


def test_half_results_round_to_nearest(device):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(1, 1, 256, 256)
    for scale in (1.5, 1 + 2**-11, 2**-9):  # exact in float32: ties, overflow and subnormal results
        output = dml.value_scale_2d(halves.to(device), torch.tensor(scale), torch.tensor(0.0))
        assert_equal(output, (halves.float() * scale).half())


def test_values_as_users_bring_them(device):
    x = torch.randn(2, 3, 4, 4)
    expected = x * 2 + torch.tensor([1.0, 2, 3]).view(3, 1, 1)
    bias = torch.tensor([1, 2, 3])
    scales = [2, 2.0, (2,), [2, 2, 2], np.float32(2), torch.tensor(2), torch.tensor([2.0]).to(device)]
    biases = [(1, 2, 3), np.arange(1, 4), list(bias), bias.double(), bias.view(1, 3, 1, 1).to(device), bias.half()]
    for scale in scales:
        for bias in biases:
            torch.testing.assert_close(dml.value_scale_2d(x.to(device), scale, bias).cpu(), expected)


@pytest.mark.parametrize("std", [[0.229, 0.224, 0.225], [0.5]])
def test_normalize(device, std):
    x, mean = torch.rand(2, 3, 5, 5), [0.485, 0.456, 0.406]
    expected = (x - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    for as_mean in (tuple(mean), torch.tensor(mean).view(3, 1, 1).to(device)):
        for as_std in (std, torch.tensor(std), torch.tensor(std).to(device)):
            torch.testing.assert_close(dml.normalize(x.to(device), as_mean, as_std).cpu(), expected)


def test_normalize_loses_no_digits(device):
    for mean, std in ((101325, 0.3), (torch.tensor([101325.0]).to(device), torch.tensor([0.3]).to(device))):
        assert dml.normalize(torch.full((1, 1, 1), 101325.5).to(device), mean, std).item() == pytest.approx(0.5 / 0.3)


@given(
    shape=st.lists(st.integers(1, 5), min_size=3, max_size=5),
    form=st.sampled_from([list, np.array, torch.tensor, lambda values: np.array(values).reshape(-1, 1, 1)]),
    seed=seeds,
    data=st.data(),
)
def test_normalize_is_torchvisions(device, shape, form, seed, data):
    order = data.draw(st.permutations(range(len(shape))))
    x = random_values(shape, torch.float32, seed).permute(order)
    x = x[..., ::2] if data.draw(st.booleans()) else x
    mean, std = (form(random_values([x.shape[-3]], torch.float32, seed + i).abs().add(0.1).tolist()) for i in (1, 2))
    expected, actual = transforms.functional.normalize(x, mean, std), dml.normalize(x.to(device), mean, std)
    torch.testing.assert_close(actual.cpu(), expected)
    assert device.type != "cpu" or actual.stride() == expected.stride()


@pytest.mark.parametrize("kind", [tv_tensors.Image, tv_tensors.Video])
def test_normalize_keeps_torchvisions_types(kind):
    assert type(dml.normalize(kind(torch.rand(2, 3, 4, 4)), [1, 2, 3], 2)) is kind


def test_float16_overflows_to_infinity(device):
    x = torch.tensor([[[60000, -60000, torch.inf]]], dtype=torch.float16).to(device)
    for output in (dml.value_scale_2d(x, 2), dml.value_scale_2d(x, torch.tensor(2)), dml.normalize(x, 0, 0.5)):
        assert output.flatten().tolist() == [torch.inf, -torch.inf, torch.inf]


def test_module_is_made_on_the_default_device():
    with torch.device("meta"):
        assert {each.device.type for each in dml.ValueScale2d(2, [1, 2, 3]).buffers()} == {"meta"}


def test_empty_input(device):
    assert dml.value_scale_2d(torch.zeros(0, 3, 2, 2).to(device), 2, [1, 2, 3]).shape == (0, 3, 2, 2)


@pytest.mark.parametrize("learnable", [False, True])
def test_module(device, learnable):
    module = dml.ValueScale2d(2, (1, 2, 3), learnable)
    assert {name: value.tolist() for name, value in module.state_dict().items()} == {"scale": [2], "bias": [1, 2, 3]}
    assert len(list(module.parameters())) == 2 * learnable
    assert module.to(device)(torch.ones(3, 1, 1).to(device)).flatten().tolist() == [3, 4, 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planes", "channels_last"])
@pytest.mark.parametrize("recycled", [False, True])
@pytest.mark.slow
def test_an_output_larger_than_the_cache(monkeypatch, dtype, layout, recycled):
    if recycled:  # on AMD, the kernel then bypasses the cache
        names = _cpu.value_scale_2d.__globals__
        monkeypatch.setitem(names, "scaled_output", lambda *args: scaled_output(*args).fill_(-1))
    x, bias = (torch.rand(11, 3, 499, 521) * 255).to(dtype, memory_format=layout), torch.tensor([1.0, 2, 3])
    found = dml.value_scale_2d(x, 0.5, bias)
    assert found.nbytes > 32 << 20
    assert torch.equal(found, x * 0.5 + bias.view(3, 1, 1))

"""dml::deformable_attention against its definition, which is torch's grid_sample on each level."""

import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from deformable import SOME, assert_all_near, both_laid_out, on_threads, positions, with_gradients
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, float_dtypes, layouts, ops, random_values, scratch_megabytes, seeds

import torch_dml_ops as dml
from torch_dml_ops._layout import compute_dtype

SHAPES = [(5, 7), (3, 2)]


def definition(value, shapes, locations, weights, points):
    images, _, heads, depth = value.shape
    parts = value.split([h * w for h, w in shapes], 1), locations.split(points, 3), weights.split(points, 3)
    total = 0
    for shape, cells, where, scale in zip(shapes, *parts, strict=True):
        planes = cells.permute(0, 2, 3, 1).reshape(images * heads, depth, *shape)
        samples = F.grid_sample(planes, (2 * where - 1).transpose(1, 2).flatten(0, 1), align_corners=False)
        total = total + (samples.unflatten(0, (images, heads)).permute(0, 3, 1, 4, 2) * scale[..., None]).sum(3)
    return total.flatten(2)


def inputs(shapes=SHAPES, points=4, sizes=(2, 6, 2, 3), dtype=torch.float32, seed=0, wild=False):
    """For all levels' points together, and (images, queries, heads, depth)."""
    images, queries, heads, depth = sizes
    value = random_values((images, sum(h * w for h, w in shapes), heads, depth), dtype, seed)
    locations = positions((images, queries, heads, points, 2), 0.4, 1 / 16, dtype, seed, wild) + 0.5
    return value, locations, random_values(locations.shape[:4], dtype, seed + 3)


def by_level(locations, weights):
    return locations.unflatten(3, (2, -1)), weights.unflatten(3, (2, -1))


def bound(function, shapes, points):
    return lambda value, locations, weights: function(value, shapes, locations, weights, points)


def check(tensors, shapes, points, device, layout="contiguous"):
    dtype = tensors[0].dtype
    grad = random_values((*tensors[2].shape[:2], math.prod(tensors[0].shape[2:])), dtype, 9)
    (*strided, strided_grad), (*plain, grad) = both_laid_out([*tensors, grad], layout, device)
    actual = with_gradients(bound(dml.deformable_attention, shapes, points), strided, lambda _: strided_grad)
    wide = [each.to(compute_dtype(dtype)) for each in plain]
    expected = with_gradients(bound(definition, shapes, points), wide, grad.type_as)
    assert_all_near(actual, expected, [dtype, *(each.dtype for each in tensors)])
    assert actual[0].is_contiguous()


@SOME
@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12), st.integers(1, 5)), min_size=1, max_size=4),
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 3), st.sampled_from([1, 2, 5, 8, 16, 31, 32, 70])),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    layouts,
    st.integers(1, 3),
    seeds,
    st.data(),
)
def test_matches_the_definition(device, levels, sizes, switches, layout, threads, seed, data):
    (wild, poisoned, mixed), dtype = switches, data.draw(st.sampled_from(float_dtypes(device)))
    shapes, points = [level[:2] for level in levels], [level[2] for level in levels]
    value, locations, weights = inputs(shapes, sum(points), sizes, dtype, seed, wild)
    if poisoned:
        value[value > 3], value[:, 0, :, ::2], weights[weights < -3] = math.inf, math.nan, math.nan
    if mixed and dtype != torch.float64:  # as under autocast
        locations = locations.float()
    with on_threads(threads):
        check((value, locations, weights), shapes, points, device, layout)


@pytest.mark.parametrize(
    ("shapes", "points", "sizes"),
    [
        pytest.param([(20, 30), (9, 9)], [4, 4], (2, 700, 3, 32), id="several jobs on a packed head"),
        pytest.param([(70, 90)], [3], (2, 30, 4, 24), id="few queries on a large map"),
        pytest.param([(4, 5), (2, 3), (6, 1)], [100, 130, 61], (2, 3, 2, 9), id="more points than a block"),
        pytest.param([(4, 5), (2, 3), (6, 1)], [0, 3, 0], (2, 3, 2, 9), id="levels without points"),
    ],
)
def test_paths(our_device, shapes, points, sizes):
    with on_threads(2):
        check(inputs(shapes, sum(points), sizes), shapes, points, our_device)


def test_the_cpus_results_are_the_same_on_any_number_of_threads():
    tensors, results = inputs(sizes=(2, 3000, 3, 16)), []
    for count in (1, 2, 5):
        with on_threads(count):
            results.append(with_gradients(bound(dml.deformable_attention, SHAPES, [2, 2]), tensors, torch.sin))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_the_ordered_backward(directml, deterministic, monkeypatch):
    monkeypatch.setattr("torch_dml_ops._directml.operators.sampling._ADDS_PER_DISPATCH", 500)
    tensors = inputs(sizes=(2, 100, 2, 3))
    check(tensors, SHAPES, [1, 3], directml)
    value, *others = (each.to(directml) for each in tensors)
    args = torch.randn(2, 100, 6).to(directml), value, [5, 7, 3, 2], *others, [1, 3]
    assert_equal(ops._deformable_attention_backward(*args)[0], ops._deformable_attention_backward(*args)[0].cpu())


@pytest.mark.parametrize("sizes", [(0, 3, 2, 4), (2, 0, 2, 4), (2, 3, 0, 4), (2, 3, 2, 0), (2, 3, 2, 4)])
def test_nothing_to_sample(device, sizes):
    points = [0, 0] if all(sizes) else [2, 2]
    tensors = [each.to(device) for each in inputs(points=sum(points), sizes=sizes)]
    call = bound(dml.deformable_attention, SHAPES, points)
    output, *grads = with_gradients(call, tensors, lambda output: torch.ones(output.shape).to(device))
    assert_equal(output, torch.zeros(*sizes[:2], sizes[2] * sizes[3]))
    torch.testing.assert_close(grads, [torch.zeros(each.shape) for each in tensors])


@pytest.mark.parametrize(
    "shapes",
    [SHAPES, ((5, 7), (3, 2)), [[5, 7], [3, 2]], np.array(SHAPES), torch.tensor(SHAPES), list(torch.tensor(SHAPES))],
    ids=["list", "tuple", "lists", "array", "tensor", "rows of a tensor"],
)
def test_every_form_of_the_arguments(our_device, shapes):
    tensors = inputs()
    expected = with_gradients(bound(definition, SHAPES, [2, 2]), tensors, torch.ones_like)
    shapes = shapes.to(our_device) if torch.is_tensor(shapes) else shapes
    for call in (
        lambda v, *rest: dml.deformable_attention(v, shapes, *by_level(*rest)),
        lambda v, *rest: dml.deformable_attention(v, shapes, *rest, (2, 2)),
    ):
        actual = with_gradients(call, [each.to(our_device) for each in tensors], torch.ones_like)
        assert_all_near(actual, expected, [torch.float32] * 4)


@pytest.mark.parametrize("layout", ["contiguous", "points first", "heads first", "sliced", "expanded"])
def test_strided_locations_with_six_axes(our_device, layout):
    value, *others = inputs()
    locations, weights = by_level(*others)
    base, view = {
        "contiguous": (locations, lambda x: x),
        "points first": (locations.transpose(3, 4), lambda x: x.transpose(3, 4)),
        "heads first": (locations.transpose(1, 2), lambda x: x.transpose(1, 2)),
        "sliced": (locations.repeat(1, 1, 1, 1, 2, 1), lambda x: x[:, :, :, :, :2]),
        "expanded": (locations[:, :, :, :1], lambda x: x.expand(locations.shape)),
    }[layout]
    expected = dml.deformable_attention(value, SHAPES, view(base).contiguous(), weights)
    strided = view(base.contiguous().view(-1).to(our_device).view(base.shape))
    actual = dml.deformable_attention(value.to(our_device), SHAPES, strided, weights.to(our_device))
    torch.testing.assert_close(actual.cpu(), expected)


def test_the_result_can_be_changed_in_place(device):
    value, *others = (each.to(device).requires_grad_() for each in inputs(sizes=(2, 1, 2, 3)))
    dml.deformable_attention(value, SHAPES, *others, [2, 2]).mul_(0).sum().backward()
    assert_equal(value.grad.abs(), torch.zeros(value.shape))


def test_the_derivatives_of_all_three_gradients():
    value, _, weights = inputs(points=3, sizes=(2, 2, 1, 2), dtype=torch.float64)
    locations, grad = torch.rand(2, 2, 1, 3, 2).double() * 1.2 - 0.1, torch.randn(2, 2, 2).double()

    def gradients(grad, value, *others):
        return ops._deformable_attention_backward(grad, value, [5, 7, 3, 2], *others, [1, 2])

    leaves = [each.requires_grad_() for each in (grad, value, locations, weights)]
    assert torch.autograd.gradcheck(gradients, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(gradients, leaves, fast_mode=True)


def test_second_derivatives_on_directml(directml):
    def derivatives(device):
        leaves = [each.to(device).requires_grad_() for each in inputs()]
        output = dml.deformable_attention(leaves[0], SHAPES, *leaves[1:], [1, 3])
        first = torch.autograd.grad(output, leaves, output, create_graph=True)
        return [each.cpu() for each in torch.autograd.grad(first, leaves, [leaf.detach() for leaf in leaves])]

    assert_all_near(derivatives(directml), derivatives("cpu"), [torch.float32] * 3)


def test_float64_goes_through_the_cpu_with_a_warning(directml):
    value, locations, weights = inputs()
    with pytest.warns(RuntimeWarning, match="deformable_attention goes through the CPU.*no float64"):
        output = dml.deformable_attention(
            value.to(directml), SHAPES, locations.double().to(directml), weights.to(directml), [2, 2]
        )
    assert_equal(output, dml.deformable_attention(value, SHAPES, locations, weights, [2, 2]))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("value", lambda x: x[0], ValueError, "value must have shape"),
        ("value", lambda x: x[:, 1:], ValueError, "spatial_shapes covers 41 cells, but value has 40"),
        ("value", lambda x: x[:1], ValueError, r"sampling_locations has shape .*\[1, queries, 2, 4, 2\]"),
        ("value", lambda x: x[:, :, :1], ValueError, "sampling_locations has shape"),
        ("value", lambda x: x.long(), TypeError, "value must have one of the dtypes"),
        ("spatial_shapes", lambda _: [(-5, -7), (3, 2)], ValueError, "spatial_shapes needs a height and a width"),
        ("spatial_shapes", lambda _: [(2**32, 2**32), (41, 1)], ValueError, "spatial_shapes needs a height"),
        ("spatial_shapes", lambda _: [5, 7, 3, 2], ValueError, "spatial_shapes must hold"),
        ("spatial_shapes", lambda _: [(5, 7, 1), (3, 2, 1)], ValueError, "spatial_shapes must hold"),
        ("spatial_shapes", lambda _: [(41, 1)], ValueError, "the 1 levels of spatial_shapes"),
        ("spatial_shapes", lambda x: torch.tensor(x).float(), ValueError, "spatial_shapes must be a tensor of int"),
        ("spatial_shapes", lambda x: torch.tensor(x).flatten(), ValueError, "spatial_shapes must be a tensor of int"),
        ("sampling_locations", lambda x: x[..., :1], ValueError, "sampling_locations has shape"),
        ("sampling_locations", lambda x: x.flatten(3, 4), ValueError, "without num_points, sampling_locations"),
        ("sampling_locations", lambda x: x.int(), TypeError, "sampling_locations must have one of the dtypes"),
        ("attention_weights", lambda x: x[:, 1:], ValueError, "attention_weights must have shape"),
        ("attention_weights", lambda x: x.to("meta"), ValueError, "attention_weights is on meta"),
        ("num_points", lambda _: [4], ValueError, "num_points needs a count for each of 2 levels"),
        ("num_points", lambda _: [5, -1], ValueError, "num_points needs a count"),
        ("num_points", lambda _: [2, 2], ValueError, "sampling_locations has shape"),
    ],
)
def test_an_error_names_the_argument(name, change, error, message):
    value, *others = inputs()
    names = "value", "spatial_shapes", "sampling_locations", "attention_weights", "num_points"
    args = dict(zip(names, (value, SHAPES, *by_level(*others), None), strict=True))
    with pytest.raises(error, match=message):
        dml.deformable_attention(**args | {name: change(args[name])})


def test_the_raw_operators_check_too():
    value, locations, weights = inputs()
    with pytest.raises(ValueError, match="attention_weights must have shape"):
        ops.deformable_attention(value, [5, 7, 3, 2], locations, weights[..., 1:], [2, 2])
    with pytest.raises(ValueError, match=r"grad must have shape \[2, 6, 6\]"):
        ops._deformable_attention_backward(torch.ones(2, 6, 5), value, [5, 7, 3, 2], locations, weights, [2, 2])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.slow
@pytest.mark.parametrize("side", [440, 700], ids=["the largest packed head", "a larger one"])
def test_scratch_is_under_64_mb_a_thread(side):
    setup = f"v, at = torch.ones(1, {side}**2, 2, 32), torch.rand(1, {side}**2, 2, 2, 2); w = at[..., 0].clone()"
    call = f"torch.ops.dml._deformable_attention_backward(v.flatten(2), v, [{side}] * 2, at, w, [2])"
    assert scratch_megabytes(setup, call).peak < 64

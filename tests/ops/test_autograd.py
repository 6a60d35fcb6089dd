"""First and second derivatives, forward mode, and autocast."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import DIFFERENTIABLE, assert_equal, for_each
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import jacfwd, jacrev

import torch_dml_ops as dml

ROIS = torch.tensor([[0, 0, 0, 4, 3], [1, 1, 1, 9, 9], [0, 1, 0, 2, 2.0]])


def as_function(sample, dtype):
    """The sample as a function of all that has a derivative, and those arguments."""
    return sample, [each.to(dtype, copy=True) for each in sample.leaves(sample.input)]


@for_each(DIFFERENTIABLE)
def test_gradcheck(sample):
    call, values = as_function(sample, torch.float64)
    leaves = [(each + torch.rand_like(each) / 99).requires_grad_() for each in values]  # without ties
    assert gradcheck(call, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("shapes", [[(3,), (3, 1, 1)], [(), (1,)], [(1, 3, 1, 1), (3,)]])
@pytest.mark.parametrize("call", [dml.value_scale_2d, dml.normalize])
def test_gradcheck_of_per_channel_forms(call, shapes):
    leaves = [(torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_() for shape in [(2, 3, 2, 2), *shapes]]
    assert gradcheck(call, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, leaves, check_fwd_over_rev=True)


@for_each(DIFFERENTIABLE)
def test_second_derivatives_in_all_four_orders(sample):
    call, values = as_function(sample, torch.float64)

    def f(s):
        return call(*(each * s ** (2 + i) + 0.1 * s for i, each in enumerate(values))).sin().sum()

    s, step = torch.tensor(1.1, dtype=torch.float64), 1e-4
    expected = (f(s + step) - 2 * f(s) + f(s - step)) / step**2
    for outer, inner in itertools.product((jacfwd, jacrev), repeat=2):
        torch.testing.assert_close(outer(inner(f))(s), expected, rtol=1e-4, atol=1e-4)


def test_nested_forward_mode():
    def cube(s):
        return dml.value_scale_2d((s * s).view(1, 1, 1), s).sum()

    assert jacfwd(jacfwd(cube))(torch.tensor(2.0)) == 12
    assert jacfwd(jacfwd(jacfwd(cube)))(torch.tensor(2.0)) == 6


@for_each(DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_two_derivatives_match_the_cpus(directml, sample, dtype):
    call, values = as_function(sample, dtype)

    def derivatives(leaves):
        output = call(*leaves)
        grad = output.detach().clone().requires_grad_()
        grads = torch.autograd.grad(output, leaves, grad, create_graph=True, allow_unused=True)
        first, steps = zip(*(pair for pair in zip(grads, leaves, strict=True) if pair[0] is not None), strict=True)
        (second,) = torch.autograd.grad(first, grad, [step.detach() for step in steps])
        return [each.detach().cpu() for each in (*first, second)]

    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(
        derivatives([each.to(directml).requires_grad_() for each in values]),
        derivatives([each.requires_grad_() for each in values]),
        rtol=tolerance,
        atol=tolerance,
    )


@pytest.mark.parametrize(
    ("call", "needs", "kept"),
    [
        (dml.value_scale_2d, [0], [1]),
        (dml.value_scale_2d, [1], [0]),
        (dml.value_scale_2d, [2], []),
        (dml.normalize, [0, 1], [2]),
    ],
)
def test_only_what_the_backward_reads_is_kept(call, needs, kept):
    args = [torch.rand(shape).add(1).requires_grad_(i in needs) for i, shape in enumerate([(3, 2, 2), (3,), (3,)])]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        call(*args)
    assert saved == [args[i].data_ptr() for i in kept]


def test_tangent_without_grad_mode():
    x, tangent = torch.randn(2, 1, 2, 3, 4)
    with torch.no_grad(), forward_ad.dual_level():
        output = dml.resample(forward_ad.make_dual(x, tangent), [2, 2], "linear")
        assert_equal(forward_ad.unpack_dual(output).tangent, dml.resample(tangent, [2, 2], "linear"))


def test_boxes_get_no_gradient():
    x, rois = torch.randn(2, 3, 4, 5, requires_grad=True), ROIS.clone().requires_grad_()
    (dml.roi_pool(x, rois, 2) + dml.roi_align(x, rois, 2)).sum().backward()
    assert rois.grad is None


def test_inference_computes_no_indices():
    def called(x):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dml.roi_pool(x, ROIS, 2)
        return {event.name for event in profile.events()}

    x = torch.randn(2, 3, 4, 5)
    assert not {"dml::roi_pool_with_indices", "aten::empty_like"} & called(x)
    assert {"dml::roi_pool_with_indices", "aten::empty_like"} <= called(x.requires_grad_())


def test_half_sums_are_float32(our_device):
    x = torch.zeros(1, 1, 1, 1, dtype=torch.float16).to(our_device).requires_grad_()
    for output in (dml.resample(x, [100, 100], "linear"), dml.roi_pool(x, torch.zeros(10_000, 5), 1)):
        assert torch.autograd.grad(output, x, torch.ones_like(output))[0].item() == 10_000  # float16 stalls at 2048


COUNTERPARTS = [
    (
        lambda x, rois: dml.roi_pool(x, rois, 2),
        lambda x, rois: torchvision.ops.roi_pool(x.float(), rois, 2).to(x.dtype),
    ),
    (lambda x, _: dml.interpolate(x, 7, mode="bilinear"), lambda x, _: F.interpolate(x, 7, mode="bilinear")),
    (lambda x, _: dml.value_scale_2d(x, 2, 0), lambda x, _: x * 2),
    (
        lambda x, rois: dml.roi_align(x, rois, 2),
        lambda x, rois: torchvision.ops.roi_align(x, rois, 2),
    ),
]


@pytest.mark.parametrize(("ours", "theirs"), COUNTERPARTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_autocast(ours, theirs, dtype):
    x = torch.randn(2, 3, 4, 5, dtype=dtype)
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours(x, ROIS), theirs(x, ROIS), rtol=0.02, atol=0.02)


def test_cuda_autocast():
    torch.set_autocast_enabled("cuda", True)  # torch.autocast would switch itself off without a GPU
    try:
        with FakeTensorMode():
            x, rois = torch.empty(2, 3, 4, 5, dtype=torch.float16, device="cuda"), torch.empty(3, 5, device="cuda")
            assert [ours(x, rois).dtype.itemsize for ours, _ in COUNTERPARTS] == [2, 4, 2, 2]
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::upsample_bilinear2d", "AutocastCUDA")

"""First and second derivatives, forward mode, and autocast."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import assert_equal, ops
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import torch_dml_ops as dml

ROIS = torch.tensor([[0, 0, 0, 4, 3], [1, 1, 1, 9, 9], [0, 1, 0, 2, 2.0]])
CALLS = {
    "roi_pool": (lambda x: ops.roi_pool(x, ROIS.to(x.device), 1.0, 2, 3), []),
    "roi_pool_with_indices": (lambda x: ops.roi_pool_with_indices(x, ROIS.to(x.device), 1.0, 2, 3)[0], []),
    "value_scale_2d": (lambda x: ops.value_scale_2d(x, 0.3, [1, 2, 3]), []),
    "value_scale_2d_tensor": (ops.value_scale_2d_tensor, [(3,), (3, 1, 1)]),
    "value_scale_2d_shared": (ops.value_scale_2d_tensor, [(), (1,)]),
    "normalize": (dml.normalize, [(3,), (3,)]),
    "resample_scales": (lambda x: ops.resample(x, [1.5, 0.7]), []),
    "resample_both": (lambda x: ops.resample(x, [0.7, 2, 1.3], "linear", [2, 9, 5]), []),
    **{
        f"resample_{mode}_{rule}": (lambda x, mode=mode, rule=rule: ops.resample(x, None, mode, [6, 3], rule), [])
        for mode in ("nearest", "linear")
        for rule in ("half_pixel", "asymmetric", "align_corners")
    },
}


def inputs(shapes, dtype):
    return [torch.randn(2, 3, 4, 5, dtype=dtype), *(torch.rand(shape, dtype=dtype) + 0.5 for shape in shapes)]


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name):
    call, shapes = CALLS[name]
    leaves = [each.requires_grad_() for each in inputs(shapes, torch.float64)]
    assert gradcheck(call, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, leaves, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_two_derivatives_match_the_cpus(directml, name, dtype):
    call, shapes = CALLS[name]

    def derivatives(leaves):
        output = call(*leaves)
        grad = output.detach().clone().requires_grad_()
        first = torch.autograd.grad(output, leaves, grad, create_graph=True)
        (second,) = torch.autograd.grad(first, grad, [leaf.detach() for leaf in leaves])
        return [each.detach().cpu() for each in (*first, second)]

    values = inputs(shapes, dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(
        derivatives([each.to(directml).requires_grad_() for each in values]),
        derivatives([each.requires_grad_() for each in values]),
        rtol=tolerance,
        atol=tolerance,
    )


def test_tangent_without_grad_mode():
    x, tangent = torch.randn(2, 1, 2, 3, 4)
    with torch.no_grad(), forward_ad.dual_level():
        output = dml.resample(forward_ad.make_dual(x, tangent), [2, 2], "linear")
        assert_equal(forward_ad.unpack_dual(output).tangent, dml.resample(tangent, [2, 2], "linear"))


def test_boxes_get_no_gradient():
    x, rois = torch.randn(2, 3, 4, 5, requires_grad=True), ROIS.clone().requires_grad_()
    dml.roi_pool(x, rois, 2).sum().backward()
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
            assert [ours(x, rois).dtype for ours, _ in COUNTERPARTS] == [torch.float16, torch.float32, torch.float16]
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::upsample_bilinear2d", "AutocastCUDA")

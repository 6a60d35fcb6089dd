"""Where torchvision's GPU kernels differ from its CPU ones. Stand-ins give the CPU's kernels those ways."""

import pytest
import torch
import torchvision
from boxes import KINDS, random_boxes
from support import assert_equal

import torch_dml_ops as dml
from torch_dml_ops import _backend, _portable


def gradient(pool, x, *args):
    output = pool(leaf := x.detach().requires_grad_(), *args)
    return torch.autograd.grad(output, leaf, torch.arange(output.numel()).view(output.shape).to(x.dtype).cos())[0]


def test_roi_pool_takes_the_int64_indices_of_mps(monkeypatch):
    x = torch.randn(2, 3, 9, 11)
    args = x, random_boxes("fractional", 9, x.shape, 1, 0), 2
    expected, kernel = gradient(torchvision.ops.roi_pool, *args), torch.ops.torchvision.roi_pool

    def as_on_mps(*args):
        output, indices = kernel(*args)
        return output, indices.long()

    monkeypatch.setattr(_backend, "_cpu", _portable)
    monkeypatch.setattr(torch.ops.torchvision, "roi_pool", as_on_mps)
    torch.testing.assert_close(gradient(dml.roi_pool, *args), expected)


@pytest.fixture
def as_on_a_deterministic_gpu(monkeypatch, deterministic):
    def refuse(*_):
        raise RuntimeError("roi_align_backward_kernel does not have a deterministic implementation")

    def switch():
        monkeypatch.setattr(_backend, "_cpu", _portable)
        monkeypatch.setattr(torch.ops.torchvision, "_roi_align_backward", refuse)

    return switch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (3, True), (-1, False), (-1, True)])
def test_roi_align_has_a_deterministic_backward(as_on_a_deterministic_gpu, monkeypatch, ratio, aligned, dtype):
    x = torch.randn(2, 3, 9, 11, dtype=dtype)
    rois = torch.cat([random_boxes(kind, 9, x.shape, 0.5, 0) for kind in KINDS if kind != "huge"]).to(dtype)
    args = x, rois, (2, 3), 0.5, ratio, aligned
    expected = gradient(dml.roi_align, *args)
    as_on_a_deterministic_gpu()
    monkeypatch.setitem(_portable.roi_align.__globals__, "_VALUES_AT_ONCE", 1000)
    torch.testing.assert_close(gradient(dml.roi_align, *args), expected)


def test_no_box_and_a_bad_box_give_no_deterministic_gradient(as_on_a_deterministic_gpu):
    as_on_a_deterministic_gpu()
    x = torch.randn(1, 2, 4, 4)
    for rois in torch.zeros(0, 5), torch.tensor([[7.0, 0, 0, 2, 2], [0, 0, 0, torch.nan, 2]]):
        assert_equal(gradient(dml.roi_align, x, rois, 2), torch.zeros_like(x))

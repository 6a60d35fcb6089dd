"""torchvision's own callers of roi_align and nms, under patch()."""

import pytest
import torch
import torchvision
from boxes import random_boxes
from support import assert_equal, detector_inputs, float_dtypes, run_python
from torchvision import ops

import torch_dml_ops as dml
from torch_dml_ops import _cpu


def pooled_and_gradients(device):
    torch.manual_seed(0)
    levels = {str(i): torch.randn(2, 5, 64 >> i, 80 >> i).to(device).requires_grad_() for i in range(3)}
    boxes = [random_boxes(kind, 30, (1, 1, 512, 640), 1, 0)[:, 1:].to(device) for kind in ("small", "fractional")]
    pooled = ops.MultiScaleRoIAlign(list(levels), 3, 2)(levels, boxes, [(512, 640)] * 2)
    return [each.cpu() for each in (pooled, *torch.autograd.grad(pooled, list(levels.values()), pooled.detach()))]


def kept(device):
    torch.manual_seed(0)
    boxes = random_boxes("fractional", 300, (1, 1, 99, 99), 1, 0)[:, 1:]
    return ops.batched_nms(boxes.to(device), torch.rand(300).to(device), torch.randint(3, [300]).to(device), 0.4).cpu()


@pytest.mark.filterwarnings("ignore:.*(nonzero|unique).*not currently supported on the DML backend")
@pytest.mark.parametrize("call", [pooled_and_gradients, kept])
def test_same_results(our_device, call):
    expected = call("cpu")
    with dml.patch():
        torch.testing.assert_close(call(our_device), expected)


def test_our_kernels_run(monkeypatch):
    called = set()
    for name in ("pool_pyramid", "roi_align_backward", "nms"):
        kernel = getattr(_cpu, name)
        monkeypatch.setattr(_cpu, name, lambda *args, name=name, kernel=kernel: called.add(name) or kernel(*args))
    with dml.patch():
        pooled_and_gradients("cpu"), kept("cpu")
    assert len(called) == 3


def test_roi_align_is_right_on_a_box_under_a_cell(directml):
    """torch-directml's own gives 3.25."""
    args = torch.arange(8.0).view(1, 1, 1, 8).to(directml), torch.tensor([[0, 3, 0, 3.5, 1]]).to(directml), 1, 1.0, 2
    with dml.patch():
        assert ops.roi_align(*args).item() == 3.5


@pytest.mark.parametrize("pool", [ops.roi_pool, ops.roi_align])
@pytest.mark.parametrize("size", [2, (0, 2)])
def test_an_image_without_boxes_and_an_output_without_bins(our_device, pool, size):
    def run(device):
        x = torch.arange(64.0).view(2, 2, 4, 4).to(device).requires_grad_()
        output = pool(x, [torch.zeros(0, 4).to(device), torch.tensor([[0.0, 1, 3, 3]]).to(device)], size)
        return output.cpu(), torch.autograd.grad(output, x, output.detach())[0].cpu()

    expected = run("cpu")
    with dml.patch():
        torch.testing.assert_close(run(our_device), expected)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_inputs_keep_torchvisions_kernels():
    x, rois = detector_inputs()
    rois[:, 0] = 0
    x, rois = (torch.quantize_per_tensor(each, step, 0, torch.quint8) for each, step in ((x[:1], 0.01), (rois, 1.0)))

    def run():
        return torchvision.ops.roi_align(x, rois, 2).int_repr(), ops.nms(rois[:, 1:], rois[:, 1], 0.3)

    expected = run()
    with dml.patch():
        for actual, right in zip(run(), expected, strict=True):
            assert_equal(actual, right)


def pool_the_kept(x, rois):
    return ops.roi_align(x, rois.index_select(0, ops.nms(rois[:, 1:], rois[:, 1], 0.2)), [2, 2])


def under_autocast(x, rois):
    with torch.autocast("cpu"):
        return pool_the_kept(x.bfloat16(), rois)


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert",
    [
        lambda: torch.jit.script(pool_the_kept),
        lambda: torch.jit.trace(pool_the_kept, detector_inputs()),
        lambda: torch.compile(pool_the_kept, backend="aot_eager"),
        lambda: under_autocast,
    ],
    ids=["script", "trace", "compile", "autocast"],
)
def test_pytorchs_tools_work_under_the_patch(convert):
    args = detector_inputs()
    expected = convert()(*args)
    torch._dynamo.reset()
    with dml.patch():
        torch.testing.assert_close(convert()(*args), expected)


def near_copies_in_80_classes(dtype, device="cpu"):
    boxes = torch.tensor([[800.0, 800, 896, 896], [804, 804, 900, 900]]).repeat(80, 1)
    scores, classes = torch.arange(160.0, 0, -1), torch.arange(160) // 2
    return boxes.to(dtype).to(device), scores.to(dtype).to(device), classes.to(device), 0.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_batched_nms_keeps_classes_apart_in_16_bits(our_device, dtype):
    if dtype not in float_dtypes(our_device):
        pytest.skip("torch-directml has no bfloat16")
    with dml.patch():
        assert ops.batched_nms(*near_copies_in_80_classes(dtype, our_device)).tolist() == list(range(0, 160, 2))


@pytest.mark.slow
def test_batched_nms_that_was_scripted_earlier_refuses_16_bits():
    done = run_python(
        code="""
        import pytest, torch, torchvision, torch_dml_ops
        scripted, boxes = torch.jit.script(torchvision.ops.batched_nms), torch.rand(9, 4).half()
        torch_dml_ops.patch()
        for _ in range(4):  # TorchScript optimizes the later calls
            with pytest.raises(RuntimeError, match="scripted before patch"):
                scripted(boxes, boxes[:, 0], torch.arange(9), 0.5)
        """
    )
    assert done.returncode == 0, done.stderr[-2000:]


def test_batched_nms_in_16_bits_under_pytorchs_tools():
    args = near_copies_in_80_classes(torch.bfloat16)
    with dml.patch():
        traced = torch.jit.trace(lambda *tensors: ops.batched_nms(*tensors, 0.5), args[:3])
        assert len(traced(*args[:3])) == len(torch.jit.script(ops.batched_nms)(*args)) == 80
        with torch.autocast("cpu"):
            assert len(ops.batched_nms(*args)) == 80


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.nms(x[0, 0, 0], x[0, 0, 0], 0.5), ValueError, "boxes must be"),
        (lambda x: ops.nms(x[0, 0].T, x[0, 0, :, 0], 0.5), ValueError, "scores"),
        (lambda x: ops.nms(x[0, 0].T.long(), x[0, 0, 0], 0.5), TypeError, "boxes must have"),
        (lambda x: ops.roi_align(x[0], x[0, 0], 2), ValueError, "input must have 4"),
        (lambda x: ops.roi_align(x[0, 0, 0], x[0, 0], 0), ValueError, "input must have 4"),
        (lambda x: ops.roi_align(x.long(), x[0, 0], 2), TypeError, "input must have one of"),
        (lambda x: ops.roi_pool(x, x[0, 0], -1), ValueError, "output_size"),
        (lambda x: ops.roi_pool(x.long(), x[0, 0], 2), TypeError, "input must have one of"),
    ],
)
def test_a_bad_argument_is_also_the_runtime_error_that_torchvision_raises(our_device, call, error, message):
    with dml.patch(), pytest.raises(RuntimeError, match=message) as caught:
        call(torch.zeros(1, 1, 4, 5).to(our_device))
    assert isinstance(caught.value, error)

import os

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import detector_inputs, run_python
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import RoIPool  # bound before patch(), as detectron2 does

import torch_dml_ops as dml


def value_and_gradient(call, x):
    leaf = x.detach().requires_grad_()
    output = call(leaf)
    return output.detach().cpu(), torch.autograd.grad(output, leaf, output.detach())[0].cpu()


def operators_called(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events() if event.name.startswith("dml::")}


def pool_on_the_cpu():
    x, rois = detector_inputs()
    return value_and_gradient(lambda x: RoIPool(3, 0.5)(x, rois), x)


def test_roi_pool(our_device):
    x, rois = detector_inputs()
    expected = value_and_gradient(lambda x: RoIPool(3, 0.5)(x, rois), x)
    with dml.patch():
        actual = value_and_gradient(lambda x: RoIPool(3, 0.5)(x, rois.to(our_device)), x.to(our_device))
        assert operators_called(pool_on_the_cpu) == {"dml::roi_pool_with_indices", "dml::_roi_pool_backward"}
    torch.testing.assert_close(actual, expected)


def test_twice_and_undone(no_warnings):
    first, second = dml.patch(), dml.patch()
    second.undo()
    second.undo()
    assert operators_called(pool_on_the_cpu)
    first.undo()
    assert not operators_called(pool_on_the_cpu)


@pytest.mark.slow
def test_the_mends_load_with_the_first_patch_and_leave_the_cpu_its_aten_kernels():
    done = run_python(
        code="""
        import sys, torch, torch_dml_ops
        assert "torch_dml_ops._patch.rules" not in sys.modules
        names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]

        def kernels():
            rows = [(name, row) for name in names for row in torch._C._dispatch_dump_table(name).splitlines()]
            return [(name, row) for name, row in rows if "PrivateUse" not in row.partition(":")[0]]

        try:
            import torch_directml
        except ImportError:
            pass
        import torchvision
        before = kernels()
        torch_dml_ops.patch()
        assert kernels() == before
        """
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_another_torch_directml_is_left_alone(directml):
    done = run_python(
        code="""
        import torch, torch_directml, torch_dml_ops
        from unittest import mock
        before = torch._C._dispatch_dump("aten::view")
        with mock.patch("importlib.metadata.version", lambda name: "0.3.0"):
            torch_dml_ops.patch()
        assert torch._C._dispatch_dump("aten::view") == before
        """
    )
    assert done.returncode == 0, done.stderr
    assert "patch() leaves DirectML as it is" in done.stderr
    assert "0.3.0" in done.stderr


@pytest.mark.slow
@pytest.mark.windows
def test_cycling_beside_calling_threads(our_device):
    """SECONDS_OF_CYCLING=60 is the long run. Each call is one that is right with or without the patch."""
    done = run_python(
        our_device,
        os.environ.get("SECONDS_OF_CYCLING", 3),
        code="""
        import sys, time, torch, torchvision, torch_dml_ops
        from concurrent.futures import ThreadPoolExecutor
        if sys.argv[1] != "cpu":
            import torch_directml
        torch.set_num_threads(1)
        sys.setswitchinterval(1e-4)
        x, rois = torch.randn(1, 2, 8, 8), torch.tensor([[0, 1.0, 1, 5, 5], [0, 1, 1, 5, 6]])

        def calls(x, rois):
            yield torchvision.ops.roi_pool(x, rois, 2)
            yield torchvision.ops.roi_align(x, rois, 2, sampling_ratio=2)
            yield torchvision.ops.nms(rois[:, 1:].contiguous(), rois[:, 4].contiguous(), 0.5)
            yield torch.cat([x.view(-1, 4).t(), x.view(4, -1)])
            yield torch.nn.functional.interpolate(x, scale_factor=2)
            yield torch.nn.functional.pad(x, [1, 1]).masked_fill(torch.ones(10, device=x.device) > 0, 2)

        def work():
            inputs, rounds = (x.to(sys.argv[1]), rois.to(sys.argv[1])), 0
            while time.monotonic() < end or not rounds:
                torch.testing.assert_close([each.cpu() for each in calls(*inputs)], expected)
                rounds += 1
            return rounds

        expected, end, cycles = list(calls(x, rois)), time.monotonic() + float(sys.argv[2]), 0
        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(work) for _ in range(3)]
            while not all(worker.done() for worker in workers):
                with torch_dml_ops.patch():
                    time.sleep(cycles % 3 * 1e-4)
                time.sleep(cycles % 2 * 1e-4)
                cycles += 1
        print(cycles, "cycles beside", [worker.result() for worker in workers], "rounds")
        """,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("torchvision_is", ["imported later", "missing"])
def test_quiet_in_a_new_process(torchvision_is):
    done = run_python(
        torchvision_is,
        code="""
        import sys, torch, torch_dml_ops
        if sys.argv[1] == "missing":
            sys.modules["torchvision"] = None
        torch_dml_ops.patch()
        if sys.argv[1] != "missing":
            import torchvision
            try:
                torchvision.ops.roi_pool(torch.ones(1, 1, 2, 2), torch.tensor([[0, 0, 0, 0, torch.nan]]), 1)
            except ValueError as error:
                print(error)
        """,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert ("dml::roi_pool" in done.stdout) == (torchvision_is != "missing")


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("options", [{"size": 7}, {"scale_factor": 1.7}])
@pytest.mark.parametrize(
    ("mode", "align"), [("nearest", None), ("nearest-exact", None), ("linear", False), ("linear", True)]
)
def test_resizes(directml, axes, options, mode, align):
    mode = ["linear", "bilinear", "trilinear"][axes - 1] if mode == "linear" else mode
    x = torch.randn(2, 3, *[5, 4, 6][:axes])

    def resize(x):
        return F.interpolate(x, mode=mode, align_corners=align, **options)

    with dml.patch():
        torch.testing.assert_close(value_and_gradient(resize, x.to(directml)), value_and_gradient(resize, x))


def test_rcnn_transform_stays_corrected(directml):
    transform = GeneralizedRCNNTransform(64, 128, [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]).eval()
    image = torch.rand(3, 45, 70)

    def on(device):
        return transform([image.to(device)])[0].tensors.cpu()

    dml.patch().undo()
    torch.testing.assert_close(on(directml), on("cpu"), rtol=0, atol=1e-4)


def test_a_backward_after_the_block_is_right(directml):
    def gradient(device):
        leaf = x.to(device, copy=True).requires_grad_()
        with dml.patch():
            loss = F.interpolate(leaf, (9, 11), mode="bilinear").square().sum()
        loss.backward()
        return leaf.grad.cpu()

    x = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(gradient(directml), gradient("cpu"))


@pytest.mark.slow
def test_ctrl_c_in_the_first_patch(our_device):
    """At a registration early on, and if there are so many, at a later one too."""
    done = run_python(
        our_device,
        code="""
        import contextlib, itertools, sys, torch, torchvision, torch_dml_ops
        from torch_dml_ops import _registry as registry
        count, library = itertools.count(), registry._library
        def interrupted(namespace):
            if next(count) in (2, 150):
                raise KeyboardInterrupt
            return library(namespace)
        registry._library = interrupted
        for _ in range(2):
            with contextlib.suppress(KeyboardInterrupt):
                torch_dml_ops.patch()
        torch_dml_ops.patch()
        assert next(count) > 5
        x = torch.tensor([1.0, 2, 6]).to(sys.argv[1])
        assert (x.var().item(), (x + x).tolist()) == (7, [2, 4, 12])
        """,
    )
    assert done.returncode == 0, done.stderr


class PoolOneLevel(torchvision.ops.MultiScaleRoIAlign):
    def forward(self, features, boxes, image_sizes):
        return RoIPool(self.output_size, 1 / 8)(features["0"], boxes)


def test_faster_rcnn_trains_without_leaving_the_gpu_to_pool_or_resize(directml):
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = AnchorGenerator(((16, 32),), ((1.0,),))
    model = FasterRCNN(backbone, 3, 64, 96, rpn_anchor_generator=anchors, box_roi_pool=PoolOneLevel(["0"], 3, 0))
    target = {"boxes": torch.tensor([[5.0, 5, 30, 35]]).to(directml), "labels": torch.tensor([1]).to(directml)}
    model.to(directml)

    def step():
        sum(model([torch.rand(3, 45, 60).to(directml)], [target]).values()).backward()

    with dml.patch():
        assert operators_called(step) >= {"dml::resample", "dml::roi_pool_with_indices", "dml::_roi_pool_backward"}
    assert 0 < backbone.weight.grad.abs().sum().item() < torch.inf


@pytest.mark.slow
@pytest.mark.windows
def test_torchvision_is_served_on_directml_when_it_is_imported_later(directml):
    done = run_python(
        "-W",
        "error::RuntimeWarning",
        "-c",
        """if True:
        import sys, torch, torch_directml, torch_dml_ops
        torch_dml_ops.patch()
        x = torch.arange(8.0).view(1, 1, 1, 8).to(torch_directml.device()).relu()
        assert not {"torchvision", "torch._dynamo"} & set(sys.modules)
        from torchvision.models.detection import roi_heads
        from torchvision.ops import deform_conv2d, roi_align
        assert roi_align(x, x.new_tensor([[0, 3, 0, 3.5, 1]]), 1, 1.0, 2).item() == 3.5
        assert hasattr(roi_heads.paste_masks_in_image, "__wrapped__")
        with torch.autocast(x.device.type):
            assert deform_conv2d(x.half(), x.new_zeros(1, 2, 1, 8), x.new_ones(1, 1, 1, 1)).sum().item() == 28
        """,
    )
    assert (done.returncode, done.stderr.count("torch_dml_ops")) == (0, 0), done.stderr

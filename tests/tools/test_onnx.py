import onnx
import onnxruntime
import pytest
import torch
from support import Detector, Glue, detector_inputs, glue_inputs

import torch_dml_ops as dml

onnxruntime.disable_telemetry_events()
# torch 2.4.1 has only a preview of the second exporter, which today's onnxscript no longer serves.
EXPORTERS = ["torchscript", *[pytest.param("dynamo", marks=pytest.mark.slow)] * hasattr(torch.onnx, "ops")]


@pytest.fixture(params=EXPORTERS)
def export(request, tmp_path):
    """export(model, args, dynamic axes of each) gives the node types, and the model run by ONNX Runtime."""

    def exported(model, args, dynamic=None, opset=None):
        names, path = [f"input{i}" for i in range(len(args))], str(tmp_path / "model.onnx")
        dynamic = dynamic or [[]] * len(args)
        if request.param == "dynamo":
            options = {
                "dynamo": True,
                "dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic],
            }
        else:
            options = {"dynamo": False, "dynamic_axes": dict(zip(names, dynamic, strict=True))}
        torch.onnx.export(model.eval(), args, path, input_names=names, opset_version=opset, **options)
        nodes = onnx.load(path).graph.node
        assert not any(node.domain for node in nodes)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(*args):
            return list(
                map(torch.from_numpy, session.run(None, {n: a.numpy() for n, a in zip(names, args, strict=True)}))
            )

        return {node.op_type for node in nodes}, run

    return exported


class Calls(torch.nn.Module):
    def __init__(self, *calls):
        super().__init__()
        self.calls = calls

    def forward(self, x):
        return tuple(call(x) for call in self.calls)


@pytest.mark.parametrize("image_axes", [[], [2, 3]])
def test_detector(export, image_axes):
    model = Detector()
    types, run = export(model, detector_inputs(), [image_axes, [0]])
    assert types >= {"MaxRoiPool", "Resize", "Mul", "Add"}
    for boxes in (1, 5, 40):
        args = detector_inputs(boxes, 17 if image_axes else 12)
        torch.testing.assert_close(run(*args)[0], model(*args), rtol=1e-5, atol=1e-5)


def test_the_functions_that_are_built_from_the_operators(export):
    _, run = export(Glue(), glue_inputs(), [[], [0]])
    for boxes in 2, 9:
        args = glue_inputs(boxes)
        torch.testing.assert_close(run(*args), list(Glue()(*args)), rtol=1e-4, atol=1e-4)


def test_batched_nms(export):
    class Model(torch.nn.Module):
        def forward(self, rois, scores):
            return dml.batched_nms(rois[:, 1:], scores, rois[:, 0].long() * 70, 0.2)

    _, run = export(Model(), (detector_inputs()[1], torch.rand(5)), [[0], [0]])
    for boxes in 1, 60:
        args = detector_inputs(boxes)[1], torch.rand(boxes)
        assert run(*args)[0].tolist() == Model()(*args).tolist()


def test_linear_to_one_sample(export):
    x = torch.tensor([[[[0.0, 2, 4, 6]]]])
    types, run = export(dml.Resample(size=[1], mode="linear"), (x,))
    assert "Resize" in types
    assert run(x)[0].item() == 3


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resample_even_where_resize_would_differ(export, mode, coordinates):
    forms = [(None, [side, side + 21]) for side in (1, 14, 41, 46, 82)]
    forms += [([2, 2 / 49], None), ([1.01, 1.7], None), ([1, 2, 0.7, 2], None), ([2, 2], [20, 120])]
    model = Calls(*(dml.Resample(scales, mode, size, coordinates) for scales, size in forms))
    x = torch.rand(2, 3, 14, 49)
    torch.testing.assert_close(export(model, (x,))[1](x), list(model(x)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_other_dtypes(export, dtype):
    model = Calls(dml.Resample([2, 2], "linear"), dml.Resample([2, 2]), lambda x: dml.value_scale_2d(x, 0.5, 1))
    x = torch.randint(256, (1, 3, 4, 4)).to(dtype)
    torch.testing.assert_close(export(model, (x,))[1](x), list(model(x)))


class Head(torch.nn.Module):
    def __init__(self, ratio, aligned):
        super().__init__()
        self.align = dml.RoIAlign((2, 3), 0.5, ratio, aligned)

    def forward(self, images, rois):
        kept = dml.nms(rois[:, 1:], rois[:, 1], 0.2)
        return self.align(images, rois[kept]), kept, torch.ones_like(kept).sum()


@pytest.mark.parametrize(("ratio", "aligned", "opset"), [(2, False, None), (-1, True, None), (-1, False, 20)])
def test_roi_align_after_nms(export, ratio, aligned, opset):
    model = Head(ratio, aligned)
    types, run = export(model, detector_inputs(), [[], [0]], opset if hasattr(torch.onnx, "ops") else 11 + 5 * aligned)
    assert types >= {"RoiAlign", "NonMaxSuppression"}
    for boxes in (1, 5, 40):
        args = detector_inputs(boxes)
        torch.testing.assert_close(run(*args), list(model(*args)), rtol=1e-5, atol=1e-5)


def test_aligned_names_the_opset_that_it_needs(tmp_path):
    with pytest.raises(ValueError, match="opset 16 or later, not 13"):
        torch.onnx.export(Head(2, True), detector_inputs(), str(tmp_path / "a.onnx"), opset_version=13, dynamo=False)


@pytest.mark.skipif(len(EXPORTERS) == 1, reason="this torch cannot export to opset 22")
@pytest.mark.parametrize("model", [dml.RoIPool(2, 0.5), dml.RoIAlign(2, 0.5, 2)], ids=["roi_pool", "roi_align"])
def test_an_opset_that_would_not_load_is_named(export, model):
    args = detector_inputs()
    with pytest.raises(Exception, match=r"ONNX Runtime has no \w+ in opset 22"):
        export(model, args, opset=22)
    torch.testing.assert_close(export(model, args, opset=21)[1](*args), [model(*args)], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes_that_onnx_runtime_has_few_kernels_for(export, dtype):
    rois = torch.tensor([[0.0, 0, 1, 5, 4]])
    calls = [dml.Resample([2, 1.5], mode) for mode in ("nearest", "linear", "cubic", "linear-antialias")]
    calls += [lambda x: dml.roi_align(x, rois, 2, aligned=True), lambda x: dml.roi_pool(x, rois, 2)]
    calls += [lambda x: dml.normalize(x, 0.5, 2), lambda x: dml.value_scale_2d(x, 0.5, 2)]
    # NumPy has no bfloat16, so the model casts.
    model, x = Calls(*(lambda x, call=call: call(x.to(dtype)).double() for call in calls)), torch.rand(1, 2, 6, 6)
    tolerance = 1e-12 if dtype is torch.float64 else 0.02
    torch.testing.assert_close(export(model, (x,))[1](x), list(model(x)), rtol=tolerance, atol=tolerance)


def test_a_dynamic_resize_in_float64_is_refused(export):
    with pytest.raises(Exception, match="no Resize in float64"):
        export(dml.Resample([2, 2], "linear"), (torch.rand(1, 2, 6, 6).double(),), [[2, 3]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_nms_at_its_threshold_and_on_inverted_boxes(export, dtype):
    tenths = [[0, 0, 10, 1], *([0, 0, width, 1] for width in range(1, 10))]  # their IoUs with the first
    inverted = [[30, 5, 20, 0], [20, 0, 30, 5], [20, 5, 30, 0]]
    x = torch.tensor(tenths + inverted).to(dtype)
    subsets = [([0, i], i / 10) for i in range(1, 10)] + [([10, 11, 12], 0.5)]
    scores = torch.tensor([3.0, 2, 1])
    model = Calls(*(lambda x, rows=rows, at=at: dml.nms(x[rows], scores[: len(rows)], at) for rows, at in subsets))
    torch.testing.assert_close(export(model, (x,))[1](x), list(model(x)))


@pytest.mark.parametrize("count", [3, 60])
def test_nms_of_values_that_are_not_finite(export, count):
    boxes, scores = detector_inputs(count)[1][:, 1:], torch.rand(count)
    run = export(Calls(lambda x: dml.nms(x[:, :4], x[:, 4], 0.3)), (torch.cat([boxes, scores[:, None]], 1),))[1]
    for _ in range(20):
        x = torch.cat([boxes, scores[:, None]], 1)
        for value in torch.inf, -torch.inf, torch.nan:
            x[torch.rand(count) < 0.2, 4] = value
        torch.testing.assert_close(run(x), [dml.nms(x[:, :4], x[:, 4], 0.3)])


def test_inverted_boxes(export):
    x, corners = torch.rand(1, 2, 9, 9), torch.tensor([[8.0, 1, 1, 8], [1, 8, 8, 1], [8, 8, 1, 1], [1, 1, 8, 8]])
    forms = [(scale, ratio, aligned) for scale in (1, -1) for ratio in (-1, 2) for aligned in (True, False)]

    def align(scale, *sampling):
        return lambda rois: dml.roi_align(x, rois * scale, 2, scale, *sampling)

    model = Calls(*(align(*form) for form in forms), lambda rois: dml.roi_pool(x, rois, 2))
    rois = torch.nn.functional.pad(corners, (1, 0))
    torch.testing.assert_close(export(model, (rois,))[1](rois), list(model(rois)))

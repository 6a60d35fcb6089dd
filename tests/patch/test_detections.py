"""torchvision's detectors under patch(): the same detections, in few waits. Their backbones are tiny."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn, rpn
from torchvision.ops import MultiScaleRoIAlign

import torch_dml_ops as dml

WIDTH, CLASSES, LEVELS = 32, 7, ["0", "1", "2"]
SIZES = {"min_size": 64, "max_size": 96}


class Backbone(nn.Module):
    out_channels = WIDTH

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([nn.Conv2d(3, WIDTH, 8, 8), *(nn.Conv2d(WIDTH, WIDTH, 2, 2) for _ in range(2))])

    def forward(self, x):
        levels: dict[str, torch.Tensor] = {}
        for number, stage in enumerate(self.stages):
            x = stage(x).tanh()
            levels[str(number)] = x
        return levels


def anchors(ratios=(0.5, 2.0)):
    return anchor_utils.AnchorGenerator(((12,), (24,), (48,)), (ratios,) * 3)


def rcnn(kind, threshold, **options):
    pool = partial(MultiScaleRoIAlign, LEVELS, 3, 2, canonical_scale=20)
    if kind is detection.MaskRCNN:
        options = {"mask_roi_pool": pool(), "mask_head": nn.Identity()}
        options["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(WIDTH, 8, CLASSES)
    options |= {"box_head": faster_rcnn.TwoMLPHead(WIDTH * 9, 16), "box_roi_pool": pool()}
    options |= {"box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES), "box_detections_per_img": 12}
    options |= {"rpn_pre_nms_top_n_test": 30, "rpn_post_nms_top_n_test": 20, "rpn_anchor_generator": anchors()}
    return kind(Backbone(), box_score_thresh=threshold, **options, **SIZES)


def ssd(threshold):
    options = {"score_thresh": threshold, "topk_candidates": 25, "detections_per_img": 12, "nms_thresh": 0.1}
    (backbone := Backbone()).out_channels = [WIDTH] * 3
    return detection.ssd.SSD(backbone, anchor_utils.DefaultBoxGenerator([[2]] * 3), (64, 64), CLASSES, **options)


def dense(kind, ratios, threshold):
    options = {"score_thresh": threshold, "topk_candidates": 25, "detections_per_img": 12}
    model = kind(Backbone(), CLASSES, anchor_generator=anchors(ratios), **options, **SIZES)
    for head in model.head.children():
        head.conv = nn.Identity()
    return model


# Each with the most waits for an image.
MODELS = {
    "Faster R-CNN": (partial(rcnn, detection.FasterRCNN), 2),
    "Mask R-CNN": (partial(rcnn, detection.MaskRCNN), 4),
    "RetinaNet": (partial(dense, detection.RetinaNet, (0.5, 2.0)), 1),
    "FCOS": (partial(dense, detection.FCOS, (1.0,)), 1),
    "SSD": (ssd, 1),
}


def built(name, threshold=0.0):
    torch.manual_seed(0)
    model = MODELS[name][0](threshold).eval()
    for parameter in model.parameters():  # so that no two scores are nearly tied
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.3)
    return model, [torch.rand(3, 50, 70), torch.rand(3, 90, 60)]


def detected(model, images, device="cpu", mode=torch.inference_mode):
    model = copy.deepcopy(model).to(device)
    with mode():
        found = model([each.to(device) for each in images])
    assert all(x.device == torch.device(device) for each in found for x in each.values())
    return [{name: x.cpu() for name, x in each.items()} for each in found]


@pytest.mark.parametrize("threshold", [0.0, 0.4, 1.0])
@pytest.mark.parametrize("name", MODELS)
def test_the_detections_are_the_unpatched_cpus(our_device, name, threshold):
    model, images = built(name, threshold)
    expected = detected(model, images)
    assert threshold == 0.4 or all(bool(len(each["boxes"])) == (not threshold) for each in expected)
    with dml.patch():
        torch.testing.assert_close(detected(model, images, our_device), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_detections_keep_their_gradients(our_device, name):
    model, images = built(name)

    def gradient(device):
        leaf = images[0].to(device).detach().requires_grad_()
        (found,) = copy.deepcopy(model).to(device)([leaf])
        return torch.autograd.grad(found["scores"].sum() + found["boxes"].mean(), leaf)[0].cpu()

    expected = gradient("cpu")
    with dml.patch():
        torch.testing.assert_close(gradient(our_device), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_waits(patched, counters, name):
    model, (image, _) = built(name)
    assert counters(torch.no_grad()(partial(model.to(patched), [image.to(patched)])))["waits"] <= MODELS[name][1]


@pytest.mark.parametrize("name", MODELS)
def test_under_autocast(patched, name):
    model, images = built(name)
    with torch.autocast(patched.type):
        found = detected(model, images, patched)
    for ours, right in zip(found, detected(model, images), strict=True):
        torch.testing.assert_close(ours["scores"][0].float(), right["scores"][0], rtol=0, atol=0.02)


def test_a_subclass_has_its_own_code_run(our_device):
    class Lowest(rpn.RegionProposalNetwork):
        def _get_top_n_idx(self, objectness, counts):
            return super()._get_top_n_idx(-objectness, counts)

    class Shifted(detection.roi_heads.RoIHeads):
        def postprocess_detections(self, *args):
            boxes, scores, labels = super().postprocess_detections(*args)
            return boxes, scores, [each + 100 for each in labels]

    model, images = built("Faster R-CNN")
    model.rpn.__class__, model.roi_heads.__class__ = Lowest, Shifted
    expected = detected(model, images)
    assert expected[0]["labels"].min() > 100
    with dml.patch():
        torch.testing.assert_close(detected(model, images, our_device), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*in scripting")
@pytest.mark.parametrize("name", ["Mask R-CNN", "SSD"])
def test_a_scripted_detector_has_torchvisions_code(name):
    model, images = built(name)

    def detections():
        scripted = torch.jit.script(model)
        assert "dml::" not in str(scripted.inlined_graph)
        with torch.no_grad():
            return scripted(images)[1]

    with dml.patch():
        found = detections()
    torch.testing.assert_close(found, detections(), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("name", ["Faster R-CNN", "SSD"])
def test_compare_takes_a_detectors_list_of_images(patched, name):
    model, images = built(name)
    for args in images[:1], images, (images,), [images]:
        result = dml.compare(model, args)
        assert result.ok, result
        assert set(result.through_cpu) == {"postprocess_detections"}


def test_compare_allows_float16_its_rounding(patched):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(64, 64, False), nn.LayerNorm(64)))).half()
    result = dml.compare(model, torch.randn(64, 64).half(), backward=True)
    assert result.ok, result
    assert not dml.compare(model, torch.randn(64, 64).half(), backward=True, tolerance=1e-3).ok

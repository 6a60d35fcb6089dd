"""Whole detectors under patch(). scripts/check_models.py runs the larger ones."""

import copy

import detectors
import pytest
import torch
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import torch_dml_ops as dml


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Faster R-CNN", "SSDlite"])
def test_a_stock_detector_matches_the_cpu(directml, name):
    model = detectors.build(name)
    expected, allowed = detectors.reference(model)
    with dml.patch():
        errors = list(detectors.distances(detectors.answers(model, directml), expected))
    assert all(error <= most < 0.02 for (_, error), most in zip(errors, allowed, strict=True)), (errors, allowed)


def small_faster_rcnn():
    nn = torch.nn
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU())
    backbone.out_channels = 16
    options = {name: value for name, value in detectors.TWO_STAGES.items() if name not in detectors.UNTRAINED}
    return FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(((32, 64),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(16 * 3 * 3, 64),
        box_predictor=FastRCNNPredictor(64, 3),
        **options,
    )


@pytest.mark.slow
@pytest.mark.windows
def test_twenty_training_steps_follow_the_cpu(directml):
    start = small_faster_rcnn()

    def train(device):
        model, losses = copy.deepcopy(start).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=1e-4)
        for _ in range(20):
            losses.append(sum(detectors.backward(model, *detectors.batch(device))).item())
            optimizer.step()
        return losses

    expected = train("cpu")
    assert expected[-1] < 0.8 * expected[0]
    with dml.patch():
        assert train(directml) == pytest.approx(expected, rel=5e-3)  # a tie may pick another proposal


@pytest.mark.slow
def test_twenty_steps_under_autocast_follow_float32(patched):
    start, boxes = small_faster_rcnn(), (torch.rand(2, 16, 2, 2) * 64).sort(2).values.flatten(2)

    def train(device, mixed):
        model, losses, dtypes = copy.deepcopy(start).to(device), [], set()
        # Rounding changes which of the untrained proposals come first, and with them the loss.
        model.rpn.register_forward_hook(lambda module, args, output: (list(boxes.to(device)), output[1]))
        model.roi_heads.box_head.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=1e-4)
        scaler = torch.amp.GradScaler(device.type, 2**10, enabled=mixed)
        for _ in range(20):
            with torch.autocast(device.type, enabled=mixed):
                loss = sum(detectors.losses(model, *detectors.batch(device)))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        assert dtypes == {torch.float16 if mixed else torch.float32}
        return losses

    expected = train(torch.device("cpu"), False)
    assert expected[-1] < 0.8 * expected[0]
    assert train(patched, True) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("channels", [2, 16])
def test_multi_scale_roi_align_keeps_the_features_on_the_device(directml, counters, channels):
    pool = MultiScaleRoIAlign(["0", "1", "2"], 3, 2, canonical_scale=64, canonical_level=3)
    features = [torch.randn(2, channels, side, side) for side in (32, 16, 8)]
    boxes = (torch.rand(2, 500, 2, 2) * 128).sort(2).values.flatten(2)

    def step(device):
        levels = [level.detach().to(device).requires_grad_() for level in features]
        pooled = pool(dict(zip("012", levels, strict=True)), list(boxes.to(device)), [(128, 128)] * 2)
        return pooled.detach(), *torch.autograd.grad(pooled, levels, pooled.detach())

    with dml.patch():
        assert counters(lambda: step(directml))["read_back"] < 100_000
        torch.testing.assert_close([each.cpu() for each in step(directml)], list(step("cpu")), rtol=1e-4, atol=1e-3)

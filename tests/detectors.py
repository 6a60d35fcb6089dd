"""Stock detectors with seeded, untrained weights, and how far a device's answers are from the CPU's."""

import copy
import os
from unittest import mock

import torch
import torch.nn.functional as F
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn
from torchvision.ops import box_convert

os.environ["YOLO_OFFLINE"] = "true"  # or importing Ultralytics reaches for the network; it ignores "1"
SIZES = (80, 100), (70, 60)
PADDED = 96, 128
_randperm, _rand = torch.randperm, torch.rand


def batch(device, gain=1.0, boxes=(2, 2)):
    """Two images of different sizes, and their targets as torchvision takes them."""
    generator = torch.Generator().manual_seed(1)
    images = [(torch.rand(3, *size, generator=generator) * gain).to(device) for size in SIZES]
    targets = []
    for size, count in zip(SIZES, boxes, strict=True):
        target = {
            "boxes": torch.tensor([[5.0, 8, 50, 60], [30, 20, 58, 45]]),
            "labels": torch.tensor([1, 2]),
            "masks": torch.randint(2, (2, *size), generator=generator, dtype=torch.uint8),
            "keypoints": torch.tensor([[[10.0, 12, 1], [40, 50, 1]], [[35, 25, 1], [50, 40, 0]]]),
        }
        targets.append({name: values[:count].to(device) for name, values in target.items()})
    return images, targets


def padded(images):
    return torch.stack([F.pad(x, (0, PADDED[1] - x.shape[-1], 0, PADDED[0] - x.shape[-2])) for x in images])


def centred(boxes, height, width):
    return box_convert(boxes, "xyxy", "cxcywh") / boxes.new_tensor([width, height, width, height])


class Yolo(torch.nn.Module):
    """One of Ultralytics' models, called as torchvision's detectors are."""

    def __init__(self, config="yolov8n.yaml", kind="DetectionModel", **options):
        from ultralytics.cfg import get_cfg
        from ultralytics.nn import tasks

        super().__init__()
        self.model = getattr(tasks, kind)(config, nc=3, verbose=False, **options)
        self.model.args, self.kind = get_cfg(overrides={"overlap_mask": False}), kind

    def detect(self, images):
        from ultralytics.utils.ops import non_max_suppression

        raw = self.model(padded(images))
        for image, rows in enumerate(non_max_suppression(raw[0], 1e-6, nc=3, max_det=20, max_time_img=1e6)):
            found = {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}
            if self.kind == "SegmentationModel":
                found["masks"] = rows[:, 6:] @ raw[1][-1][image].flatten(1)
            if self.kind == "PoseModel":
                found["keypoints"] = rows[:, 6:]
            yield found

    def forward(self, images, targets=None):
        if not self.training:
            return list(self.detect(images))
        labelled = {
            "img": padded(images),
            "batch_idx": torch.cat([torch.full_like(one["labels"], i) for i, one in enumerate(targets)]).float(),
            "cls": torch.cat([one["labels"] for one in targets]).float(),
            "bboxes": centred(torch.cat([one["boxes"] for one in targets]), *PADDED),
        }
        if self.kind == "SegmentationModel":
            labelled["masks"] = padded([mask.float() for one in targets for mask in one["masks"]])
        if self.kind == "PoseModel":
            keypoints = torch.cat([one["keypoints"] for one in targets])
            labelled["keypoints"] = keypoints / keypoints.new_tensor([*PADDED[::-1], 1])
        self.model.criterion = None  # it remembers a device
        return dict(enumerate(self.model(labelled)[0].view(-1)))


def pixels_and_mask(images):
    return padded(images), padded([torch.ones_like(image[0], dtype=torch.int64) for image in images])


class Detr(torch.nn.Module):
    """DETR or one of its heirs in transformers, with a ResNet-50, likewise."""

    def __init__(self, family, **options):
        import transformers

        super().__init__()
        config = getattr(transformers, f"{family}Config")(num_labels=3, num_queries=10, dropout=0.0, **options)
        self.model = getattr(transformers, f"{family}ForObjectDetection")(config)
        self.detections = getattr(transformers, f"{family}ImageProcessor")().post_process_object_detection

    def forward(self, images, targets=None):
        if not self.training:
            return self.detections(self.model(*pixels_and_mask(images)), 0.0, list(SIZES))
        labels = [
            {"class_labels": one["labels"], "boxes": centred(one["boxes"], *size)}
            for one, size in zip(targets, SIZES, strict=True)
        ]
        losses = self.model(*pixels_and_mask(images), labels=labels).loss_dict
        return {name: loss for name, loss in losses.items() if name.startswith("loss")}


class Mask2Former(torch.nn.Module):
    """With a ResNet-50, likewise. Each query is a detection, with its mask's logits."""

    def __init__(self):
        import transformers

        super().__init__()
        backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
        sizes = {"num_labels": 3, "num_queries": 10, "train_num_points": 64, **FEWER_LAYERS}
        config = transformers.Mask2FormerConfig(backbone_config=backbone, **sizes)
        self.model = transformers.Mask2FormerForUniversalSegmentation(config)

    def forward(self, images, targets=None):
        if not self.training:
            raw = self.model(*pixels_and_mask(images))
            pairs = zip(raw.class_queries_logits.softmax(2), raw.masks_queries_logits, strict=True)
            return [{"scores": scores, "masks": masks} for scores, masks in pairs]
        masks = [
            F.pad(one["masks"].float(), (0, PADDED[1] - w, 0, PADDED[0] - h))
            for one, (h, w) in zip(targets, SIZES, strict=True)
        ]
        classes = [one["labels"] for one in targets]
        return {"loss": self.model(padded(images), mask_labels=masks, class_labels=classes).loss.sum()}


def unsettled(model):
    """Deformable attention starts with weights of 0, and its samples on the cells, where their slopes jump."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 2 and not parameter.any():
                parameter.normal_(std=0.02)
    return model


FEWER_LAYERS = {"encoder_layers": 2, "decoder_layers": 3}
UNTRAINED = {"weights_backbone": None, "num_classes": 3}
SMALL = {**UNTRAINED, "min_size": PADDED[0], "max_size": PADDED[1]}
ONE_STAGE = {"score_thresh": 0.0, "topk_candidates": 20}
TWO_STAGES = {
    **SMALL,
    "rpn_post_nms_top_n_train": 24,
    "rpn_post_nms_top_n_test": 12,
    "rpn_score_thresh": 0.0,
    "box_batch_size_per_image": 16,
    "box_score_thresh": 0.0,
}


def rcnn(make, width=64, **options):
    """With narrower heads, which would otherwise take most of the software device's time."""
    model = make(**TWO_STAGES, **options)
    heads = model.roi_heads
    heads.box_head = faster_rcnn.TwoMLPHead(256 * 7 * 7, width)
    heads.box_predictor = faster_rcnn.FastRCNNPredictor(width, 3)
    if heads.has_mask():
        heads.mask_head = mask_rcnn.MaskRCNNHeads(256, [width] * 4, 1)
        heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(width, width, 3)
    if heads.has_keypoint():
        heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(256, [width] * 8)
        heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(width, 2)
    return model


def ssdlite():
    model = detection.ssdlite320_mobilenet_v3_large(**UNTRAINED, **ONE_STAGE)
    model.transform.fixed_size = 128, 128
    return model


MODELS = {
    "Faster R-CNN": lambda: rcnn(detection.fasterrcnn_mobilenet_v3_large_fpn),
    "Mask R-CNN": lambda: rcnn(detection.maskrcnn_resnet50_fpn, box_detections_per_img=5),
    "Keypoint R-CNN": lambda: rcnn(detection.keypointrcnn_resnet50_fpn, box_detections_per_img=3),
    "RetinaNet": lambda: detection.retinanet_resnet50_fpn(**SMALL, **ONE_STAGE),
    "FCOS": lambda: detection.fcos_resnet50_fpn(**SMALL, **ONE_STAGE),
    "SSDlite": ssdlite,
    "YOLOv8": Yolo,
    "YOLO11": lambda: Yolo("yolo11n.yaml"),
    "YOLO11 segment": lambda: Yolo("yolo11n-seg.yaml", "SegmentationModel"),
    "YOLO11 pose": lambda: Yolo("yolo11n-pose.yaml", "PoseModel", data_kpt_shape=(2, 3)),
    "DETR": lambda: Detr("Detr", use_pretrained_backbone=False, init_std=0.05),
    "RT-DETR": lambda: unsettled(Detr("RTDetr", decoder_layers=3, num_denoising=0)),
    "Deformable DETR": lambda: unsettled(
        Detr("DeformableDetr", use_pretrained_backbone=False, disable_custom_kernels=True, **FEWER_LAYERS)
    ),
    "Mask2Former": lambda: unsettled(Mask2Former()),
}


def batch_norms(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]


def build(name):
    """Batch norm is fitted to the batch, and later frozen, so that activations neither vanish nor blow up."""
    torch.manual_seed(0)
    model = MODELS[name]().train()
    for norm in batch_norms(model):
        norm.momentum = 1.0
        torch.nn.init.constant_(norm.weight, 0.3)
        torch.nn.init.constant_(norm.bias, 0.3)  # with half its units off, a deep untrained network is chaotic
    with torch.no_grad():
        model(*batch("cpu"))
    return model


def losses(model, images, targets):
    """The losses of a training step, in which every device samples the same boxes and points."""
    for norm in batch_norms(model.train()):
        norm.eval()
    model.zero_grad()

    def same_draw(count, device=None):
        return _randperm(count, generator=torch.Generator().manual_seed(count)).to(device)

    def same_points(*size, device=None):
        return _rand(*size, generator=torch.Generator().manual_seed(0)).to(device)

    with mock.patch("torch.randperm", same_draw), mock.patch("torch.rand", same_points):
        return list(model(images, targets).values())


def backward(model, images, targets):
    sum(terms := losses(model, images, targets)).backward()
    return terms


def answers(model, device, gain=1.0, inference=torch.inference_mode):
    """Detections, then the losses and gradients of two steps. In the second, an image has no boxes."""
    model = copy.deepcopy(model).to(device)
    images, _ = batch(device, gain)
    with inference():
        found = model.eval()(images)
    yield "detections", [{name: x.cpu().float() for name, x in one.items()} for one in found]
    for boxes in (2, 2), (2, 0):
        yield "losses", torch.stack([loss.detach().cpu() for loss in backward(model, *batch(device, gain, boxes))])
        yield "gradients", torch.cat([p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None])


def _set_distance(found, expected):
    """Near-ties may swap, so each detection is held against its nearest, with every field over its largest value."""
    if len(found["scores"]) != len(expected["scores"]):
        return 1.0
    rows = [
        torch.cat([(each[name] / x.abs().max().clamp(1e-30)).reshape(len(x), -1) for name, x in expected.items()], 1)
        for each in (found, expected)
    ]
    distances = (rows[0][:, None] - rows[1]).abs().amax(2)
    return torch.cat([distances.amin(0), distances.amin(1)]).max().item()


def distances(found, expected):
    """Yields each kind of answer with its relative error, as soon as `found` gives it."""
    for (kind, ours), (_, theirs) in zip(found, expected, strict=True):
        if kind == "detections":
            errors = torch.tensor(list(map(_set_distance, ours, theirs)))
        else:
            errors = (ours - theirs).norm() / theirs.norm()
        yield kind, errors.nan_to_num(torch.inf).max().item()


def reference(model):
    """The CPU's answers, and the error allowed in each: 1e-3, or three times what a gain of 1 ± 1e-6 does to it."""
    expected = list(answers(model, "cpu"))
    moved = [distances(answers(model, "cpu", gain), expected) for gain in (1 - 1e-6, 1 + 1e-6)]
    return expected, [max(1e-3, 3 * down, 3 * up) for (_, down), (_, up) in zip(*moved, strict=True)]

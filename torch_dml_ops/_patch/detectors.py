"""Our kernels behind torchvision's detectors, and their post-processing in one wait for the GPU.

The best rows are picked where they are, and the library's own code then runs on those few, on the CPU.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from .._backend import is_eager, needs_gradient
from .._directml import owns
from .._directml.aten.indexed import Places, gather
from .._directml.operators.pack import in_one_trip
from .._directml.runtime import memory
from .._directml.runtime.probes import noise
from .._ops.nms import batched_nms
from .._ops.paste_masks import paste_masks
from .._ops.pool_pyramid import pool_pyramid
from .swap import Swap

_WHY = "few boxes are left, and choosing among them would wait for the GPU again and again"
_CANDIDATES = 4  # for each detection that SSD may give, at the first try


def _is_torchvisions(value: Any) -> bool:
    """A subclass's own code may want all the rows, or hold tensors on the GPU."""
    return getattr(value, "__module__", "").startswith("torchvision.")


def _on_the_cpu(step: Callable[..., Any], *args: Any) -> Any:
    leaves, structure = tree_flatten(args)
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    if (first := tensors[0]).is_cpu:
        return step(*args)
    dtype = (
        torch.float32 if first.dtype is torch.float16 and torch.is_autocast_enabled(first.device.type) else first.dtype
    )

    def run(*copies: Tensor) -> Any:
        wide = (each.float() if each.dtype is torch.float16 else each for each in copies)
        results = step(*tree_unflatten([next(wide) if isinstance(x, Tensor) else x for x in leaves], structure))
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, results)

    if needs_gradient(tensors):
        return tree_map_only(Tensor, lambda x: x.to(first.device), run(*(each.cpu() for each in tensors)))
    return in_one_trip("postprocess_detections", _WHY, first.device, run, *tensors)


def _best_rows(scores: Tensor, count: int, *tensors: Tensor) -> list[Tensor]:
    """Of [images, rows, columns], those with the highest of the [images, rows] scores."""
    if scores.shape[1] <= count:
        return list(tensors)
    index = scores.detach().topk(count).indices.sort().values[..., None]  # in their order, which decides ties

    def rows_of(x: Tensor) -> Tensor:
        shape = len(x), count, x.shape[2]
        if x.is_cpu or needs_gradient([x]) or x.dtype is torch.float64:
            return x.gather(1, index.expand(shape))
        # torch's gather would wait for the GPU, to check the indices.
        return gather(
            x.new_empty(shape), Places(x, shape, (x.stride(0), 0, x.stride(2)), index, x.stride(1), x.shape[1])
        )

    return list(map(rows_of, tensors))


def _filter_proposals(
    original: Any, self: Any, proposals: Any, objectness: Any, image_shapes: Any, num_anchors_per_level: Any
) -> Any:
    if not _is_torchvisions(self._get_top_n_idx):
        return None
    scores = objectness.detach().reshape(len(proposals), -1, 1)
    levels = zip(scores.split(num_anchors_per_level, 1), proposals.split(num_anchors_per_level, 1), strict=True)
    best = [_best_rows(own[..., 0], self.pre_nms_top_n(), boxes, own) for own, boxes in levels]

    def step(best: list[list[Tensor]]) -> Any:
        boxes, scores = (torch.cat(parts, 1) for parts in zip(*best, strict=True))
        return original(self, boxes, scores, image_shapes, [each.shape[1] for each, _ in best])

    return _on_the_cpu(step, best)


def _of_regions(
    original: Any, self: Any, class_logits: Any, box_regression: Any, proposals: Any, image_shapes: Any
) -> Any:
    step = partial(original, self, image_shapes=image_shapes)
    return _on_the_cpu(step, class_logits, box_regression, proposals) if _is_torchvisions(self.box_coder) else None


def _of_levels(original: Any, self: Any, head_outputs: Any, anchors: Any, image_shapes: Any) -> Any:
    """RetinaNet and FCOS. A level's best candidates lie in the rows whose own best ones are highest."""
    if not _is_torchvisions(self.box_coder):
        return None
    names, levels = list(head_outputs), []
    for level, logits in enumerate(head_outputs["cls_logits"]):
        scores = logits.detach().amax(2).float()
        if "bbox_ctrness" in head_outputs:
            scores = scores.sigmoid() * head_outputs["bbox_ctrness"][level].detach()[..., 0].sigmoid()
        tensors = *(head_outputs[name][level] for name in names), torch.stack([each[level] for each in anchors])
        levels.append(_best_rows(scores, self.topk_candidates, *tensors))

    def step(levels: list[list[Tensor]]) -> Any:
        *outputs, boxes = map(list, zip(*levels, strict=True))
        return original(self, dict(zip(names, outputs, strict=True)), list(zip(*boxes, strict=True)), image_shapes)

    return _on_the_cpu(step, levels)


def _best_of_all_classes(self: Any, scores: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """A box's fate rests only on better ones. So the best few are tried first, and more only if too few are kept."""
    flat, count = scores.flatten(), _CANDIDATES * max(self.detections_per_img, 1)
    while True:
        best, places = flat.topk(min(count, len(flat)))
        is_last = count >= len(flat) or bool(best[-1] <= self.score_thresh)
        labels = places % scores.shape[1] + 1
        by_class = labels.sort(stable=True)
        ranks = torch.arange(len(best), device="cpu") - torch.searchsorted(by_class.values, by_class.values)
        ranks = ranks.scatter(0, by_class.indices, ranks)
        chosen = (best > self.score_thresh) & (ranks < self.topk_candidates)
        found = {"boxes": boxes[places[chosen] // scores.shape[1]], "scores": best[chosen], "labels": labels[chosen]}
        kept = batched_nms(found["boxes"], found["scores"], found["labels"], self.nms_thresh)
        if is_last or len(kept) >= self.detections_per_img:
            return {name: each[kept[: self.detections_per_img]] for name, each in found.items()}
        count *= _CANDIDATES


def _of_classes(original: Any, self: Any, head_outputs: Any, image_anchors: Any, image_shapes: Any) -> Any:
    """SSD, without its loop over the classes."""
    from torchvision.ops import clip_boxes_to_image

    def step(logits: Tensor, codes: Tensor, anchors: list[Tensor]) -> Any:
        return [
            _best_of_all_classes(self, scores[:, 1:], clip_boxes_to_image(self.box_coder.decode_single(*coded), shape))
            for scores, shape, *coded in zip(logits.softmax(-1), image_shapes, codes, anchors, strict=True)
        ]

    tensors = head_outputs["cls_logits"], head_outputs["bbox_regression"], image_anchors
    return _on_the_cpu(step, *tensors) if _is_torchvisions(self.box_coder) else None


def _pool(
    original: Any, x_filtered: Any, boxes: Any, output_size: Any, sampling_ratio: Any, scales: Any, mapper: Any
) -> Any:
    if len(x_filtered) < 2 or not _is_torchvisions(mapper) or not scales or len({x.dtype for x in x_filtered}) > 1:
        return None
    ends = 2.0**-mapper.k_min, 2.0**-mapper.k_max
    if mapper.eps != 1e-6 or ends != (scales[0], scales[-1]) or not 0 <= mapper.k_max - mapper.k_min < len(scales):
        return None
    options = {"sampling_ratio": sampling_ratio, "canonical_size": mapper.s0, "canonical_level": mapper.lvl0}
    return pool_pyramid(x_filtered, boxes, output_size, scales, **options)


def _batched_nms(original: Any, boxes: Any, scores: Any, idxs: Any, iou_threshold: Any) -> Any:
    fits = boxes.is_floating_point() and scores.is_floating_point() and idxs.dtype is not torch.bool
    fits = fits and boxes.shape == (len(boxes), 4) and scores.shape == idxs.shape == boxes.shape[:1]
    return batched_nms(boxes, scores, idxs, iou_threshold) if fits else None


def _paste(original: Any, masks: Any, boxes: Any, img_shape: Any, padding: Any = 1) -> Any:
    return paste_masks(masks, boxes, img_shape, padding) if masks.dim() == 4 and masks.shape[1] == 1 else None


def _example(kind: Callable[..., Any], *, centred: bool = False) -> list[Any]:
    from torchvision.models.detection import _utils, rpn
    from torchvision.ops import poolers

    boxes, logits = (noise((2, 40, 2, 2)) * 40 + 40).sort(2).values.flatten(2), noise((3, 2, 40, 5))[2] * 3
    codes, shapes = boxes.flip(1) / 200, [(70, 80), (60, 75)]
    model = SimpleNamespace(score_thresh=0.2, nms_thresh=0.5, topk_candidates=9, detections_per_img=7, min_size=1)
    model.box_coder = _utils.BoxLinearCoder() if centred else _utils.BoxCoder((1, 1, 1, 1))
    outputs = {"cls_logits": logits, "bbox_regression": codes} | ({"bbox_ctrness": codes[..., :1]} if centred else {})
    if kind is _filter_proposals:
        return [
            rpn.RegionProposalNetwork(None, None, 0, 0, 0, 0, {"training": 9}, {"training": 7}, 0.5),
            boxes,
            logits[..., 0],
            shapes,
            [30, 10],
        ]
    return {
        _of_regions: [model, logits.flatten(0, 1), codes.flatten(0, 1).repeat(1, 5), list(boxes), shapes],
        _of_levels: [model, {k: x.split(30, 1) for k, x in outputs.items()}, [x.split(30) for x in boxes], shapes],
        _of_classes: [model, outputs, list(boxes), shapes],
        _pool: [
            [noise((2, 2, n, n)) for n in (8, 4)],
            list(boxes),
            (2, 2),
            2,
            [1 / 8, 1 / 16],
            poolers.LevelMapper(3, 4, 30),
        ],
        _batched_nms: [boxes[0], logits[0, :, 0], logits[0].argmax(1), 0.3],
        _paste: [noise((3, 1, 4, 4)), boxes[0, :3], shapes[0]],
    }[kind]


def _swap(ours: Callable[..., Any], **options: bool) -> Swap:
    def serve(original: Any, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        is_here = all(each.is_cpu or (owns(each) and memory.has_true_views) for each in tensors)
        return ours(original, *args) if tensors and is_here and is_eager(tensors) else None

    return Swap(partial(ours, None), serve, lambda: [_example(ours, **options)])


_DETECTION = "torchvision.models.detection"
SWAPS = {
    "torchvision.ops.boxes": {"batched_nms": _swap(_batched_nms)},
    "torchvision.ops.poolers": {"_multiscale_roi_align": _swap(_pool)},
    f"{_DETECTION}.rpn": {"RegionProposalNetwork.filter_proposals": _swap(_filter_proposals)},
    f"{_DETECTION}.roi_heads": {
        "RoIHeads.postprocess_detections": _swap(_of_regions),
        "paste_masks_in_image": _swap(_paste),
    },
    f"{_DETECTION}.retinanet": {"RetinaNet.postprocess_detections": _swap(_of_levels)},
    f"{_DETECTION}.fcos": {"FCOS.postprocess_detections": _swap(_of_levels, centred=True)},
    f"{_DETECTION}.ssd": {"SSD.postprocess_detections": _swap(_of_classes)},
}

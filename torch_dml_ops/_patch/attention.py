"""deformable_attention, in the place of the functions that model libraries build from grid_sample."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._directml import owns
from .._directml.runtime.probes import noise
from .._ops.deformable_attention import deformable_attention
from .swap import Swap

# A form has the parameters of a library's function. It returns deformable_attention's arguments for them, or None for
# a call that is something else.
Form = Callable[..., tuple[Any, ...] | None]


def _function(value: Any, value_spatial_shapes: Any, sampling_locations: Any, attention_weights: Any) -> Any:
    points = None
    if sampling_locations.dim() == 5:  # later Ultralytics has the levels' points on one axis
        points = [sampling_locations.shape[3] // len(value_spatial_shapes)] * len(value_spatial_shapes)
    return value, value_spatial_shapes, sampling_locations, attention_weights, points


def _second_version(
    value: Any,
    value_spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    num_points_list: Any,
    method: str = "default",
) -> Any:
    arguments = value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list
    return arguments if method == "default" else None


def _module(
    self: Any,
    value: Any,
    value_spatial_shapes: Any,
    value_spatial_shapes_list: Any,
    level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
    im2col_step: int,
) -> Any:
    return value, value_spatial_shapes_list, sampling_locations, attention_weights, None


def _rf_detr(
    value: Any,
    value_spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    value_spatial_shapes_hw: Any = None,
    grid_sample: Any = None,
) -> Any:
    """Its values are [N, heads, depth, cells], and its weights have the levels' points on one axis."""
    shapes, weights = (
        value_spatial_shapes_hw or value_spatial_shapes,
        attention_weights.reshape(sampling_locations.shape[:-1]),
    )
    return _function(value.permute(0, 3, 1, 2), shapes, sampling_locations, weights)


def _serve(form: Form, original: Any, *args: Any) -> Tensor | None:
    ours = form(*args)
    if ours is None or not (ours[0].is_cpu or owns(ours[0])):
        return None
    value, *others = ours
    if value.dtype is not torch.float64 and torch.is_autocast_enabled(value.device.type):
        value = value.float()  # as the library's result is
    return deformable_attention(value, *others)


def _example(form: Form, flat: bool) -> list[Any]:
    """With the levels' points on one axis or on two."""
    shapes, points = [(3, 4), (2, 1)], [1, 3] if form is _second_version else [2, 2]
    sizes = (2, 5, 2, 4) if flat else (2, 5, 2, 2, 2)
    example = {
        "value": noise((2, 2, 3, 14) if form is _rf_detr else (2, 14, 2, 3)),
        "value_spatial_shapes": torch.tensor(shapes, device="cpu"),
        "value_spatial_shapes_list": shapes,
        "sampling_locations": noise((*sizes, 2)) * 0.7 + 0.5,
        "attention_weights": noise(sizes),
        "num_points_list": points,
    }
    return [
        example.get(name) for name, each in inspect.signature(form).parameters.items() if each.default is each.empty
    ]


def _swap(form: Form) -> Swap:
    return Swap(form, partial(_serve, form), lambda: [_example(form, flat) for flat in (False, True)])


# Each version of transformers has some of these models, and each model one of these names.
_MODELS = (
    *("d_fine", "deformable_detr", "deimv2", "deprecated.deta", "grounding_dino", "lw_detr", "mask2former"),
    *("mm_grounding_dino", "omdet_turbo", "oneformer", "pp_doclayout_v2", "pp_doclayout_v3", "pp_doclayout_v4"),
    *("rf_detr", "rt_detr", "rt_detr_v2"),
)
_IN_TRANSFORMERS: dict[str, Swap] = {
    "multi_scale_deformable_attention": _swap(_function),
    "multi_scale_deformable_attention_v2": _swap(_second_version),
    "MultiScaleDeformableAttention.forward": _swap(_module),
}
SWAPS: dict[str, dict[str, Swap]] = {
    **{f"transformers.models.{model}.modeling_{model.split('.')[-1]}": _IN_TRANSFORMERS for model in _MODELS},
    "ultralytics.nn.modules.utils": {"multi_scale_deformable_attn_pytorch": _swap(_function)},
    "mmcv.ops.multi_scale_deform_attn": {"multi_scale_deformable_attn_pytorch": _swap(_function)},
    "rfdetr.models.ops.functions.ms_deform_attn_func": {"ms_deform_attn_core_pytorch": _swap(_rf_detr)},
}

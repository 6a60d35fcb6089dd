"""Puts deformable_attention behind the functions that model libraries build from grid_sample, for patch().

A function keeps its identity and is given other code. So the change also reaches the modules that imported it by name
and the models that hold it, as D-FINE does, and those still pickle.
"""

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from .._directml import owns
from .._directml.runtime.probes import noise
from .._ops.deformable_attention import deformable_attention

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


# Each version of transformers has some of these models, and each model one of these names.
_MODELS = (
    *("d_fine", "deformable_detr", "deimv2", "deprecated.deta", "grounding_dino", "lw_detr", "mask2former"),
    *("mm_grounding_dino", "omdet_turbo", "oneformer", "pp_doclayout_v2", "pp_doclayout_v3", "pp_doclayout_v4"),
    *("rf_detr", "rt_detr", "rt_detr_v2"),
)
_IN_TRANSFORMERS: dict[str, Form] = {
    "multi_scale_deformable_attention": _function,
    "multi_scale_deformable_attention_v2": _second_version,
    "MultiScaleDeformableAttention.forward": _module,
}
LIBRARIES: dict[str, dict[str, Form]] = {
    **{f"transformers.models.{model}.modeling_{model.split('.')[-1]}": _IN_TRANSFORMERS for model in _MODELS},
    "ultralytics.nn.modules.utils": {"multi_scale_deformable_attn_pytorch": _function},
    "mmcv.ops.multi_scale_deform_attn": {"multi_scale_deformable_attn_pytorch": _function},
}


def _is_exporting() -> bool:
    """Before torch 2.7, only the stack tells an export from a compilation."""
    return any(frame.f_globals.get("__name__") == "torch.export" for frame, _ in traceback.walk_stack(None))


_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]  # or marking it would import Dynamo


def _is_being_saved() -> bool:
    """A traced or exported program should not come to need this package because a patch was in force."""
    return torch.jit.is_tracing() or (torch.compiler.is_compiling() and _is_exporting())


class _Replacement:
    def __init__(self, function: Any, form: Form) -> None:
        self.function, self.form = function, form
        self.original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        self.original.__annotations__ = function.__annotations__
        # The new code finds us among the library's globals. It keeps the parameters, which torch.compile remembers.
        name, parameters = f"_torch_dml_ops_{function.__name__}", ", ".join(inspect.signature(form).parameters)
        function.__globals__[name] = self.call
        self.relay = eval(f"lambda {parameters}: {name}({parameters})").__code__.replace(co_name=function.__name__)

    def call(self, *args: Any) -> Tensor:
        ours = None if any(isinstance(each, torch.fx.Proxy) for each in args) else self.form(*args)
        if ours is None or not (ours[0].is_cpu or owns(ours[0])) or _is_being_saved():
            return self.original(*args)
        value, *others = ours
        if value.dtype is not torch.float64 and torch.is_autocast_enabled(value.device.type):
            value = value.float()  # as the library's result is
        return deformable_attention(value, *others)

    def switch(self, on: bool) -> None:
        if on:
            self.function.__wrapped__ = self.original  # for inspect, and so for TorchScript
        else:
            vars(self.function).pop("__wrapped__", None)
        self.function.__code__ = self.relay if on else self.original.__code__


def _agrees(function: Any, form: Form, flat: bool) -> bool:
    """Whether it gives our result for a small input, with the levels' points on one axis or on two."""
    shapes, points = [(3, 4), (2, 1)], [1, 3] if form is _second_version else [2, 2]
    sizes = (2, 5, 2, 4) if flat else (2, 5, 2, 2, 2)
    example = {
        "value": noise((2, 14, 2, 3)),
        "value_spatial_shapes": torch.tensor(shapes, device="cpu"),
        "value_spatial_shapes_list": shapes,
        "sampling_locations": noise((*sizes, 2)) * 0.7 + 0.5,
        "attention_weights": noise(sizes),
        "num_points_list": points,
    }
    needed = [name for name, each in inspect.signature(form).parameters.items() if each.default is each.empty]
    args = [example.get(name) for name in needed]
    try:
        with torch.autocast("cpu", enabled=False):
            theirs, ours = function(*args), deformable_attention(*form(*args) or ())
        return theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5)
    except Exception:  # it is someone else's code, on an input that it may not expect
        return False


def _why_left_alone(function: Any, form: Form) -> str | None:
    def parameters(each: Any) -> list[tuple[Any, ...]]:
        return [(one.name, one.kind, one.default) for one in inspect.signature(each).parameters.values()]

    if type(function) is not FunctionType or function.__closure__ or hasattr(function, "__wrapped__"):
        return "something else has wrapped it"
    if parameters(function) != parameters(form):
        return "it has other parameters than the versions that we know"
    if not any(_agrees(function, form, flat) for flat in (False, True)):
        return "it does not give deformable_attention's result"
    return None


_lock = threading.RLock()
_on = False
_unchecked: list[ModuleType] = []
_replacements: list[_Replacement] = []


def _check(module: ModuleType) -> None:
    for name, form in LIBRARIES[module.__name__].items():
        try:
            function = attrgetter(name)(module)
        except AttributeError:
            continue
        if reason := _why_left_alone(function, form):
            warnings.warn(f"torch_dml_ops: patch() leaves {module.__name__}.{name} as it is: {reason}", stacklevel=2)
        else:
            _replacements.append(_Replacement(function, form))


def _bring_up_to_date() -> None:
    while _on and _unchecked:
        _check(_unchecked.pop())
    for replacement in _replacements:
        replacement.switch(_on)


def _on_import(module: ModuleType) -> None:
    with _lock:
        _unchecked.append(module)
        _bring_up_to_date()


@cache
def _watch_imports() -> None:
    for name in LIBRARIES:
        wrapt.register_post_import_hook(_on_import, name)


def switch(on: bool) -> None:
    """Replace the functions of the libraries that are imported, now or later; or give them their own code back."""
    global _on
    with _lock:
        _watch_imports()
        _on = on
        _bring_up_to_date()

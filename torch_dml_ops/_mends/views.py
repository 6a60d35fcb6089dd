"""torch-directml's views lose writes, misplace gradients, and raise under `inference_mode`.

`aliases` mends the lost writes, for the views that torch-directml's own kernels take as well.
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled
from torch._C import _is_view_replay_enabled, _set_view_replay_enabled

from .._directml import aliases
from .._originals import Kernel, original, overload

MOST_AXES = 5  # of torch-directml's kernels
_thread = threading.local()


def _view(name: str, input: Tensor, *args: Any) -> Tensor:
    if not aliases.prepared:
        aliases.prepare(input)
    # Autograd finds a view in its base by storage_offset(), which is always 0 here, unless it replays the view.
    # It reads this setting of the thread's just after we return.
    if not _is_view_replay_enabled():
        _set_view_replay_enabled(True)
        _thread.replaying = True
    # A view is an inference tensor if its base is one. torch-directml goes by the mode.
    if input.is_inference() is is_inference_mode_enabled():
        return original(name)(input, *args)
    with torch._C._InferenceMode(input.is_inference()):
        return original(name)(input, *args)


def stop_replaying() -> None:
    if vars(_thread).pop("replaying", False):
        _set_view_replay_enabled(False)


def _as_strided(input: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> Tensor:
    if not offset or 0 in size:
        return _view("aten::as_strided", input, size, stride, None)
    if len(size) > MOST_AXES or 0 in stride:  # it would be written back wrongly, so write back all that it spans
        span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        return _as_strided(_as_strided(input, [span], [1], offset), size, stride)
    # The view holds the tensor that it is given: that would keep its graph alive, and follow it to new `.data`.
    return _view("aten::as_strided", input.data, size, stride, offset)


def _as_strided_(input: Tensor, *geometry: Any) -> Tensor:
    """torch-directml also reshapes every tensor that was detached from this one."""
    input.data = _as_strided(input, *geometry)
    return input


def _from_slices(name: str) -> Kernel:
    """torch-directml's parts are copies."""
    return partial(overload(name)._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)


# torch makes every other view, and reshapes in place, with these.
_VIEWS = "aten::view", "aten::_unsafe_view", "aten::_reshape_alias", "aten::alias", "aten::unfold"
KERNELS: dict[str, Kernel] = {
    "aten::as_strided": _as_strided,
    "aten::as_strided_": _as_strided_,
    **{name: partial(_view, name) for name in _VIEWS},
    **{name: _from_slices(name) for name in ("aten::split.Tensor", "aten::split_with_sizes")},
}

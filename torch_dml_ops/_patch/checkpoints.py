"""Tensors on DirectML are saved as the CPU's are, so their files open anywhere.

The adapter's name goes among a tensor's metadata, where torch ignores what it does not know. A load under patch()
finds it there, and puts the tensor back. torch's own way, a tag on the storage, fails on a machine without the device.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch_directml
from torch import Tensor, TypedStorage, UntypedStorage, serialization

from .storage import DEVICE_TYPE, Storage, is_opaque

_reduce, _rebuild = Tensor._reduce_ex_internal, torch._utils._rebuild_tensor_v2
_restorer = serialization._get_restore_location
_PRIORITY = 19  # before torch's own functions for this device


def _reduce_with_storage(self: Tensor, protocol: int) -> Any:
    if not is_opaque(self):
        return _reduce(self, protocol)
    torch.utils.hooks.warn_if_has_hooks(self)
    geometry = self.storage_offset(), tuple(self.shape), self.stride()
    metadata = {str(self.device): True}
    return _rebuild_where_it_was, (self._typed_storage(), *geometry, self.requires_grad, OrderedDict(), metadata)


def _tag(storage: Any) -> str | None:
    return "cpu" if isinstance(storage, Storage) else None


def _upload(storage: Any, location: str) -> Any:
    return storage.to(device=torch.device(location)) if location.startswith(DEVICE_TYPE) else None


def _restorer_that_marks(map_location: Any) -> Callable[[UntypedStorage, str], UntypedStorage]:
    """Marks the storages whose place the caller has left to the file."""
    restore = _restorer(map_location)

    def restore_and_mark(storage: UntypedStorage, location: str) -> UntypedStorage:
        storage = restore(storage, location)
        vars(storage)["_directml_places"] = map_location or {}
        return storage

    return restore_and_mark if map_location is None or isinstance(map_location, dict) else restore


def _exists(adapter: str) -> bool:
    return (torch.device(adapter).index or 0) < torch_directml.device_count()


@wraps(_rebuild)  # files name torch's function
def _rebuild_where_it_was(storage: TypedStorage, *args: Any, **options: Any) -> Tensor:
    metadata = args[5] if len(args) > 5 else None
    home = next((key for key in metadata or () if key.startswith(DEVICE_TYPE)), None)
    places = vars(storage._untyped_storage).pop("_directml_places", None) if home else None
    if home and places is not None and (home in places or _exists(home)):
        # In place, because other tensors share it, and the older format fills it afterwards.
        place = str(places.get(home, home))
        storage._untyped_storage = serialization.default_restore_location(storage._untyped_storage.cpu(), place)
    return _rebuild(storage, *args, **options)


def install() -> None:
    if not any(tagger is _tag for _, tagger, _ in serialization._package_registry):
        serialization.register_package(_PRIORITY, _tag, _upload)
    serialization._get_restore_location = _restorer_that_marks
    torch._utils._rebuild_tensor_v2 = _rebuild_where_it_was
    torch._weights_only_unpickler._get_allowed_globals.cache_clear()
    Tensor._reduce_ex_internal = _reduce_with_storage  # type: ignore[method-assign, assignment]

"""A storage for DirectML's tensors, which have none. Whatever saves a model finds its shared weights by storage."""

from functools import cache, partial, wraps
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, TypedStorage, UntypedStorage
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet, StorageBase, TensorBase

from .._directml.runtime import memory
from .._directml.runtime.bridge import owns
from .._registry import register
from .tensors import extent

DEVICE_TYPE = "privateuseone"
_WORD = 4  # an allocation is a whole number of these
_has_storage, _wrap = torch._C._has_storage, TypedStorage._new_wrapped_storage
_typed = Tensor.storage
_OFFSET_BITS = 36  # enough for any byte of an allocation


class Storage(UntypedStorage):
    """An allocation on DirectML. To torch's C++ it is a meta storage, which has no memory to misread."""

    words: Tensor  # all of the allocation

    def __new__(cls, size: int = 0, *, device: torch.device) -> "Storage":
        if size < 0:
            raise RuntimeError(f"a storage cannot have {size} bytes")
        return _storage(torch.empty(size, dtype=torch.uint8, device=device))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.words.device

    def data_ptr(self) -> int:
        """A number that tells allocations apart. It is no address."""
        return memory.allocation(self.words) << _OFFSET_BITS if self.nbytes() else 0

    def new(self) -> Any:
        return Storage(device=self.device)

    def cpu(self) -> UntypedStorage:
        return self.words.cpu().untyped_storage()[: self.nbytes()] if self.nbytes() else UntypedStorage()

    def copy_(self, source: Any, non_blocking: bool | None = None) -> Any:
        if source.nbytes() != self.nbytes():
            raise RuntimeError(f"a storage of {self.nbytes()} bytes cannot take a copy of {source.nbytes()}")
        if isinstance(source, Storage):
            self._bytes().copy_(source._bytes())
            return self
        host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(source.cpu())
        if padding := self.words.nbytes - len(host):
            host = torch.cat([host, host.new_zeros(padding)])
        if len(host):
            self.words.copy_(host.view(torch.int32))
        return self

    def fill_(self, value: int) -> "Storage":
        self._bytes().fill_(value)
        return self

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            raise NotImplementedError("a storage on DirectML cannot be sliced: slice a tensor")
        return self._bytes()[index].item()

    def __setitem__(self, index: Any, value: int) -> None:
        self._bytes()[index] = value

    def resize_(self, size: int) -> NoReturn:
        raise NotImplementedError("a storage on DirectML cannot be resized: resize a tensor")

    def _byteswap(self, item_size: int) -> None:
        (host := self.cpu())._byteswap(item_size)
        self.copy_(host)

    def _bytes(self) -> Tensor:
        return self.words.view(torch.uint8)[: self.nbytes()]

    # torch's older file format, and pickle, use these two.
    def _write_file(self, *args: Any) -> None:
        self.cpu()._write_file(*args)

    def _set_from_file(self, *args: Any) -> "Storage":
        return self.copy_(UntypedStorage(self.nbytes())._set_from_file(*args))


# torch.save takes two tensors to share memory only if their storages are one object.
_storages: WeakValueDictionary[tuple[int, int], Storage] = WeakValueDictionary()


def _storage(tensor: Tensor) -> Storage:
    """Of the tensor's allocation."""
    key = memory.allocation(tensor), (size := memory.size(tensor))
    # resize_ can move a storage, and leave its address to another allocation.
    if (storage := _storages.get(key)) and memory.allocation(storage.words) == key[0]:
        return storage
    storage = _storages[key] = StorageBase.__new__(Storage, size, device="meta")  # type: ignore[call-arg]
    with torch._C._InferenceMode(False), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        line = torch.empty(0, dtype=torch.int32, device=tensor.device)
        memory.move_into(line, tensor)
        storage.words = line.as_strided([memory.capacity(tensor) // _WORD], [1], 0)
    return storage


def is_opaque(tensor: Tensor) -> bool:
    """Whether it is torch-directml's own tensor, and not a wrapper of one."""
    return not _has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor) and owns(tensor)


def untyped_storage(self: Tensor) -> UntypedStorage:
    if not is_opaque(self):
        return TensorBase.untyped_storage(self)
    with DisableTorchFunction():
        return _storage(self)


def data_ptr(self: Tensor) -> int:
    try:
        return TensorBase.data_ptr(self)
    except RuntimeError:
        if not is_opaque(self):
            raise
    return (memory.allocation(self) << _OFFSET_BITS) + extent(self)[0] if self.numel() else 0


def _new(cls: Any, *args: Any, **options: Any) -> UntypedStorage:
    """torch would ask DirectML for an allocator, and crash."""
    device = options.get("device")
    if device is None or isinstance(device, int) or torch.device(device).type != DEVICE_TYPE:
        return StorageBase.__new__(cls, *args, **options)
    host = UntypedStorage(*args)
    return Storage(host.nbytes(), device=torch.device(device)).copy_(host)


def _to(self: UntypedStorage, *, device: torch.device, non_blocking: bool = False) -> UntypedStorage:
    device = torch.device(device)
    if device == self.device:
        return self
    if device.type == DEVICE_TYPE:
        return Storage(self.nbytes(), device=device).copy_(self)
    return torch._utils._to(self.cpu() if isinstance(self, Storage) else self, device, non_blocking)


def set_(input: Tensor, source: UntypedStorage, offset: int = 0, size: Any = None, stride: Any = ()) -> Tensor:
    if not isinstance(source, Storage) or source.device != input.device:
        raise RuntimeError(f"set_: a tensor on {input.device} cannot take a storage on {source.device}")
    size = [source.nbytes() // input.itemsize] if size is None else size
    return move(input, source.words, size, stride or torch.empty(size, device="meta").stride(), offset)


def move(input: Tensor, other: Tensor, *geometry: Any) -> Tensor:
    """Makes it a view of the other's allocation. It stays an inference tensor, or an ordinary one."""
    line, start = input.as_strided([0], [1], 0), other.as_strided([0], [1], 0)
    memory.move_into(line, start)
    input.data = line.as_strided(*geometry)
    return input


def _wrapped(self: TypedStorage, storage: UntypedStorage) -> TypedStorage:
    if isinstance(storage, Storage):
        return TypedStorage(wrap_storage=storage, dtype=self.dtype, _internal=True)
    return _wrap(self, storage)


def _copy_with_meta(target: Tensor, source: Any, *options: Any) -> Tensor:
    """torch.tensor(storage) copies from a meta tensor that it has put on the storage."""
    storage = TensorBase.untyped_storage(source) if type(source) is Tensor and source.is_meta else None
    if isinstance(storage, Storage):
        geometry = source.shape, source.stride(), source.storage_offset()
        return target.copy_(move(storage.words.new_empty(0, dtype=source.dtype), storage.words, *geometry))
    source = source if isinstance(source, Tensor) else torch.tensor(source, device="cpu")  # it stood for a number
    return torch.ops.aten.copy_.default.redispatch(DispatchKeySet(DispatchKey.CPU), target, source, *options)


_serve_meta_copies = cache(partial(register, "aten::copy_", DispatchKey.Meta, _copy_with_meta))


@wraps(_typed)
def _typed_storage(self: Tensor) -> TypedStorage:
    """Only a program that calls this deprecated method needs the kernel above."""
    if is_opaque(self):
        _serve_meta_copies()
    return _typed(self)


def _refuse_to_share(storage: Storage) -> NoReturn:
    raise RuntimeError("DirectML cannot share a tensor with another process: send a copy on the CPU")


def install() -> None:
    Storage.__name__ = "UntypedStorage"  # torch.save names a storage by its class
    ForkingPickler.register(Storage, _refuse_to_share)
    for owner, name, method in (
        (Tensor, "untyped_storage", untyped_storage),
        (Tensor, "storage", _typed_storage),
        (Tensor, "data_ptr", data_ptr),
        (torch, "is_storage", lambda value: type(value) in (Storage, *torch._storage_classes)),
        (torch._C, "_has_storage", lambda tensor: _has_storage(tensor) or is_opaque(tensor)),  # deepcopy asks
        (UntypedStorage, "__new__", staticmethod(_new)),
        (UntypedStorage, "to", _to),
        (TypedStorage, "_new_wrapped_storage", _wrapped),
    ):
        setattr(owner, name, method)

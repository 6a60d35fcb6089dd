"""What libraries ask of any accelerator's module, which `torch.get_device_module` gives them."""

import torch
import torch_directml
from torch import Tensor

from .._directml.operators.resample_passes import filters_of
from .._directml.runtime.bridge import lock
from .._directml.runtime.route import adapter_or_reason
from . import dispatcher
from .storage import DEVICE_TYPE

Device = torch.device | str | int | None
_POOLED = 512  # without tiled resources, torch-directml keeps the last so many buffers that were freed


def _chosen(device: Device) -> torch.device | None:
    """By default the adapter of the process's first tensor, so that none is started only to be waited for."""
    if device is None:
        return dispatcher.first_device
    device = torch.device(DEVICE_TYPE, device) if isinstance(device, int) else torch.device(device)
    if device.type != DEVICE_TYPE:
        raise ValueError(f"device must be one of DirectML's, not {device}")
    return dispatcher.first_device if device.index is None else torch_directml.device(device.index)


def synchronize(device: Device = None) -> None:
    """Wait until the adapter has done all its work."""
    if device := _chosen(device):
        torch.empty(1, dtype=torch.float32, device=device).cpu()


def empty_cache(device: Device = None) -> None:
    """Free this package's tables and plans, and the buffers in torch-directml's pool if it has one."""
    if not (device := _chosen(device)):
        return
    with lock:
        filters_of.cache_clear()  # type: ignore[attr-defined]
        if not isinstance(adapter := adapter_or_reason(device), str):
            adapter.forget()
    synchronize(device)  # until then, the queue holds the tensors that it uses
    crowd = [torch.empty(1, dtype=torch.float32, device=device) for _ in range(_POOLED)]
    crowd.clear()  # these push all others out of the pool


def get_rng_state(device: Device = None) -> Tensor:
    """The CPU's, where DirectML's random numbers are drawn."""
    return torch.get_rng_state()


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state.cpu())


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def install() -> None:
    for function in synchronize, empty_cache, get_rng_state, set_rng_state, manual_seed:
        setattr(torch_directml.PrivateUse1Module, function.__name__, function)

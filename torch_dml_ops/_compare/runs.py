"""One run of a copy of the model."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from .contents import tensors
from .copies import Guard, copy_inputs, copy_model
from .snapshots import Snapshot, snapshot


@contextlib.contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []  # DirectML draws from the CPU's generator
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _backward(output: Any) -> None:
    if not (roots := [each for each in tensors(output).values() if each.requires_grad]):
        raise ValueError("compare: backward is true, but none of the model's outputs requires a gradient")
    # Not ones, which a softmax or a normalisation would turn into zeros.
    generator = torch.Generator().manual_seed(0)
    weights = [(torch.rand(root.shape, generator=generator, device="cpu") + 0.5).to(root) for root in roots]
    torch.autograd.backward(roots, weights)


def run(
    model: nn.Module,
    inputs: tuple[Any, dict[str, Any]],
    device: torch.device,
    backward: bool,
    watch: Callable[[str, int, Any], None],
    *contexts: contextlib.AbstractContextManager[Any],
) -> dict[str, Snapshot]:
    """Calls watch(module's name, number of the call, output) as modules return. Gives the gradients."""
    calls: Counter[str] = Counter()

    @torch._disable_dynamo
    def returned(name: str, module: nn.Module, args: Any, output: Any) -> None:
        calls[name] += 1
        with _disable_current_modes():
            watch(name, calls[name], output)

    with _same_draws(device), contextlib.ExitStack() as stack:
        with torch.inference_mode(False):
            twin, (args, kwargs) = copy_model(model, device), copy_inputs(inputs, device)
        for name, module in twin.named_modules():
            if name:
                module.register_forward_hook(partial(returned, name), always_call=True)  # with None, if it raises
        for context in (torch.inference_mode(False) if backward else torch.no_grad(), *contexts, Guard(model)):
            stack.enter_context(context)
        returned("", twin, args, output := twin(*args, **kwargs))
        if not backward:
            return {}
        _backward(output)
    return {name: snapshot(parameter.grad) for name, parameter in twin.named_parameters()}

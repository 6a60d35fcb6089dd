"""What the tests of the operators that sample at free positions share."""

import math
from contextlib import contextmanager

import torch
from hypothesis import settings
from support import laid_out, random_values

SOME = settings(max_examples=settings().max_examples // 3)  # a case differentiates several tensors, on each device
EDGE_CASES = math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def positions(shape, spread, step, dtype, seed, wild=False):
    """Around 0. A third are whole steps, so that some lie on cells and edges, and if `wild` a few are edge cases."""
    values, choice = (random_values(shape, torch.float64, seed + i) for i in (1, 2))
    values = torch.where(choice > 0.43, (values * spread / step).round() * step, values * spread)
    if wild:
        kinds = (choice.abs() * 1000).long() % len(EDGE_CASES)
        values = torch.where(choice < -1.9, torch.tensor(EDGE_CASES, dtype=torch.float64)[kinds], values)
    return values.to(dtype)


def with_gradients(function, tensors, grad):
    """The output and each tensor's gradient, on the CPU. `grad(output)` gives the output's."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    output = function(*leaves)
    return [each.detach().cpu() for each in (output, *torch.autograd.grad(output, leaves, grad(output)))]


def both_laid_out(tensors, layout, device):
    """The tensors with other strides on the device, and their values on the CPU."""
    return zip(*(laid_out(each, layout, device) for each in tensors), strict=True)


def assert_all_near(actual, expected, dtypes):
    """Not finite in the same places, and elsewhere the same but for the rounding of sums, and then to the dtype."""
    for number, (ours, right, dtype) in enumerate(zip(actual, expected, dtypes, strict=True)):
        assert (ours.dtype, ours.shape) == (dtype, right.shape)
        finite = right.to(dtype).isfinite()
        assert torch.equal(ours.isfinite(), finite), f"result {number}"
        ours, right = ours.where(finite, 0).double(), right.where(finite, 0)
        size = max(1, right.abs().max().item()) if right.numel() else 1
        atol = (1e-12 if right.dtype == torch.float64 else 2e-5) * size
        torch.testing.assert_close({number: ours}, {number: right.double()}, rtol=torch.finfo(dtype).eps, atol=atol)

"""Sums in float32, extremes with their places, which keep NaN, and exact sums and products of integers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.adapter import Adapter
from ..runtime.bridge import Operand, Packed, Scratch
from ..runtime.probes import Pair, noise, probes, taken
from ..runtime.route import check_size, on_adapter, output_like
from .lines import Lines, type_of
from .strided import TYPES

_INPUT, _OUTPUT, _EXTRA = range(3)  # the tensors of a plan


def _reduce_steps(adapter: Adapter, operation: str, dtype: torch.dtype, whole: Lines) -> list[Packed]:
    def step(lines: Lines, input: Operand, earlier: Operand, output: Operand, places: Operand) -> Packed:
        fields = {"OPERATION": operation, "TYPE": dtype if dtype is torch.float32 else "any", "any_type": TYPES[dtype]}
        buffers = {"input": input, "earlier_places": earlier, "output": output, "places": places}
        return lines.step(adapter, "reduce", **fields, **buffers, has_earlier_places=bool(earlier))

    if (lines := whole.cut()).parts == 1:
        return [step(lines, _INPUT, None, _OUTPUT, _EXTRA)]
    between = Scratch(2 * lines.slots), Scratch(2 * lines.slots)
    return [step(lines, _INPUT, None, *between), step(lines.of_parts(), *between, _OUTPUT, _EXTRA)]


@on_adapter
def reduce(adapter: Adapter, input: Tensor, lines: Lines, operation: str, shape: Any) -> tuple[Tensor, Tensor]:
    """The "max" or "min" of each line and its place, or the "sum" or "product" of int64."""
    results = output_like(input, shape, input.dtype), output_like(input, shape, torch.int64)
    adapter.plan(_reduce_steps, operation, input.dtype, lines)(input, *results)
    return results


def totalling(adapter: Adapter, lines: Lines, term: str, dtype: torch.dtype, **fields: Any) -> Packed:
    """A step of totals.hlsl, which leaves pairs unless the fields say otherwise."""
    plain = {"is_last": False, "output_type": 0, "takes_root": False, "divisor": 1, "means": None, "has_means": False}
    plain |= {"mean_type": 0, "mean_count": lines.outer * lines.inner, "lines_per_mean": 1}
    return lines.step(adapter, "totals", TERM=term, TYPE=dtype, **plain | fields)


def _total_steps(
    adapter: Adapter, whole: Lines, term: str, dtypes: Any, has_means: bool, divisor: float, takes_root: bool
) -> list[Packed]:
    first = {"input": _INPUT, "means": _EXTRA, "has_means": has_means}
    last: dict[str, Any] = {"output": _OUTPUT, "is_last": True, "output_type": type_of(dtypes[1])}
    last |= {"divisor": divisor, "takes_root": takes_root}
    if (lines := whole.cut()).parts == 1:
        return [totalling(adapter, lines, term, dtypes[0], **first, **last)]
    pairs = Scratch(2 * lines.slots)
    return [
        totalling(adapter, lines, term, dtypes[0], output=pairs, **first),
        totalling(adapter, lines.of_parts(), "pairs", torch.float32, input=pairs, **last),
    ]


@on_adapter
def total(
    adapter: Adapter,
    input: Tensor,
    lines: Lines,
    out: Tensor,
    term: str = "plain",
    *,
    means: Tensor | None = None,
    divisor: float = 1,
    takes_root: bool = False,
) -> Tensor:
    """Each line's sum of "plain" floats, or of their "squares" about float32 `means`."""
    check_size(input.nbytes)
    plan = adapter.plan(_total_steps, lines, term, (input.dtype, out.dtype), means is not None, divisor, takes_root)
    plan(input, out, means)
    return out


@probes("reduce", exact=True)
def _(adapter: Adapter, operation: str, type: Any) -> Iterator[Pair]:
    x = noise((2, 2300, 19), type if type != "any" else torch.float16)
    x = x if operation in ("max", "min") else (x * 2**10).long() | 1
    expected = getattr(x, operation.removesuffix("uct"))(1)
    found = [taken(each) for each in reduce(x.to(adapter.device), Lines(*x.shape), operation, (2, 19))]
    yield from zip(found, expected, strict=True) if x.is_floating_point() else [(found[0], expected)]


@probes("totals")
def _(adapter: Adapter, term: str, type: torch.dtype) -> Iterator[Pair]:
    (x, other), pairs = (noise((2, 37, 70)) / 4).to(type), torch.zeros(37, 2, device="cpu").to(adapter.device)
    lines, buffers = Lines(37, 35 if term == "pairs" else 70), {"input": x, "second": other}
    uploaded = {name: each.clone().to(adapter.device) for name, each in buffers.items()}
    adapter.run(totalling(adapter, lines, term, type, output=pairs, **uploaded))
    x = x.float()
    sums = {"squares": x * x, "pairs": x[:, ::2], "moments": (x - x.mean(1, True)) ** 2, "slopes": x * other}
    yield taken(pairs)[:, int(term in ("moments", "slopes"))], sums.get(term, x).sum(1)

"""Where each mode places its samples, and how it weighs the cells around them. Positions round as torch's do."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .cache import cache_by_bytes
from .sampling import Axis, Rule
from .tables import Table, blocks, joined, running_total, weights_in_blocks

_LONGEST_STEP = 2.0**64  # takes every later sample past the end, yet overflows no float32

# torch's Linux builds fuse the multiply and subtract that place a half-pixel sample, and its Windows
# builds do not. That moves a few nearest samples to the next cell, such as number 20 of 41 from 2.
_probe = torch.arange(2, dtype=torch.float32, device="cpu").view(1, 1, 2)
_FUSED = bool(torch.nn.functional.interpolate(_probe, 41, mode="nearest-exact")[0, 0, 20])


def _step(axis: Axis, coordinates: str, real: Any) -> Any:
    """The cells from one sample to the next."""
    if coordinates == "align_corners":
        return real(axis.cells - 1) / real(axis.samples - 1) if axis.samples > 1 else real(0)
    return real(min(1 / axis.scale, _LONGEST_STEP)) if axis.scale else real(axis.cells) / real(axis.samples)


def _positions(axis: Axis, samples: np.ndarray, coordinates: str, real: Any) -> np.ndarray:
    step, samples = _step(axis, coordinates, real), samples.astype(real)
    if coordinates != "half_pixel":
        return step * samples
    # The product of two floats is exact in a double, so that rounds once, as a fused operation does.
    return (np.multiply(samples + 0.5, step, dtype=np.float64 if _FUSED else real) - 0.5).astype(real)


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, far * (distance < 2))


def _nearest_table(axis: Axis, samples: np.ndarray, coordinates: str, real: Any) -> Table:
    positions = np.maximum(_positions(axis, samples, coordinates, np.float32), 0) + (
        0 if coordinates == "asymmetric" else 0.5
    )
    cells = np.minimum(positions, np.float32(axis.cells - 1)).astype(np.int32)
    return Table(axis.cells, cells, np.arange(len(cells) + 1, dtype=np.int32), np.ones(len(cells), real))


def _linear_table(axis: Axis, samples: np.ndarray, coordinates: str, real: Any) -> Table:
    positions = np.minimum(np.maximum(_positions(axis, samples, coordinates, real), 0), real(axis.cells - 1))
    fractions, cells = positions - np.floor(positions), positions.astype(np.int32)
    pairs = int(cells.searchsorted(np.int32(axis.cells - 1)))  # the rest lie on the last cell
    weights = np.ones(len(cells) + pairs, real)
    weights[: 2 * pairs : 2], weights[1 : 2 * pairs : 2] = 1 - fractions[:pairs], fractions[:pairs]
    starts = np.arange(len(cells) + 1, dtype=np.int32)
    return Table(axis.cells, cells, starts + np.minimum(starts, pairs), weights)


def _cubic_table(axis: Axis, samples: np.ndarray, coordinates: str, real: Any) -> Table:
    """Four taps, of which those past an edge fall on its cell."""
    positions = np.minimum(_positions(axis, samples, coordinates, real), real(axis.cells))[:, None]
    taps = np.floor(positions).astype(np.int32) + np.arange(-1, 3, dtype=np.int32)
    cells = taps.clip(0, axis.cells - 1)
    first, starts = cells[:, 0].copy(), running_total(cells[:, 3] + 1 - cells[:, 0])
    places = cells + (starts[:-1] - first)[:, None]
    weights = np.bincount(places.ravel(), _cubic(-0.75, np.abs(taps - positions)).ravel())
    return Table(axis.cells, first, starts, weights.astype(real))


def _area_table(axis: Axis, samples: np.ndarray, coordinates: str, real: Any) -> Table:
    first = samples * axis.cells // axis.samples
    counts = -(-(samples + 1) * axis.cells // axis.samples) - first
    return Table(
        axis.cells, first.astype(np.int32), running_total(counts), np.repeat((1 / counts).astype(real), counts)
    )


def _antialiased_table(
    radius: int, weigh: Callable[[np.ndarray], np.ndarray], axis: Axis, samples: np.ndarray, coordinates: str, real: Any
) -> Table:
    """The filter stretches with the step, and is cut off at the edges. Cell j's centre is at j + 0.5."""
    step, samples = _step(axis, coordinates, real), samples.astype(real)
    centres = (step * samples + 0.5 if coordinates == "asymmetric" else step * (samples + 0.5)).astype(np.float64)
    stretch = max(float(step), 1.0)
    first, end = ((centres + side * radius * stretch + 0.5).clip(0, axis.cells).astype(np.int32) for side in (-1, 1))
    if coordinates != "align_corners":  # a sample past the edge repeats it
        past = centres > axis.cells
        centres[past], first[past] = axis.cells - 0.5, axis.cells - 1
    starts = running_total(end - first)
    weights, sums = np.empty(starts[-1], real), np.zeros(len(first))
    for block, outputs, counts, cells in weights_in_blocks(first, starts):
        weights[block] = part = weigh(np.abs(cells - (centres[outputs] - 0.5).repeat(counts)) / stretch)
        sums[outputs] += np.add.reduceat(part, counts.cumsum() - counts)
    for block, outputs, counts, _ in weights_in_blocks(first, starts):
        weights[block] /= sums[outputs].repeat(counts)
    return Table(axis.cells, first, starts, weights)


# Each gives the table of some neighbouring samples.
_TABLES: dict[str, Callable[[Axis, np.ndarray, str, Any], Table]] = {
    "nearest": _nearest_table,
    "linear": _linear_table,
    "cubic": _cubic_table,
    "area": _area_table,
    "linear-antialias": partial(_antialiased_table, 1, lambda distance: np.maximum(1 - distance, 0)),
    "cubic-antialias": partial(_antialiased_table, 2, partial(_cubic, -0.5)),
    "lanczos-antialias": partial(_antialiased_table, 3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


@cache_by_bytes
def table_of(axis: Axis, rule: Rule, adjoint: bool, dtype: torch.dtype) -> Table:
    """With weights in the dtype that `dtype` is summed in."""
    if adjoint:
        return table_of(axis, rule, False, dtype).transposed()
    real = np.float64 if dtype is torch.float64 else np.float32
    runs = (np.arange(block.start, block.stop, dtype=np.int64) for block in blocks(axis.samples))
    return joined([_TABLES[rule.mode](axis, samples, rule.coordinates, real) for samples in runs])


def tables_of(axes: Sequence[Axis], rule: Rule, adjoint: bool, dtype: torch.dtype) -> dict[int, Table]:
    """By dimension, from the end, for the axes that are not copied. In this order the values between stay fewest."""
    tables = [
        (dim, table_of(axis, rule, adjoint, dtype))
        for dim, axis in enumerate(axes, -len(axes))
        if not axis.is_copy(rule)
    ]
    return dict(sorted(tables, key=lambda item: item[1].outputs / item[1].inputs))

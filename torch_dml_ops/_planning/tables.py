"""An axis of a resample as a banded matrix, which is all that a kernel needs to know of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


def running_total(counts: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, dtype=np.int32, out=starts[1:])
    return starts


def runs(first: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Counts up from first[i], in the places from starts[i] to starts[i + 1]."""
    return np.arange(starts[-1], dtype=np.int32) + np.repeat(first - starts[:-1], np.diff(starts))


class Table(NamedTuple):
    """Output i is the dot product of weights[starts[i] : starts[i + 1]] and as many inputs from first[i] on."""

    inputs: int
    first: np.ndarray  # int32
    starts: np.ndarray  # int32
    weights: np.ndarray

    @property
    def outputs(self) -> int:
        return len(self.first)

    @property
    def counts(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]

    @property
    def most_taps(self) -> int:
        return int(self.counts.max())

    @property
    def nbytes(self) -> int:
        return self.first.nbytes + self.starts.nbytes + self.weights.nbytes

    def transposed(self) -> "Table":
        """The adjoint. It is banded too, because neither end of a window ever moves back."""
        inputs = np.arange(self.inputs, dtype=np.int32)
        first = np.searchsorted(self.first + self.counts, inputs, "right").astype(np.int32)
        counts = np.searchsorted(self.first, inputs, "right") - first
        starts = running_total(counts)
        places = (self.starts[:-1] - self.first)[runs(first, starts)] + np.repeat(inputs, counts)
        return Table(self.outputs, first, starts, self.weights[places])

    def in_steps(self, most_taps: int) -> Iterator["Table"]:
        """Tables of at most so many taps that together do the same: one sums pieces, and the next adds those up."""
        if self.most_taps <= most_taps:
            yield self
            return
        counts = -(-self.counts // most_taps)
        pieces = running_total(counts)
        offsets = runs(np.zeros_like(self.first), pieces) * most_taps
        starts = np.append(np.repeat(self.starts[:-1], counts) + offsets, self.starts[-1])
        yield Table(self.inputs, np.repeat(self.first, counts) + offsets, starts, self.weights)
        yield from Table(len(offsets), pieces[:-1], pieces, np.ones(len(offsets), self.weights.dtype)).in_steps(
            most_taps
        )

    def by_tap(self, padding: np.ndarray | int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Every output's input and weight, for each tap. An output with fewer taps reads `padding`, times 0."""
        taps = np.arange(self.most_taps, dtype=np.int32)[:, None]
        real = taps < self.counts
        weights = self.weights.take(self.starts[:-1] + taps, mode="clip") * real
        return list(zip(np.where(real, self.first + taps, padding), weights, strict=True))

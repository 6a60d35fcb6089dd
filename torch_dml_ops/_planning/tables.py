"""An axis of a resample as a banded matrix, which is all that a kernel needs to know of it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_BLOCK = 2**15  # a table is worked out so many values at a time, which bounds NumPy's temporaries


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def running_total(counts: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, dtype=np.int32, out=starts[1:])
    return starts


def runs(first: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Counts up from first[i], in the places from starts[i] to starts[i + 1]."""
    return np.arange(starts[-1], dtype=np.int32) + np.repeat(first - starts[:-1], np.diff(starts))


def weights_in_blocks(first: np.ndarray, starts: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray, np.ndarray]]:
    """Each block of a table's weights, the outputs that share it, how many each has, and the input of each weight."""
    for block in blocks(int(starts[-1])):
        low, high = starts.searchsorted(np.array([block.start, block.stop - 1], np.int32), "right")
        outputs = slice(low - 1, high)
        counts = np.minimum(starts[1:][outputs], block.stop) - np.maximum(starts[outputs], block.start)
        places = np.arange(block.start, block.stop, dtype=np.int32)
        yield block, outputs, counts, places + (first[outputs] - starts[outputs]).repeat(counts)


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
        first, starts = np.empty(self.inputs, np.int32), np.zeros(self.inputs + 1, np.int32)
        ends = self.first + self.counts
        for block in blocks(self.inputs):
            inputs = np.arange(block.start, block.stop, dtype=np.int32)
            first[block] = ends.searchsorted(inputs, "right")
            counts = self.first.searchsorted(inputs, "right") - first[block]
            starts[1:][block] = starts[block.start] + counts.cumsum()
        weights = np.empty(starts[-1], self.weights.dtype)
        origins = self.starts[:-1] - self.first
        for block, own, counts, outputs in weights_in_blocks(first, starts):
            weights[block] = self.weights[origins[outputs] + np.arange(own.start, own.stop).repeat(counts)]
        return Table(self.outputs, first, starts, weights)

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

    def by_tap(self, padding: np.ndarray | int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every output's input and weight, for each tap. An output with fewer taps reads `padding`, times 0."""
        counts = self.counts
        for tap in range(self.most_taps):
            real = tap < counts
            yield (
                np.where(real, self.first + tap, padding),
                self.weights.take(self.starts[:-1] + tap, mode="clip") * real,
            )


def joined(tables: Sequence[Table]) -> Table:
    """One table with the outputs of each in turn."""
    if len(tables) == 1:
        return tables[0]
    starts = running_total(np.concatenate([each.counts for each in tables]))
    first, weights = np.concatenate([each.first for each in tables]), np.concatenate([each.weights for each in tables])
    return Table(tables[0].inputs, first, starts, weights)

"""Shares the lines of a tensor among teams of threads, for the shaders that include csrc/shaders/aten/lines.hlsli."""

from typing import Any, NamedTuple

from ..runtime.adapter import LANES, Adapter
from ..runtime.bridge import Packed
from ..runtime.fallback import Unsupported
from ..runtime.route import MOST_READS

_SHARE = 32  # elements for a thread, beside which meeting its team costs little
_SIDE_BY_SIDE = 16  # threads, whose words fill a line of the cache
_ENOUGH_THREADS, _MOST_PARTS = 2**14, 4096


def _power_of_two(number: int) -> int:
    """Rounded down, but at least 1."""
    return 1 << max(number.bit_length() - 1, 0)


class Lines(NamedTuple):
    """A contiguous [outer, length, inner], whose lines run along the middle axis and are each cut into `parts`."""

    outer: int
    length: int
    inner: int = 1
    parts: int = 1

    @property
    def span(self) -> int:
        return -(-self.length // self.parts)

    @property
    def slots(self) -> int:
        return self.outer * self.inner * self.parts

    @property
    def team(self) -> int:
        if self.inner == 1:
            return min(_power_of_two(max(self.span // _SHARE, min(self.span // 4, 8))), LANES)
        is_crowded = self.slots >= _ENOUGH_THREADS
        return 1 if is_crowded else min(_power_of_two(self.span // _SHARE), self._largest_team)

    @property
    def _largest_team(self) -> int:
        return LANES // min(_power_of_two(self.inner), _SIDE_BY_SIDE)

    @property
    def threads(self) -> int:
        return -(-self.slots * self.team // LANES) * LANES

    def cut(self) -> "Lines":
        """Long lines into parts, whose results a second pass must join."""
        if self.length <= 8 * _SHARE * self._largest_team:
            return self
        span = max(2 * _SHARE * self._largest_team, -(-self.length // _MOST_PARTS))
        parts = -(-self.length // span)
        return self._replace(parts=-(-self.length // -(-self.length // parts)))  # so that none is empty

    def of_parts(self) -> "Lines":
        return Lines(self.outer * self.inner, self.parts)

    def step(self, adapter: Adapter, name: str, more_threads: int = 0, /, **fields: Any) -> Packed:
        if self.span > MOST_READS:
            raise Unsupported("a line has over 2^22 elements")
        sizes = {"slots": self.slots, "span": self.span, "team": self.team}
        return adapter.shader(name, self.threads + more_threads, **self._asdict(), **sizes, **fields)


def type_of(dtype: Any) -> int:
    """Of a float, as in csrc/shaders/common.hlsli."""
    return int(dtype.itemsize == 2)

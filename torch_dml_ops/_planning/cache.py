"""A cache for tables, whose sizes vary too much to bound it by their number."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_MOST_BYTES = 16 << 20

Function = TypeVar("Function", bound=Callable[..., Any])


def cache_by_bytes(function: Function, most_entries: int = 256) -> Function:
    """Remembers results that have `nbytes`, and starts afresh when it is full, or on `cache_clear()`."""
    kept: dict[tuple[Any, ...], Any] = {}
    room = _MOST_BYTES

    def clear() -> None:
        nonlocal room
        kept.clear()
        room = _MOST_BYTES

    @wraps(function)
    def cached(*key: Any) -> Any:
        nonlocal room
        if (result := kept.get(key)) is None and (size := (result := function(*key)).nbytes) <= _MOST_BYTES:
            if size > room or len(kept) >= most_entries:
                clear()
            kept[key], room = result, room - size
        return result

    cached.cache_clear = clear  # type: ignore[attr-defined]
    return cast(Function, cached)

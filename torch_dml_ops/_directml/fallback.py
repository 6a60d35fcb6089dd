"""Why a call takes a slower route, and the one warning that says so."""

import warnings

_warned: set[str] = set()


class Unsupported(Exception):
    """The GPU cannot do this call. The message says why, and is the same for all such calls."""


class Broken(Unsupported):
    """A kernel failed on this adapter. The message names it, whichever operator needed it."""


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(f"torch_dml_ops: {message}", RuntimeWarning, stacklevel=3)
        _warned.add(message)

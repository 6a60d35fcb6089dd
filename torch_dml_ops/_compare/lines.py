"""Finds the line of the user's program that a call of an operator comes from."""

import inspect

import torch

Line = tuple[str, int]
_NOT_THE_USERS = "torch.", "torch_dml_ops.", "torchvision.ops.", "contextlib."
_ENGINE = "torch.autograd.graph."


def _innermost() -> Line | None:
    """Within the backward pass, if one is running."""
    frame = inspect.currentframe()
    while frame and (module := f"{frame.f_globals.get('__name__')}.") != _ENGINE:
        if not module.startswith(_NOT_THE_USERS):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


class Lines:
    """A call in the backward pass gets the line of the forward call that it differentiates."""

    def __init__(self) -> None:
        self.start = _innermost() or ("<unknown>", 0)
        # By the numbers of autograd's nodes. Those that store a leaf's gradient have the highest, and no line.
        self.forward = {-1: self.start, 2**63: self.start}

    def current(self) -> Line:
        """Call it for each operator. Autograd has made the operator's node by then."""
        line = _innermost()
        if (node := torch._C._current_autograd_node()) is None:
            self.forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, line or self.start)  # type: ignore[attr-defined]
            return line or self.start
        number = min(node._sequence_nr(), 2**63)  # type: ignore[attr-defined]
        return line or self.forward.get(number) or self.forward[max(each for each in self.forward if each <= number)]

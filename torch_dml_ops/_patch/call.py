"""A call of an operator, with its arguments by name."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor
from torch._ops import OpOverload


@cache
def written(op: OpOverload) -> tuple[str, ...]:
    """The names of the arguments that it writes to."""
    return tuple(each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)


@cache
def outs(op: OpOverload) -> tuple[str, ...]:
    """Those of them that it does not read."""
    return tuple(each.name for each in op._schema.arguments if each.is_out)


@cache
def _signature(op: OpOverload) -> tuple[dict[str, Any], int]:
    """Each argument's default, and how many arguments go by position."""
    arguments = op._schema.arguments
    return {each.name: each.default_value for each in arguments}, sum(not each.kwarg_only for each in arguments)


class Call:
    def __init__(self, op: OpOverload, *args: Any, **options: Any) -> None:
        """The dispatcher leaves out the arguments that have their default values."""
        defaults, _ = _signature(op)
        self.op, self.arguments = op, defaults | dict(zip(defaults, args, strict=False)) | options

    def __getattr__(self, name: str) -> Any:
        return self.arguments[name]

    def replace(self, changes: dict[str, Any]) -> "Call":
        call = Call(self.op)
        call.arguments = self.arguments | changes
        return call

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each with its argument's name."""
        for name, value in self.arguments.items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Tensor):
                    yield name, item

    def inputs(self) -> dict[str, Tensor]:
        """The arguments that are tensors, and are only read."""
        return {
            name: value
            for name, value in self.arguments.items()
            if isinstance(value, Tensor) and name not in written(self.op)
        }

    def run(self) -> Any:
        items, positional = list(self.arguments.items()), _signature(self.op)[1]
        return self.op(*(value for _, value in items[:positional]), **dict(items[positional:]))

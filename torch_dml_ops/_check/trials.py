"""Varies the dtypes, strides and values of a call, so as to cross the edges of its envelope."""

import math
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._patch.call import outs, written
from .agreement import HELD, difference, on_host, strided
from .calls import Fixed, seeds

aten = torch.ops.aten
WIDER = {torch.float16: torch.float32, torch.float32: torch.float64}
_BLANK = torch.empty(0)
# These have no values to compare, or no kernel on the CPU. Tests call them by name or through a layer.
_NOT_GENERATED = "empty", "empty_strided", "_to_sparse", "set_.source_Storage", "_thnn_fused_"
_OPTIMIZERS = aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_
EDGES: dict[torch.dtype, list[float]] = {
    torch.float32: [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, 3.0, -3.0, 90.0, -90.0, 1e-6],
    torch.int64: [0, 1, -1, 2**40 + 3, -(2**35) - 1, 2**31, 2**24 + 1],
    torch.int32: [0, 1, -1, 2**30 + 1, -(2**24) - 1],
}
EDGES[torch.float64] = EDGES[torch.float32]
EDGES[torch.float16] = [*EDGES[torch.float32], 6e4, -6e4]
EDGES[torch.float32] = [*EDGES[torch.float32], 1e15, -12345678.0]
# What the CPU gives for NaN and infinity in these depends on the order of its sums, or on its vector width.
FINITE_ONLY = {
    *(aten.var_mean, aten.std_mean, aten.hardtanh_backward, aten.elu_backward),
    *(aten.hardshrink_backward, aten.softshrink_backward, aten.softplus_backward),
    *(aten._log_softmax_backward_data, aten.binary_cross_entropy_with_logits),
    *(aten.convolution_overrideable, aten.convolution_backward_overrideable, aten._softmax_backward_data),
}
# And in these, so does what it gives at a corner or on overflow.
WITHOUT_EDGES = {
    *(aten.logit_backward, aten.prod, aten.hardswish_backward, *_OPTIMIZERS),
    *(aten.native_batch_norm, aten.native_layer_norm, aten.native_group_norm, aten.group_norm, aten.rms_norm),
    *(aten.native_batch_norm_backward, aten.native_layer_norm_backward, aten.native_group_norm_backward),
}
BY_STRIDES = {
    *(aten.as_strided_scatter, aten.is_set_to, aten.set_, aten.native_dropout, aten._unsafe_view),
    *(aten._copy_from, aten._copy_from_and_resize),
}


# The CPU knows these by other names, or not at all.
ORACLES: dict[Any, Any] = {
    aten.convolution_overrideable: aten.convolution,
    aten.convolution_backward_overrideable: lambda g, *args: aten.convolution_backward(
        g, *args[:2], [g.shape[1]], *args[2:]
    ),
    aten.linear_backward: lambda x, g, w, _: (g @ w, g.flatten(0, 1).t() @ x.flatten(0, 1), g.sum((0, 1))),
    aten.adaptive_avg_pool3d_backward: aten._adaptive_avg_pool3d_backward,
    aten._copy_from: lambda source, target: target.copy_(source),
    aten._copy_from_and_resize: lambda source, target: target.copy_(source),
}


@cache
def _by_stem(seed: int) -> dict[str, list[Any]]:
    torch.manual_seed(seed)
    found: dict[str, list[Any]] = {}
    for names, args in seeds(random.Random(seed)):
        for name in names.split():
            found.setdefault(name, []).append(args)
    return found


class _Matched(Exception):
    pass


class _StopAtTheDispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, *args: Any, **options: Any) -> Any:
        raise _Matched


def _match_schema(op: OpOverload, args: Any, options: Any) -> None:
    """Raises if these arguments are another overload's."""
    pairs = zip(args, op._schema.arguments, strict=False)
    if any(isinstance(value, torch.Tensor) and "Tensor" not in str(argument.type) for value, argument in pairs):
        raise TypeError
    with suppress(_Matched), _StopAtTheDispatcher():
        op(*args, **options, **dict.fromkeys(outs(op), _BLANK))


class Trial:
    """One call, made in the same way on either device."""

    def __init__(self, op: OpOverload, seed: int, dtype: torch.dtype | None = None) -> None:
        pick = random.Random(f"{op} {seed}")
        fitting = _by_stem(seed).get(op._opname.removesuffix("_"))
        self.op, self.args = op, list(pick.choice(fitting)) if fitting else []
        self.options = self.args.pop() if self.args and isinstance(self.args[-1], dict) else {}
        self.dtype = dtype or pick.choice([torch.float32] * 9 + [torch.float16] * 4 + list(HELD))
        self.has_edges, self.is_mixed, self.is_plain = (pick.random() < share for share in (0.4, 0.1, 0.45))
        self.has_edges &= op.overloadpacket not in WITHOUT_EDGES
        self.is_plain |= op._opname.startswith(("_amp_foreach", "_fused"))  # the CPU ignores gaps
        if "backward" in op._opname:  # autograd passes nothing but floats, and the CPU's kernels can crash on others
            self.is_mixed, self.dtype = False, self.dtype if self.dtype.is_floating_point else torch.float32
        self.has_host_numbers = op._opname in ("add", "sub", "mul", "div", "lt", "eq", "maximum", "pow", "remainder")
        self.is_in_place = pick.random() < 0.25
        self.seed, self.is_widened = seed, False
        self.turn = 0  # each gives the same call with other values
        self.described: list[str] = []

    def _wide(self, dtype: torch.dtype) -> torch.dtype:
        return WIDER[dtype] if self.is_widened and dtype is self.dtype else dtype

    def _values(self, pick: random.Random, tensor: Tensor) -> Tensor:
        dtype = pick.choice(HELD) if self.is_mixed else self.dtype
        tensor = tensor.flatten().roll(self.turn).view(tensor.shape) * (1 - self.turn / 16)
        values = tensor.to(dtype) if dtype.is_floating_point else (tensor * 2).long().to(dtype)
        if self.has_edges and dtype is torch.float16 and self.seed % 3 == 0:
            values = values * 128  # so that products overflow
        edges = [x for x in EDGES.get(dtype, ()) if math.isfinite(x) or self.op.overloadpacket not in FINITE_ONLY]
        values = values.clone(memory_format=torch.contiguous_format)
        for place in range(values.numel()) if self.has_edges and edges else ():
            if pick.random() < 0.15:
                values.view(-1)[place] = pick.choice(edges)
        return values.to(self._wide(dtype))

    def _placed(self, pick: random.Random, values: Tensor, device: Any, is_written: bool) -> Tensor:
        layouts = ["plain"] * (4 if is_written else 2) + [
            "aligned",
            "misaligned",
            "transposed",
            "gaps",
            "misaligned gaps",
        ]
        layout = (
            "plain" if self.is_plain else pick.choice(layouts + ["expanded"] * (not is_written and values.dim() > 0))
        )
        self.described.append(f"{str(values.dtype)[6:]}{list(values.shape)} {layout}")
        if not values.dim() and not is_written and self.has_host_numbers and len(self.described) == 1 + self.seed % 2:
            self.described[-1] += " on the host"
            return values.clone()
        if layout == "plain":
            return values.clone(memory_format=torch.contiguous_format).to(device)
        if layout == "expanded":
            return values.clone(memory_format=torch.contiguous_format).to(device)[..., :1].expand(values.shape)
        offset = {"transposed": 0, "aligned": 16, "gaps": 32}.get(layout, 3)
        return strided(values, device, offset, 1 + ("gaps" in layout), reverse="aligned" not in layout)

    def run(self, device: Any, like: Any = None) -> list[Any]:
        """The results, and all memory under the arguments. `like` is the results that an `out=` form should give."""
        pick, self.described = random.Random(self.seed), []
        made: dict[Any, Tensor] = {}

        def make(value: Any) -> Tensor:
            may_be_written = self.op.overloadpacket is aten.native_batch_norm or (
                any(value is x for x in tree_leaves(self.args[0])) and len(written(self.op)) > len(outs(self.op))
            )
            if id(value) not in made:
                values = value.tensor if isinstance(value, Fixed) else self._values(pick, value)
                made[id(value)] = self._placed(pick, values, device, may_be_written or isinstance(value, Fixed))
            # Some of the CPU's own kernels misread strides.
            is_only_read = not (self.op.is_view or self.op.overloadpacket in BY_STRIDES or may_be_written)
            return made[id(value)].contiguous() if device == "cpu" and is_only_read else made[id(value)]

        args = [self._wide(self.dtype) if isinstance(x, str) and x == "its dtype" else x for x in self.args]
        args, options = tree_map_only((torch.Tensor, Fixed), make, (args, self.options))
        if any(each.name == "device" for each in self.op._schema.arguments) and not made:
            options["device"] = device
        if device == "cpu" and like is None:
            _match_schema(self.op, args, options)
        oracle = ORACLES.get(self.op.overloadpacket)
        if outs(self.op) and like is None:
            return tree_leaves((oracle or self.op.overloadpacket)(*args, **options))
        for name, result in zip(outs(self.op), like or (), strict=False):
            result = result.to(self._wide(result.dtype))
            # With every word set, in case a kernel writes only some.
            blank = torch.empty_like(result).copy_(torch.tensor(-1)) if pick.random() < 0.85 else result.new_zeros(0)
            fitting = [
                x
                for x in made.values()
                if (x.shape, x.dtype) == (result.shape, result.dtype) and all(x.stride()) and x.dim()
            ]
            if self.is_in_place and fitting and len(like) == 1:
                options[name] = pick.choice(fitting)
                self.described.append("out is an input")
                break
            options[name] = made[name] = self._placed(pick, blank, device, True) if blank.numel() else blank.to(device)
        torch.manual_seed(0)
        if device == "cpu" and (oracle or outs(self.op)):  # some of the CPU's own `out=` forms ignore strides
            targets = [options.pop(name) for name in outs(self.op)]
            results = tree_leaves((oracle or self.op.overloadpacket)(*args, **options))
            resized = [
                out if out.shape == x.shape else out.resize_(x.shape) for out, x in zip(targets, results, strict=False)
            ]
            results = list(map(torch.Tensor.copy_, resized, results)) or results
        else:
            results = tree_leaves(self.op(*args, **options))
        if "output_mask" in (names := [each.name for each in self.op._schema.arguments]):
            results = [x for x, wanted in zip(results, args[names.index("output_mask")], strict=True) if wanted]
        if self.op.overloadpacket is aten.topk:  # ties may fall either way
            results, made = [results[0], args[0].cpu().gather(args[2], results[1].cpu())], {}
        return on_host([*results, *(x if x._base is None else x._base for x in made.values())])

    def __str__(self) -> str:
        args = tree_map_only((torch.Tensor, Fixed), lambda _: "T", self.args)
        return f"seed {self.seed}: {args} {self.options or ''} {self.described}{' with edges' * self.has_edges}"


def is_generated(op: OpOverload) -> bool:
    return op.namespace == "aten" and not op.name().removeprefix("aten::").startswith(_NOT_GENERATED)


def trials(op: OpOverload, count: int, dtype: torch.dtype | None = None) -> Iterator[tuple[Trial, Any, list[Any]]]:
    """Calls that the CPU accepts, with its results."""
    found = 0
    for seed in range(max(count * 10, 200)):
        if found == count:
            return
        if not (trial := Trial(op, seed, dtype)).args:
            continue
        try:
            like = trial.run("cpu") if outs(op) else None
            wanted = trial.args[-1] if "output_mask" in str(op._schema) else []
            if like and (any(x is None for x in like) or not all(wanted)):  # `out=` needs every gradient
                continue
            expected = trial.run("cpu", like)
        except Exception:
            continue
        found += 1
        yield trial, like, expected


def fault(trial: Trial, like: Any, expected: list[Any], device: torch.device) -> str | None:
    try:
        wrong = difference(results := trial.run(device, like), expected)
    except Exception as error:
        return f"raises {error!r:.200}; {trial}"
    if wrong and trial.dtype in WIDER:  # the CPU's rounding can be the larger
        with suppress(RuntimeError):  # of a call that has fixed dtypes too
            trial.is_widened = True
            wider = zip(trial.run("cpu", like), expected, strict=True)
            wrong = difference(results, [a.to(b.dtype) if isinstance(b, Tensor) else a for a, b in wider]) and wrong
        trial.is_widened = False
    return wrong and f"{wrong}; {trial}"

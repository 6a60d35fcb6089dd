"""Runs programs, which are descriptors or shaders, on one adapter. It checks each on first use, and caches them."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch

from ..._planning.cache import cache_by_bytes
from . import probes, shader
from .bridge import Carrier, Operand, Packed, Plan, Step, step
from .com import DirectMLError, Object
from .device import Dispatchable
from .fallback import Broken, warn_once
from .layout import native
from .repeat import repeat_our_operators

CACHED_OPERATORS = 512  # about 50 KB each
LANES, _GROUPS_PER_ROW = 64, 32768  # as in csrc/shaders/common.hlsli


class Adapter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.faults: dict[str, str] = {}  # what is wrong with each program that has been used; "" for nothing
        self.compiled_numbers: set[tuple[float, ...]] = set()  # that VALUE_SCALE_2D has been given
        self._unreached: set[str] = set()  # by their probes, so far
        self._carrier = Carrier(device)
        self._compiler = self._carrier.device
        self._pipelines: dict[str, Object] = {}
        self._operator = lru_cache(CACHED_OPERATORS)(self._compile)
        self._plans = cache_by_bytes(self._make_plan, CACHED_OPERATORS)
        self._probing = 0  # how many probes are running
        repeat_our_operators()

    def __str__(self) -> str:
        return f"on the GPU, in torch-directml's command list ({self._carrier.slots} binding slots to lend)"

    def run(self, *steps: Packed) -> None:
        """Record the steps, at most one of them an operator: there is one set of binding slots to lend."""
        self._carrier.record(b"".join([each.step for each in steps]), len(steps))

    def plan(self, steps_for: Callable[..., Sequence[Packed]], *args: Hashable) -> Plan:
        """The steps that steps_for(adapter, *args) gives, made once for these arguments.

        Where a step has the number i for a tensor, it gets the i-th tensor that the plan is called with.
        """
        # A probe must reach its program afresh, and must not leave a plan with a program that then fails.
        return (self._make_plan if self._probing else self._plans)(steps_for, *args)

    def forget(self) -> None:
        """Drops what was kept for the shapes seen so far."""
        self._plans.cache_clear()  # type: ignore[attr-defined]
        self._operator.cache_clear()
        native.dml_forget_repeats()

    def shader(self, name: str, threads: int, /, **fields: Any) -> Packed:
        """A step. `fields` are the shader's buffers and constants, by their names; a buffer left unread may be None.
        Those in capitals choose its variant. If it `takes_numbers`, its plan's numbers become its first constants.
        """
        variant = {key: value for key, value in fields.items() if key.isupper()}
        compiled = shader.load(program := shader.program_of(name, variant))
        if program not in self._pipelines and not self.faults.get(program):
            try:
                self._pipelines[program] = self._compiler.pipeline(compiled.code, len(compiled.buffers))
            except DirectMLError as error:
                self.faults[program] = f"{program} cannot be created: {error}"
        if fault := self._fault_of(program, variant):
            raise Broken(fault)
        groups, pipeline = -(-threads // LANES), self._pipelines[program]
        rows = max(-(-groups // _GROUPS_PER_ROW), 1)
        packed = Step(
            pipeline=pipeline.address,
            root_signature=self._compiler.root_signature(len(compiled.buffers)).address,
            inputs=len(compiled.buffers),
            groups_x=min(groups, _GROUPS_PER_ROW),
            groups_y=rows,
            constants=(constants := compiled.pack({"threads": threads} | fields)),
        )
        buffers = [fields[buffer] if buffer else None for buffer in compiled.buffers]
        return step(buffers, packed, pipeline)._replace(constants=constants * fields.get("takes_numbers", 0))

    def operator(
        self,
        describe: Callable[..., Any],
        args: tuple[Any, ...],
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
    ) -> Packed | None:
        """A step for the descriptor describe(*args), or None if a shader must stand in."""
        name, operator = self._operator(describe, args)
        if fault := self._fault_of(name, {}) if operator else self.faults.get(name):
            warn_once(f"a shader stands in, because {fault}")
        if fault or not operator:
            return None
        size = operator.temporary_bytes
        temporary = torch.empty((size + 3) // 4, dtype=torch.int32, device=self.device) if size else None
        fields = Step(dispatchable=operator.object.address, inputs=len(inputs), outputs=len(outputs))
        return step((*inputs, *outputs, temporary), fields, operator)

    def _make_plan(self, steps_for: Callable[..., Sequence[Packed]], *args: Hashable) -> Plan:
        return Plan(self._carrier, steps_for(self, *args))

    def _compile(self, describe: Callable[..., Any], args: tuple[Any, ...]) -> tuple[str, Dispatchable | None]:
        if (descriptor := describe(*args)) is None:
            return "", None
        name = descriptor.name
        if self.faults.get(name):
            return name, None
        try:
            operator, initializer = self._compiler.compile(descriptor)
        except DirectMLError as error:
            self.faults[name] = f"{name} cannot be created: {error}"
            return name, None
        too_many_slots = max(operator.slots, initializer.slots) > self._carrier.slots
        if too_many_slots or operator.persistent_bytes or initializer.temporary_bytes:
            return name, None
        self.run(step((), Step(dispatchable=initializer.object.address)))
        return name, operator

    def _fault_of(self, program: str, variant: dict[str, Any]) -> str:
        self._unreached.discard(program)
        if program not in self.faults:
            try:
                self.faults[program] = ""  # while its own probe uses it
                self.faults[program] = self._probe(program, variant) or self.faults[program]
            except BaseException:  # such as Broken, for another program that the probe needs
                self.faults.pop(program, None)
                raise
        return self.faults[program]

    def _probe(self, program: str, variant: dict[str, Any]) -> str:
        self._unreached.add(program)
        try:
            self._probing += 1
            if not probes.passes(program.split()[0], self, variant):
                return f"{program} gave wrong values in its check"
        except DirectMLError as error:
            return f"{program} failed its check: {error}"
        finally:
            self._probing -= 1
            native.dml_forget_repeats()  # none may rest on a program that then fails
        return f"{program} cannot be checked" if program in self._unreached else ""

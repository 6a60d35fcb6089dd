"""The table: one rule for each kernel of torch-directml's, and for the operators that it lacks and vision models call.

docs/development.md says how to add one.
"""

from functools import cache

from torch._ops import OpOverload

from ..rule import Rule
from . import (
    activations,
    attention,
    convolution,
    copies,
    creation,
    elementwise,
    indexing,
    losses,
    norms,
    optimizers,
    pools,
    products,
    recurrent,
    reductions,
    resizes,
    scaling,
    sorting,
    views,
    vision,
)

FAMILIES = (
    *(views, copies, creation, elementwise, activations, reductions, sorting, indexing, products),
    *(convolution, pools, resizes, norms, losses, attention, recurrent, optimizers, scaling, vision),
)
# The way through the CPU rests on these, or would lose the layout that they work on.
NEVER_FORCED = {op for rule in (*views.RULES, *copies.BY_LAYOUT, *creation.ALLOCATIONS) for op in rule.operators()}


@cache
def table() -> dict[OpOverload, Rule]:
    rules: dict[OpOverload, Rule] = {}
    for rule in (rule for family in FAMILIES for rule in family.RULES):
        for op in rule.operators():
            if rules.setdefault(op, rule) is not rule:
                raise ValueError(f"{op} has two rules")
    return rules

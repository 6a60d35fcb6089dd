"""Write docs/rules.md from the table of rules. Needs torch-directml, but no adapter."""

from pathlib import Path

import torchvision  # noqa: F401 (its operators have rules too)
from torch._ops import OpOverload

from torch_dml_ops._patch.envelope import Envelope
from torch_dml_ops._patch.rule import Rule, decomposed
from torch_dml_ops._patch.rules import FAMILIES, vision

HEAD = """# The rules

Written by `python scripts/write_rules.py`. [How to read it](patch.md#how-a-call-is-served). An operator that is not
here has no kernel on DirectML: torch builds it from others, or it goes through the CPU.
"""


def inside(envelope: Envelope, op: OpOverload) -> str:
    dtypes = [str(dtype)[6:] for dtype in envelope.dtypes]
    parts = ["any dtype" if len(dtypes) > 3 else " or ".join(dtypes)]
    parts += [f"up to {envelope.axes[-1]} axes"] * (envelope.axes[-1] <= 5)
    parts *= any("Tensor" in str(each.type) for each in op._schema.arguments)  # those two limit its tensors
    parts += [f"any strides in `{'`, `'.join(envelope.strided)}`"] * bool(envelope.strided)
    parts += [str(envelope.when.__doc__).rstrip(".")] * bool(envelope.when)
    return "; ".join(parts)


def otherwise(rule: Rule) -> str:
    if rule.view or rule.borrowed:
        return "A native view" if rule.view else "torch's own kernel"
    steps = [f"`{repair.__name__.lstrip('_')}`" for repair in rule.repairs]
    own = ["torch's decomposition" if rule.instead is decomposed else "our own route"] * bool(rule.instead)
    text = ", ".join(steps + own) or "the CPU"
    return text if text.startswith("torch") else text[0].upper() + text[1:]


def row(rule: Rule) -> str:
    names = ", ".join(f"`{op.name().removeprefix('aten::')}`" for op in rule.operators())
    why = rule.why if rule.why.startswith("torch") else rule.why[0].upper() + rule.why[1:]
    when = inside(rule.stock, rule.operators()[0]) if rule.stock else "Never"
    return f"| {names} | {when} | {otherwise(rule)} | {why} |\n"


def page() -> str:
    vision.add_torchvisions()
    text = HEAD
    for family in FAMILIES:
        text += f"\n## {family.__name__.rpartition('.')[2].title()}\n\n"
        text += "| Operators | torch-directml's kernel | Otherwise | Why not that kernel |\n| --- | --- | --- | --- |\n"
        text += "".join(map(row, family.RULES))
    return text


if __name__ == "__main__":
    (Path(__file__).resolve().parent.parent / "docs/rules.md").write_text(page(), encoding="utf-8")

"""A seeded share of torch's own test samples. scripts/check_operators.py runs them all."""

import os
import random
import re

import pytest
import torch
from support import ROOT, run_python

from torch_dml_ops._directml.runtime.fallback import FORCE_VARIABLE

SHARE = int(os.environ.get("EXAMPLES", 150)) // 50  # cases of each function, in float32 and in one other dtype


def check(cases, device, share_right, at_least=200):
    import sweep

    verdicts = [
        (*sweep.verdict(group, case, device), sweep.label(group), sweep.describe(case)) for group, case in cases
    ]
    assert not [
        each for each in verdicts if each[0] == "wrong" or (each[0] == "raises" and not sweep.names_a_limit(each[1]))
    ]
    assert sum(each[0] == "right" for each in verdicts) > share_right * len(cases) > at_least


@pytest.mark.slow
@pytest.mark.windows
def test_samples(patched):
    import sweep  # it takes seconds

    others = {info.name: random.Random(info.name).choice(sweep.DTYPES[1:]) for info, _ in sweep.GROUPS}
    groups = [(info, dtype) for info, dtype in sweep.GROUPS if dtype in (sweep.DTYPES[0], others[info.name])]
    check([(group, case) for group in groups for case in sweep.cases(group, max(SHARE, 1))], patched, 0.85, 800)


@pytest.mark.slow
def test_samples_with_every_operator_forced_through_the_cpu(patched):
    from torch_dml_ops._patch.rules import NEVER_FORCED, table

    names = ",".join({op._opname for op in table().keys() - NEVER_FORCED})
    options = "--most=2", "--dtype=float16", "--jobs=1"
    done = run_python(ROOT / "scripts/check_operators.py", *options, env=os.environ | {FORCE_VARIABLE: names})
    assert re.search(r"\b\d{3,} samples: 0 wrong, 0 abort", done.stdout), done.stdout + done.stderr
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.slow
def test_in_place_and_out_forms(patched):
    import sweep

    entries = [info for info, dtype in sweep.GROUPS if dtype is torch.float32]
    forms = [sweep.in_form(info, sweep.in_place) for info in entries if info.inplace_variant]
    forms += [sweep.in_form(info, sweep.into_out) for info in entries if info.supports_out]
    groups = [(info, torch.float32) for info in forms]
    check([(group, case) for group in groups for case in sweep.cases(group, 2 * max(SHARE, 1))], patched, 0.75)


@pytest.mark.slow
def test_a_number_as_either_operand(patched):
    import sweep
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput

    cases = [
        ((info, dtype), (SampleInput(*operands), None))
        for info, dtype in sweep.GROUPS
        if isinstance(info, BinaryUfuncInfo) and not info.name.startswith("__r")  # these may give NotImplemented
        for x in [torch.tensor([1, 2, 5]).to(dtype)]
        for number in (3, 1.5, True)
        for operands in ((x, number), (number, x))
    ]
    check(cases, patched, 0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_what_the_cpu_refuses_is_refused(patched):
    import sweep

    def raises(info, sample, device):
        try:
            sweep.outcome(info, (sample, None), device)
        except Exception:
            return True
        return False

    bad = [
        (info, each.sample_input) for info in sweep.op_db if info.error_inputs_func for each in info.error_inputs("cpu")
    ]
    refused = [(info, sample) for info, sample in bad if raises(info, sample, "cpu")]
    assert len(refused) > 400
    assert not [(info.name, sample) for info, sample in refused if not raises(info, sample, patched)]

"""A seeded share of torch's own test samples. scripts/check_operators.py runs them all."""

import os
import random

import pytest

SHARE = int(os.environ.get("EXAMPLES", 150)) // 50  # cases of each function, in float32 and in one other dtype


@pytest.mark.slow
@pytest.mark.windows
def test_samples(patched):
    import sweep  # it takes seconds

    others = {info.name: random.Random(info.name).choice(sweep.DTYPES[1:]) for info, _ in sweep.GROUPS}
    groups = [(info, dtype) for info, dtype in sweep.GROUPS if dtype in (sweep.DTYPES[0], others[info.name])]
    cases = [(group, case) for group in groups for case in sweep.cases(group, max(SHARE, 1))]
    verdicts = [
        (*sweep.verdict(group, case, patched), sweep.label(group), sweep.describe(case)) for group, case in cases
    ]
    assert sum(each[0] == "right" for each in verdicts) > 0.85 * len(cases) > 800
    assert not [
        each for each in verdicts if each[0] == "wrong" or (each[0] == "raises" and not sweep.names_a_limit(each[1]))
    ]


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

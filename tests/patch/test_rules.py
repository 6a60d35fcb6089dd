"""The table is whole, and every rule agrees with the CPU on both sides of its envelope."""

import dataclasses
import os
import runpy
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, python_entered, run_python
from torch.utils._pytree import tree_map

from torch_dml_ops._check import trials
from torch_dml_ops._check.agreement import difference
from torch_dml_ops._directml.runtime import fallback, layout
from torch_dml_ops._patch.call import outs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:torch_dml_ops.*through the CPU")
aten = torch.ops.aten
COUNT = max(int(os.environ.get("EXAMPLES", 150)) // 10, 3)  # calls of each operator
FAMILIES = sorted(path.stem for path in (ROOT / "torch_dml_ops/_patch/rules").glob("[!_]*.py"))


@pytest.fixture
def rules(patched):
    from torch_dml_ops._patch import rules

    return rules


def test_every_kernel_of_torch_directml_has_a_rule(rules):
    names = {op.name() for op in rules.table()}
    theirs = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    theirs = [name for name in theirs if "RegisterPrivateUse1" in torch._C._dispatch_dump(name)]
    assert len(theirs) == 296
    assert not set(theirs) - names


def test_no_rule_takes_the_derivative_from_a_composite(rules):
    """A rule for an operator that autograd decomposes must be differentiable itself, as attention's is."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    differentiable = {op: rule for op, rule in rules.table().items() if not outs(op)}
    composites = [rule for op, rule in differentiable.items() if has_kernel(op.name(), "CompositeImplicitAutograd")]
    known = "_scaled_dot_product_attention_math", "l1_loss", "max_pool2d", "group_norm", "rms_norm"
    known += "silu_backward", "mish_backward"  # autograd calls these only where it needs no derivative
    assert {rule.ops._opname for rule in composites if not rule.borrowed} == set(known)


@pytest.mark.parametrize(
    "call",
    [F.l1_loss, lambda x, y: F.max_pool2d(x * y, 2), lambda x, y: F.group_norm(x, 3) * y],
    ids=["l1_loss", "max_pool2d", "group_norm"],
)
def test_those_above_autograd_have_their_derivatives(patched, call):
    def gradients(device):
        torch.manual_seed(0)
        leaves = [torch.randn(2, 3, 4, 4).to(device) for _ in range(2)]
        for _ in range(3):  # so that a repeat is at hand
            call(*leaves)
        output = call(*(each.requires_grad_() for each in leaves))
        return [each.cpu() for each in torch.autograd.grad(output.square().sum(), leaves)]

    torch.testing.assert_close(gradients(patched), gradients("cpu"))


def test_a_second_rule_is_an_error(rules, monkeypatch):
    monkeypatch.setattr(rules.pools, "RULES", [*rules.pools.RULES, rules.Rule(aten.mm.out, why="")])
    with pytest.raises(ValueError, match=r"aten\.mm\.out has two rules"):
        rules.table.__wrapped__()


def test_the_page_of_rules_is_current(rules):
    page = runpy.run_path(str(ROOT / "scripts/write_rules.py"))["page"]()
    assert page == (ROOT / "docs/rules.md").read_text("utf-8"), "run scripts/write_rules.py"


def faults(op, device, count, dtype=None):
    """How many calls ran, and what was wrong with any."""
    ran = list(trials.trials(op, count, dtype))
    return len(ran), [wrong for each in ran if (wrong := trials.fault(*each, device))]


def verdicts_of(rule, op, monkeypatch):
    """Counts the calls of this operator that the envelope lets in, and those that it keeps out."""
    counts, refusal = Counter(), type(rule.stock).refusal

    def counted(envelope, call, with_outs=True):
        reason = refusal(envelope, call, with_outs)
        counts["outside" if reason else "inside"] += call.op is op and with_outs
        return reason

    monkeypatch.setattr(type(rule.stock), "refusal", counted)
    layout.native.dml_forget_verdicts()
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_calls(rules, patched, monkeypatch, family):
    problems = []
    for rule in getattr(rules, family).RULES:
        for op in rule.operators():
            if not trials.is_generated(op):
                continue
            with monkeypatch.context() as context:
                verdicts = verdicts_of(rule, op, context) if rule.stock else None
                ran, found = faults(op, patched, max(COUNT * 2, 10) if rule.stock else COUNT)
                found += faults(op, patched, 24, next(iter(rule.stock.dtypes)))[1] if rule.stock else []
            problems += [f"{op}: {each}" for each in found] + [f"{op} has no call in calls.py"] * (not ran)
            if verdicts is not None and not (verdicts["inside"] and verdicts["outside"]):
                problems.append(f"{op} was tried on one side of its envelope: {verdicts}")
    assert not problems, "\n".join(problems)


@pytest.mark.slow
@pytest.mark.parametrize("vendor", ["amd", "intel"])
def test_products_and_convolutions_with_a_vendors_shaders(counters, vendor):
    options = "-qx", "-p", "no:cacheprovider", __file__, "-k", "test_generated_calls and (products or convolution)"
    done = run_python("-m", "pytest", *options, env=os.environ | {"SOFTGPU_VENDOR": vendor, "EXAMPLES": "30"})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "2 passed" in done.stdout


def with_other_numbers(value, turn):
    """Across the places where a route might branch: 0.5, 0, and what float16 holds."""
    return value * (1, 1, 0.9, 2.7, -1, 1e5)[turn] if type(value) is float else value


@pytest.mark.parametrize("family", FAMILIES)
def test_a_repeat_rests_on_nothing_but_its_call(rules, patched, request, family):
    """Each call again and again, with other values, numbers and settings."""
    from torch_dml_ops._patch.rule import Repeated

    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    problems = []
    ops = [op for rule in getattr(rules, family).RULES if isinstance(rule, Repeated) for op in rule.operators()]
    for trial, like, _ in (each for op in ops for each in trials.trials(op, max(COUNT // 3, 2))):
        given = trial.args, trial.options
        for turn, dtype in enumerate([torch.float32] * 6 + [torch.float16, torch.float64]):
            trial.turn, numbers = turn, partial(with_other_numbers, turn=turn % 6 if family != "resizes" else 0)
            trial.args, trial.options = tree_map(numbers, given)
            torch.set_default_dtype(dtype)
            try:
                like = like and trial.run("cpu")
                expected = trial.run("cpu", like)
            except Exception:
                continue
            else:
                problems += filter(None, [trials.fault(trial, like, expected, patched)])
            finally:
                torch.set_default_dtype(torch.float32)
    assert not problems, "\n".join(problems)


def test_zeros_would_fail_every_rule_with_a_float_result(rules):
    def has_floats(results):
        return any(torch.is_tensor(x) and x.is_floating_point() and x.nan_to_num().any() for x in results)

    def zeroed(x):
        return torch.zeros_like(x) if torch.is_tensor(x) and x.is_floating_point() else x

    passed = []
    for op in filter(trials.is_generated, rules.table()):
        count = len(op._schema.returns) or None  # the arguments' memory follows the results
        results = [each[:count] for *_, each in trials.trials(op, 3) if has_floats(each[:count])]
        passed += [op] * bool(results and not any(difference(list(map(zeroed, each)), each) for each in results))
    assert not passed
    for dtype in torch.float32, torch.float16:
        softmax = torch.randn(50_000).softmax(0).to(dtype)
        assert difference([torch.zeros_like(softmax)], [softmax])


@pytest.mark.parametrize(
    ("op", "wider"),
    [
        (aten.avg_pool2d.default, {"when": None}),
        (aten.mul.out, {"dtypes": [torch.float32, torch.float64]}),
        (aten.sum.IntList_out, {"when": None}),
        (aten.bmm.out, {"dtypes": [torch.float32, torch.float16]}),
    ],
    ids=str,
)
def test_the_self_check_names_a_wrongly_widened_envelope(rules, patched, monkeypatch, capsys, op, wider):
    from torch_dml_ops._check import rules as self_check
    from torch_dml_ops._patch.dispatcher import install_rule

    if not torch.privateuseone.device_name(patched.index).startswith("softgpu"):
        pytest.skip("a GPU need not show these faults")
    rule = rules.table()[op]
    widened = dataclasses.replace(rule, stock=dataclasses.replace(rule.stock, **wider))
    monkeypatch.setattr(self_check, "table", lambda: {op: widened})
    try:
        install_rule(widened, op)
        assert not self_check.check(patched)
    finally:
        install_rule(rule, op)
    assert f"{fallback.FORCE_VARIABLE}={op._opname}\n" in capsys.readouterr().out


def test_a_repeated_call_runs_no_python(patched, monkeypatch):
    from torch_dml_ops._patch.envelope import Envelope

    x = torch.rand(4, 4).to(patched)

    def work():
        return ((x @ x.t() + x[1]).exp().view(2, 8).relu().clamp_(max=9).long() * 3).cpu()

    work(), work()  # these check the shader, and record what is repeated
    expected = work()
    monkeypatch.delattr(Envelope, "refusal")
    found, entered = python_entered(work)
    assert [code.co_name for code in entered] == ["work"]
    assert torch.equal(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.uint16, torch.float8_e5m2])
def test_a_dtype_that_directml_lacks_is_named(patched, dtype):
    x = torch.ones(4).to(patched)
    for call in lambda: torch.empty(2, dtype=dtype, device=patched), lambda: x.to(dtype), lambda: x.view(dtype):
        with pytest.raises(NotImplementedError, match=f"DirectML has no {dtype}"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.new_empty(-1), "negative dimension"),
        (lambda x: x.new_empty(2**16, 2**16), r"under 2\^31 elements"),
        (lambda x: x.new_empty_strided([2, 2], [1]), "dimensionality"),
        (lambda x: x.to("privateuseone:99"), "there is no privateuseone:99"),
        (lambda x: x.to_sparse(), "no sparse tensors"),
        (lambda x: x.set_(torch.UntypedStorage(16)), "cannot take a storage"),
        (lambda x: x + torch.ones(4), "same device"),
        (lambda x: x[1:].copy_(x[:-1]), "single memory location"),
    ],
)
def test_what_cannot_be_done_is_named(patched, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(4).to(patched))


def test_new_tensors_have_the_cpus_strides(patched):
    def made(device):
        x = torch.empty(2, 3, 4, 5, device=device, memory_format=torch.channels_last)
        return [
            each.stride() for each in (x, x.clone(), x.contiguous(), torch.empty_strided([2, 3], [1, 7], device=device))
        ]

    assert made(patched) == made("cpu")


def test_a_trip_through_the_cpu_warns_once_and_is_recorded(patched):
    x, before = torch.rand(5).to(patched), fallback.bytes_read.copy()
    with pytest.warns(RuntimeWarning, match="logcumsumexp.* through the CPU.*no kernel") as caught:
        for _ in range(2):
            torch.testing.assert_close(x.logcumsumexp(0).cpu(), x.cpu().logcumsumexp(0))
    assert len(caught) == 1
    assert list((fallback.bytes_read - before).values()) == [40]


@pytest.mark.parametrize("shape", [(), (2, 3), (40, 50)])
def test_printing_is_no_trip(patched, no_warnings, shape):
    x, before = torch.randn(shape), fallback.calls.total()
    assert " ".join(repr(x.to(patched)).split()) == " ".join(f"{repr(x)[:-1]}, device='{patched}')".split())
    assert fallback.calls.total() == before


def test_an_operator_that_is_defined_later_goes_the_same_way(patched):
    @torch.library.custom_op("defined_later::double_", mutates_args=["x"], device_types="cpu")
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    x = torch.ones(2, 2).to(patched)
    with pytest.warns(RuntimeWarning, match="double_ goes through the CPU"):
        double_(x[1])
    assert x.tolist() == [[1, 1], [2, 2]]


def test_the_cpus_autocast_does_not_reach_a_trip(patched):
    x = torch.rand(3, 3, dtype=torch.float64).to(patched)
    with torch.autocast("cpu"):
        assert torch.linalg.matrix_power(x.float(), 2).dtype is torch.float32
        assert torch.conv3d(*[x.float().view(1, 1, 1, 3, 3)] * 2).dtype is torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "trips"),
    [("gelu, aten::mm.out,roll where", "gelu mm roll where"), ("1", "copy_ gt where"), ("gelus", None)],
)
def test_the_variable_forces_operators_through_the_cpu(directml, names, trips):
    done = run_python(
        env=os.environ | {fallback.FORCE_VARIABLE: names},
        code="""
        import torch, torch_directml, torch_dml_ops
        from torch_dml_ops._directml.runtime import fallback
        torch_dml_ops.patch()
        def work(x):
            x[1:, 1] = x[0, 1:]
            return torch.where(x > 0, torch.nn.functional.gelu(x) @ x, x.roll(1)).long().cpu()
        x = torch.randn(3, 3) * 9
        torch.testing.assert_close(work(x.to(torch_directml.device())), work(x))
        print(*sorted({trip.operator for trip in fallback.calls}))
        """,
    )
    if trips is None:
        assert "names ['gelus']" in done.stderr
    else:
        assert done.returncode == 0, done.stderr
        assert set(done.stdout.split()) == set(trips.split())

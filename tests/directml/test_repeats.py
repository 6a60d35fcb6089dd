"""A call like an earlier one runs no Python of ours, and is still a call of its own."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import SAMPLES, python_entered
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from torch_dml_ops._directml.runtime.repeat import REPEATED

ops = torch.ops.dml
CALLS = {
    "roi_pool": lambda x, rois: ops.roi_pool(x, rois, 0.5, 2, 3),
    "roi_align": lambda x, rois: ops.roi_align(x, rois, 0.5, 2, 3, 2, False),
    "resample": lambda x, _: ops.resample(x, [1.5, 2], "linear"),
    "cubic resample": lambda x, _: ops.resample(x, [1.5, 2], "cubic"),
    "value_scale_2d": lambda x, _: ops.value_scale_2d(x, 0.5, [1, 2, 3]),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def new_inputs():
    corners = (torch.rand(4, 2, 2) * 16).sort(1).values.flatten(1)
    return torch.randn(2, 3, 8, 8), torch.cat([torch.randint(2, (4, 1)), corners], 1)


def check(call, place, times=3):
    for _ in range(times):
        inputs = new_inputs()
        torch.testing.assert_close(call(*place(*inputs)).cpu(), call(*inputs))


@pytest.fixture
def upload(directml):
    return lambda *tensors: [each.to(directml) for each in tensors]


@each_call
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_runs_no_python_and_gives_a_new_result(upload, call, mode):
    with mode():
        check(call, upload)
        host = [new_inputs() for _ in range(2)]
        inputs = [upload(*each) for each in host]
        results, entered = python_entered(lambda: [call(*each) for each in inputs])
        files = [code.co_filename for code in entered]
        assert not [name for name in files if "_directml" in name or "operator.py" in name]
        torch.testing.assert_close([each.cpu() for each in results], [call(*each) for each in host])


@pytest.mark.parametrize("sample", [x for x in SAMPLES if x.op._opname in REPEATED], ids=lambda sample: sample.name)
def test_a_repeat_follows_values_numbers_and_settings(directml, request, sample):
    def varied(value, turn):
        return (
            value * (1, 1, 1, 0.5, 1.5, 1, 1)[turn] if type(value) is float and "resample" not in sample.name else value
        )

    request.addfinalizer(lambda: (torch.set_default_dtype(torch.float32), torch.use_deterministic_algorithms(False)))
    for turn in range(7):
        torch.set_default_dtype(torch.float64 if turn == 5 else torch.float32)
        torch.use_deterministic_algorithms(turn == 6)
        call, x = replace(sample, rest=tree_map(partial(varied, turn=turn), sample.rest)), sample.input.roll(turn)
        torch.testing.assert_close(call(x.to(directml)).cpu(), call(x))


@each_call
def test_inputs_that_python_must_copy_first(directml, upload, call):
    check(call, lambda x, rois: [x.to(directml), rois])
    check(call, lambda x, rois: [x.mT.contiguous().to(directml).mT, *upload(rois)])
    check(call, lambda x, rois: [x.to(directml), torch.cat([rois, rois], 1).to(directml)[:, :5]])
    check(call, lambda x, rois: [torch.cat([x, x]).to(directml)[2:], *upload(rois)])


@each_call
def test_autograd_and_modes_still_see_it(upload, call):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), options=None):
            self.calls += op.namespace == "dml"
            return op(*args, **options or {})

    check(call, upload)
    x, rois = upload(*new_inputs())
    with Count() as mode:
        for _ in range(3):
            call(x, rois)
    assert mode.calls == 3
    assert all(call(x.requires_grad_(), rois).grad_fn for _ in range(3))


def test_beside_other_threads_and_their_new_shapes(upload):
    def work(name):
        for side in range(3, 40):
            check(CALLS[name], upload, 2)
            x = torch.randn(1, 3, side, 5)
            torch.testing.assert_close(ops.resample(*upload(x), [2, 2]).cpu(), ops.resample(x, [2, 2]))

    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(work, ["roi_pool", "resample", "value_scale_2d"]))) == 3

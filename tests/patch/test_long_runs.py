"""What a long run meets: ever-new numbers, Ctrl-C, and sizes past a limit."""

import gc
import os
import signal
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
import torch.nn.functional as F
from support import python_entered, run_python

import torch_dml_ops as dml

WITH_A_NUMBER = {
    "add": lambda x, t: x + t,
    "alpha": lambda x, t: x.add(x, alpha=t),
    "rsub": lambda x, t: t - x,
    "mul": lambda x, t: x * t,
    "a tensor": lambda x, t: x * torch.scalar_tensor(t),
    "div": lambda x, t: x / t,
    "greater": lambda x, t: x > t,
    "addcdiv": lambda x, t: x.addcdiv(x, x, value=t),
    "lerp": lambda x, t: x.lerp(-x, t),
    "clamp": lambda x, t: x.clamp(-t, t),
    "fill": lambda x, t: x.clone().fill_(t),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("call", WITH_A_NUMBER.values(), ids=WITH_A_NUMBER)
def test_a_new_number_runs_no_python(patched, call, dtype):
    x = torch.rand(5, 7).add(0.1).to(dtype)
    on_device = x.to(patched)
    for number in 0.3, 0.4, 0.5:
        call(on_device, number)
    for number in 0.7, 9e-4, 123.456:
        found, entered = python_entered(lambda: call(on_device, number))  # noqa: B023
        assert not [code for code in entered if "torch_dml_ops" in code.co_filename.split(os.sep)[-4:-1]]
        torch.testing.assert_close(found.cpu(), call(x, number), rtol=2e-3, atol=2e-3 * number)


@pytest.mark.slow
def test_memory_levels_off_under_a_schedule(patched):
    """STEPS=10000 is the long run."""
    steps, model, x = (
        int(os.environ.get("STEPS", 2000)),
        torch.nn.Linear(4, 4).to(patched),
        torch.ones(3, 2, 4).to(patched),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    schedule, sizes = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), {}
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = F.leaky_relu(model(dml.value_scale_2d(x, 1 / step, 0.5)), 1 / step).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        assert (loss > -1 / step).item() and (loss > torch.tensor(-1 / step, device=patched)).item()
        if step in (500, steps):
            sizes[step] = psutil.Process().memory_info().rss / 2**20
    print(sizes)
    assert sizes[steps] - sizes[500] < 20


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch_dml_ops.*through the CPU")
def test_ctrl_c_in_an_operator_without_a_rule(patched, request, monkeypatch):
    from torch_dml_ops._patch import dispatcher

    x = torch.rand(5).to(patched)
    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):
        context.setattr(dispatcher, "_kernel_without_a_rule", lambda _: signal.default_int_handler(signal.SIGINT, None))
        x.logcumsumexp(0)

    gc.disable()  # a finalizer would swallow the interrupt
    request.addfinalizer(gc.enable)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    for attempt in range(50):
        (armed := threading.Lock()).acquire()
        thread = threading.Thread(
            target=lambda: (armed.acquire(), time.sleep(attempt * 3e-5), signal.raise_signal(signal.SIGINT))  # noqa: B023
        )
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            armed.release()
            for _ in range(10_000):
                x.logcumsumexp(0)
        thread.join()
    torch.testing.assert_close(x.logcumsumexp(0).cpu(), x.cpu().logcumsumexp(0))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_a_size_past_the_limit_is_refused_under_a_cap_on_memory(directml):
    done = run_python(
        code="""
        import resource, psutil, pytest, torch, torch_directml, torch_dml_ops as dml
        dml.patch()
        device = torch_directml.device()
        x, rois = torch.ones(1, 1, 2, 2).to(device), torch.zeros(1, 5)
        dml.resample(x, [2, 2]).cpu()
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, -1))
        for call in (
            lambda: dml.resample(x, size=[70_000] * 2),
            lambda: dml.resample(x.double(), size=[70_000] * 2),
            lambda: torch.nn.functional.interpolate(x, 70_000),
            lambda: dml.roi_align(x, rois, 60_000),
            lambda: torch.arange(2**33, device=device),
            lambda: torch.randperm(2**33, device=device),
            lambda: torch.nn.functional.pad(x[None], [2**14] * 6, "replicate"),
        ):
            with pytest.raises(RuntimeError, match="under 2.31 elements"):
                call()
        """
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_no_envelope_admits_more_than_a_typed_view_holds(patched):
    from torch_dml_ops._patch.call import Call
    from torch_dml_ops._patch.rules import table

    op, x = torch.ops.aten.sum.IntList_out, torch.ones(1).to(patched)
    refusals = [table()[op].stock.refusal(Call(op, x.expand(n), [0], out=x.new_empty(()))) for n in (2**27, 2**27 + 1)]
    assert refusals == [None, "a tensor has over 2^27 elements"]


def test_another_process_cannot_share_a_tensor(patched):
    with pytest.raises(RuntimeError, match="cannot share a tensor with another process"):
        ForkingPickler.dumps(torch.ones(3).to(patched))

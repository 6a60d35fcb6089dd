"""torch.autocast and GradScaler. A trip through the CPU is an error here."""

import copy
import math
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import SAMPLES, assert_equal, for_each, python_entered
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision import ops

import torch_dml_ops as dml

HALF, SINGLE = torch.float16, torch.float32
CPU = torch.device("cpu")


def new(x, *shape):
    return torch.randn(shape).to(x.device)


def box(x):
    return torch.tensor([[0.0, 0, 0, 4, 4]]).to(x.device)


def classes(x):
    return torch.randint(4, (2, 6, 5)).to(x.device)


# Each takes one tensor in float32 and in float16, and has the dtype that it has on CUDA.
CALLS = {
    "matmul": (HALF, lambda x, h: x @ h.mT),
    "einsum": (HALF, lambda x, h: torch.einsum("nchw,ncyw->nhy", x, h)),
    "linear": (HALF, lambda x, h: nn.Linear(5, 3).to(x.device)(x)),
    "convolution": (HALF, lambda x, h: nn.Conv2d(4, 2, 3).to(x.device)(x)),
    "transposed": (HALF, lambda x, h: nn.ConvTranspose2d(4, 2, 3, 2).to(x.device)(h)),
    "attention": (HALF, lambda x, h: F.scaled_dot_product_attention(x, h, x, is_causal=True)),
    "lstm": (HALF, lambda x, h: nn.LSTM(5, 3).to(x.device)(h[0])[0]),
    "gru": (HALF, lambda x, h: nn.GRU(5, 3).to(x.device)(x[0])[0]),
    "batch_norm": (HALF, lambda x, h: nn.BatchNorm2d(4).to(x.device)(h)),
    "area": (HALF, lambda x, h: F.adaptive_avg_pool2d(h, 4)),
    "roi_align": (HALF, lambda x, h: ops.roi_align(h, box(x), 2)),
    "roi_pool": (HALF, lambda x, h: ops.roi_pool(h, box(x), 2)),
    "deform_conv2d": (HALF, lambda x, h: ops.deform_conv2d(h, new(x, 2, 2, 6, 5), new(x, 3, 4, 1, 1))),
    "given dtype": (HALF, lambda x, h: torch.linalg.vector_norm(h, dim=1, dtype=h.dtype)),
    "widest of one": (HALF, lambda x, h: torch.addcmul(h, h, h)),
    "widest of two": (SINGLE, lambda x, h: h.flatten().dot(x.flatten())),
    "grid_sample": (SINGLE, lambda x, h: F.grid_sample(h, new(x, 2, 3, 3, 2), align_corners=False)),
    "relu": (SINGLE, lambda x, h: x.relu()),
    "sum": (SINGLE, lambda x, h: h.sum(1)),
    "softmax": (SINGLE, lambda x, h: h.softmax(1)),
    "pow": (SINGLE, lambda x, h: 2**h + h**2),
    "cdist": (SINGLE, lambda x, h: torch.cdist(h, h + 1, compute_mode="use_mm_for_euclid_dist")),
    "group_norm": (SINGLE, lambda x, h: nn.GroupNorm(2, 4).to(x.device)(h)),
    "cross_entropy": (SINGLE, lambda x, h: F.cross_entropy(h, classes(x))),
    "interpolate": (SINGLE, lambda x, h: F.interpolate(h, 9, mode="bilinear")),
    "our interpolate": (SINGLE, lambda x, h: dml.interpolate(h, 9, mode="bilinear")),
    "checkpoint": (HALF, lambda x, h: checkpoint(lambda x: (x @ x.mT).sigmoid(), x, use_reentrant=False)),
}


@pytest.mark.parametrize("name", CALLS)
def test_dtype_values_and_gradient(patched, name):
    def run(device, narrow):
        torch.manual_seed(0)
        x = torch.randn(2, 4, 6, 5).half().float().to(device).requires_grad_()
        with torch.autocast(device.type, enabled=narrow is HALF):
            y = CALLS[name][1](x, x.to(narrow))
        return y, torch.autograd.grad(y, x, torch.randn(y.shape).to(y))[0]

    found = run(patched, HALF)
    assert found[0].dtype is CALLS[name][0]
    for each, expected in zip(found, run(CPU, SINGLE), strict=True):
        torch.testing.assert_close(each.cpu().float(), expected, rtol=0, atol=5e-3 * expected.abs().max().item())


def test_the_lists_are_those_in_torchs_header(patched):
    from torch_dml_ops._patch.autocast import Policy, policies

    header, ours = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text(), policies()
    for title, policy in {
        "LOWER_PRECISION_FP": Policy.FLOAT16,
        "FP32": Policy.FLOAT32,
        "FP32_SET_OPT_DTYPE": Policy.FLOAT32,
        "PROMOTE": Policy.WIDEST,
    }.items():
        listed = re.findall(r" _\((.*)\)", header.split(f"#define AT_FORALL_{title}(_)")[1].split("\n\n")[0])
        assert {ours[f"aten::{name.replace(', ', '.')}"] for name in listed} == {policy}


@for_each([sample for sample in SAMPLES if not sample.op._opname.startswith("_")])
def test_our_operators_keep_their_dtype_but_for_resample(patched, sample):
    x = sample.input.half().to(patched)
    expected = sample(x.float() if sample.op._opname == "resample" else x)
    with torch.autocast(patched.type):
        assert_equal(sample(x), expected.cpu())


def test_attention_layers_leave_their_fused_forms(patched):
    layer, x = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 6).half()
    with torch.no_grad():
        expected = torch.jit.script(layer)(x.float())
        with torch.autocast(patched.type):
            torch.testing.assert_close(layer.to(patched)(x.to(patched)).cpu(), expected, rtol=0, atol=5e-3)


def test_it_leaves_alone_the_cpu_integers_and_other_threads(patched):
    x, dtypes = torch.ones(2, 2).to(patched), []
    with torch.autocast(patched.type):
        (thread := threading.Thread(target=lambda: dtypes.append((x @ x).dtype))).start()
        thread.join()
        with torch.autocast(patched.type, enabled=False):
            dtypes.append((x @ x).dtype)
        dtypes += [(x.cpu() @ x.cpu()).dtype, x.int().sum().dtype, (x @ x).dtype]
    assert [*dtypes, (x @ x).dtype] == [SINGLE, SINGLE, SINGLE, torch.int64, HALF, SINGLE]


@pytest.mark.parametrize("call", [lambda x: x @ x[:1], lambda x: x.flip(5)], ids=["in C++", "in Python"])
def test_it_is_still_on_after_an_exception(patched, call):
    x = torch.ones(2, 2).to(patched)
    with torch.autocast(patched.type):
        with pytest.raises((RuntimeError, IndexError)):
            call(x)
        assert (x @ x).dtype is HALF
    with pytest.raises((RuntimeError, IndexError)):
        call(x)
    assert (x @ x).dtype is SINGLE


def test_a_call_with_nothing_to_cast_runs_no_python(patched):
    x = torch.rand(4, 4).to(patched)

    def work():
        return (x + x[1]).exp().view(2, 8).cpu()

    expected = work()
    with torch.autocast(patched.type):
        found, entered = python_entered(work)
    assert [code.co_name for code in entered] == ["work"]
    assert torch.equal(found, expected)


def test_a_weight_is_cast_once_in_a_region(patched, counters):
    layer, x = nn.Linear(4, 4).to(patched), torch.rand(2, 4).half().to(patched)

    def dispatches(cache):
        return counters(torch.autocast(patched.type, cache_enabled=cache)(lambda: layer(layer(x)).cpu()))["dispatches"]

    assert dispatches(False) - dispatches(True) == 2


def step(model, optimizer, scaler, x):
    optimizer.zero_grad()
    with torch.autocast(x.device.type, HALF):
        loss = model(x).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def test_an_overflow_skips_its_step_and_lowers_the_scale(patched):
    start, x = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(2, 1)), torch.rand(2, 1, 2, 2)

    def history(device):
        model, scaler = copy.deepcopy(start).to(device), torch.amp.GradScaler(device.type, 2**16, growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for gain in 1, 1, 1, 1, 1, math.nan, 1:
            before = copy.deepcopy(model).cpu()
            step(model, optimizer, scaler, (x * gain).to(device))
            is_skipped = all(map(torch.equal, before.parameters(), copy.deepcopy(model).cpu().parameters()))
            yield is_skipped, math.log2(scaler.get_scale()), before.state_dict()

    found = list(history(patched))
    # The last bias's gradient is twice the scale, and float16 ends below 2^16.
    skipped, scales = [True, True, False, False, True, True, False], [15, 14, 14, 15, 14, 13, 13]
    assert [each[:2] for each in found] == list(zip(skipped, scales, strict=True))
    torch.testing.assert_close(found, list(history(CPU)), rtol=0, atol=2e-3)


def test_a_scaled_step_reads_back_one_number(patched, counters):
    model, x = nn.Linear(40, 40).to(patched), torch.rand(8, 40).to(patched)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(patched.type, 4)
    assert counters(lambda: step(model, optimizer, scaler, x))["read_back"] == 4


def test_gradients_can_be_unscaled_for_clipping(patched):
    weight, scaler = torch.ones(3).to(patched).requires_grad_(), torch.amp.GradScaler(patched.type, 1000.0)
    optimizer = torch.optim.SGD([weight], 1)
    scaler.scale(weight.sum() * 3e35).backward()  # finite, though their sum is not
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    assert weight.grad.tolist() == pytest.approx([3e35] * 3)
    nn.utils.clip_grad_value_(weight, 2)
    scaler.step(optimizer)
    assert weight.tolist() == [-1] * 3

"""The mends for views, writes, copies and strides: each program is one that torch-directml alone gets wrong."""

# ruff: noqa: F401 (the programs use these names)
import copy
import gc
import io
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import chains
import psutil
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, laid_out, run_python, seeds

import torch_dml_ops as dml
from torch_dml_ops._directml.runtime import layout, memory
from torch_dml_ops._directml.runtime.adapter import Adapter

BIG = 2**40 + 3


def grid(device):
    return torch.arange(12.0).view(3, 4).to(device)


def channels_last(*shape, device):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return laid_out(values, "channels_last", device)[0]


def gradient(function, x, seed=torch.ones_like):
    leaf = x.detach().requires_grad_()
    output = function(leaf)
    return torch.autograd.grad(output, leaf, seed(output))[0]


def assign_slices(x):
    y = x * 1
    y[1:, 2:] = x[:2, :2] * 3
    y[2][0] *= 5
    return y


def run(program, device):
    """`o` is a grid. The result is `r` if the program sets it, and otherwise `o`."""
    names = globals() | {"o": grid(device), "device": device}
    exec(program, names)
    return names.get("r", names["o"]).detach().cpu()


FAULTS = [
    # Lost writes.
    "o[1, 0] = -5",
    "o[1, :2] = -5",
    *[f"o[1:].{view}.neg_()" for view in ("view(-1)", "reshape(4, 2)", "t()", "unsqueeze(0)", "diagonal()")],
    *[f"o[1:].{view}.neg_()" for view in ("unbind()[0]", "split([1, 1])[0]", "unfold(1, 2, 2)", "data[0]")],
    "torch.ops.aten._unsafe_view(o[1], [2, 2]).neg_()",
    "o.split(1)[1].neg_()",
    "o.expand(2, 3, 4)[:, 1:][0].neg_()",
    "o.view(2, 3, 1, 1, 1, 2)[:, 1:].copy_(-o[:2].view(2, 2, 1, 1, 1, 2))",
    "o[:, 1].masked_fill_(o[:, 0] > 0, -1)",
    "o[:, 1].masked_fill_(o[:, 0] > 0, o[0, 0])",
    "o[:, 1].masked_scatter_(o[:, 0] > 0, o[0] - 9)",
    # Views that go stale, or that change with another tensor.
    "r = o[1]; o.view(-1).neg_()",
    "r = o[:, 1]; o[1].neg_()",
    "v = o[1]; part = v[:2]; o.neg_(); part.zero_()",
    "r = o[:, 1]; o.masked_fill_(o > 4, 0)",
    "v = o[1]; o.data = o * 2; v.neg_()",
    "o.detach().t_()",
    "o[1:].detach().unsqueeze_(0)[0].neg_()",
    # Gradients.
    "r = gradient(assign_slices, o)",
    "r = ThreadPoolExecutor().submit(gradient, assign_slices, o).result()",
    "o.requires_grad_(); (r,) = torch.autograd.grad((assign_slices(o) * o).sum(), o, create_graph=True)\n"
    "(r,) = torch.autograd.grad(r.sum(), o)",
    "r = gradient(lambda x: torch.utils.checkpoint.checkpoint(assign_slices, x, use_reentrant=False), o)",
    # Copies.
    "r = torch.zeros(3, dtype=torch.int64); r[1] = o[2, 1]",
    "r = torch.zeros(2, 4); r[1].copy_(o[2])",
    "r = torch.zeros(3, 4, dtype=torch.float64); r.copy_(o[2])",
    "o[:, 0].copy_(torch.ones(1))",
    "o[0, :1].copy_(torch.ones(1))",
    "r = o.view(1, 1, 1, 3, 2, 2).transpose(3, 5).clone()",
    "r = torch.arange(4.0).view(1, 1, 1, 1, 2, 2).permute(0, 5, 2, 3, 4, 1).to(device)",
    "r = torch.full((2, 3), BIG).to(device).t().contiguous()",
    "r = torch.tensor(1 + 2**-40, dtype=torch.float64).to(device).clone().cpu().sub(1).mul(2**40)",
    # inference_mode.
    *[
        f"with torch.inference_mode(): r = o{view} + 1"
        for view in ("[1]", ".view(-1)", ".reshape(-1)", "[...]", ".t()", ".unfold(1, 2, 2)", ".split([1, 2])[1]")
    ],
    "w, b = o.view(3, 1, 2, 2), o[0, :3].clone()\nwith torch.inference_mode(): r = F.conv2d(w, w, b)",
    "w, b = o.view(3, 1, 4), o[0, :3].clone()\nwith torch.inference_mode(): r = F.conv1d(w, w, b)",
    "with torch.inference_mode(): r = F.linear(o, o)",
    # Pads.
    "r = F.pad(o * 0.37, [0, 0])",
    "r = F.pad(o, [2, 1], value=1) + F.pad(o, [2, 1], value=2)",
    "r = F.pad(o[:0], [1, 0, 0, 2])",
    "r = F.pad(o, [-1, 2, 1, -1], value=3)",
    "r = gradient(lambda x: F.pad(x, [1, 0, 0, 2]), o, lambda y: torch.arange(25.0).to(device).view(5, 5).t())",
    # Strides.
    *[
        f"r = gradient({activation}, {input}, lambda y: {seed})"
        for input, seed, activations in (
            ("o.t() - 4.5", "o.view(4, 3)", ("F.gelu", "F.hardsigmoid", "F.leaky_relu", "lambda x: (x * 1).relu_()")),
            ("o.view(4, 3) - 5", "o.t()", ("F.softplus", "torch.sigmoid", "torch.tanh")),
            ("o.view(4, 3) - 9", "o.t()", ("F.hardswish",)),  # short of 3, where the CPU has two slopes
        )
        for activation in activations
    ],
    "r = F.gelu(o.t() / 9, approximate='tanh')",
    "r = torch.sinc(o.t() / 9)",
    *[f"r = F.{loss}(o.t(), o.t() * 2, reduction='none')" for loss in ("mse_loss", "smooth_l1_loss")],
    "r = F.conv2d(o.view(1, 1, 3, 4), o.view(3, 1, 2, 2), o[:, 1])",
    "x = channels_last(1, 3, 4, 4, device=device)\n"
    "r = gradient(lambda w: F.conv2d(x, w), channels_last(2, 3, 2, 2, device=device))",
]


@pytest.mark.parametrize("program", FAULTS)
def test_fault(directml, program):
    with dml.patch():
        torch.testing.assert_close(run(program, directml), run(program, "cpu"))


@pytest.mark.parametrize(
    "program",
    [
        "o[1].detach().neg_(); o[2].data.neg_()",
        "r = copy.deepcopy(o[1:][0]); r.neg_(); r = torch.cat([r[None], o])",
        "torch.save(o[1:][0], file := io.BytesIO()); file.seek(0); r = torch.load(file, weights_only=False)",
        "o[1:].t_().neg_()",
        "o[1].resize_(2).neg_()",
        "v = o[1]; o.resize_(2, 6); v.neg_()",
        "v = o[1]; v.data = o[2]; v.neg_()",
        "o.copy_(2)",
        "r = torch.cat([o, o], out=o.new_empty(0))",
        "r = o[o > 4]",
        "r = o.nonzero()",
        "r = o[:0].view(0, 2, 2)[:, 1].clone()",
        "r = o.view(1, 1, 1, 3, 2, 2).transpose(3, 5).contiguous()",
        "r = o.long().copy_(torch.tensor(BIG))",
        "r = torch.full((3, 4), BIG).to(device).masked_fill_(o > 4, 0)",
        *[
            f"o = o.to(torch.{name}); o[1:].copy_(torch.ones(2, 4)); r = o.t()"
            for name in ("half", "int8", "uint8", "bool")
        ],
    ],
)
def test_what_worked_still_works_and_again_after_undo(directml, program):
    with dml.patch():
        assert_equal(run(program, directml), run(program, "cpu"))
    assert_equal(run(program, directml), run(program, "cpu"))


def test_a_copy_to_the_host_is_there_when_it_returns(directml):
    with dml.patch():
        assert_equal((grid(directml) + 1).to("cpu", non_blocking=True), grid("cpu") + 1)


def test_a_bad_pad_is_named(directml):
    with dml.patch(), pytest.raises(RuntimeError, match=r"Length of pad must be even"):
        torch.constant_pad_nd(grid(directml), [1, 1, 1])


@pytest.mark.slow
@pytest.mark.windows
def test_tensors_from_before_the_patch(directml):
    done = run_python(
        code="""
        import torch, torch_directml, torch_dml_ops
        def before(device):
            base = torch.arange(12.0).view(3, 4).to(device)
            early = base[1:]
            return base, base.view(-1), early, early.t(), early[1:, 1:], base[0, :2]
        def after(base, flat, early, turned, inner, first):
            row = base[1]
            flat.mul_(2)
            row[0] = 5
            turned[3].neg_()
            inner.add_(100)
            first.zero_()
            return [(x.cpu(), x.storage_offset()) for x in (base, flat, early, turned, inner, first, row)]
        views = before(torch_directml.device())
        torch_dml_ops.patch()
        torch.testing.assert_close(after(*views), after(*before("cpu")))
        """
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.windows
def test_views_that_other_threads_make_during_the_first_patch(directml):
    done = run_python(
        code="""
        import time, torch, torch_directml, torch_dml_ops
        from concurrent.futures import ThreadPoolExecutor
        from torch_dml_ops._patch import dispatcher
        host = torch.arange(12.0).view(3, 4)
        base = host.to(torch_directml.device())
        early, made, install_rule = base[1:], [], dispatcher.install_rule
        def view_and_square():
            return (view := early[1, 1:]), view * view
        def with_a_call_beside(rule, op):
            if op.name()[6:] in ("as_strided", "view", "copy_", "grid_sampler_2d"):
                made.append(pool.submit(view_and_square))
                time.sleep(0.2)
            install_rule(rule, op)
        dispatcher.install_rule = with_a_call_beside
        with ThreadPoolExecutor(4) as pool:
            torch_dml_ops.patch()
        assert len(made) == 4
        for number, (view, square) in enumerate(each.result() for each in made):
            torch.testing.assert_close(square.cpu(), torch.tensor([81.0, 100, 121]))
            view[number % 3] += 100
            host[2, 1 + number % 3] += 100
            torch.testing.assert_close([base.cpu(), view.cpu()], [host, host[2, 1:]])
        """
    )
    assert done.returncode == 0, done.stderr


def test_a_view_is_an_inference_tensor_if_its_base_is(directml):
    ordinary = grid(directml)
    with dml.patch():
        with torch.inference_mode():
            made_inside = ordinary + 1
            assert not ordinary[1].is_inference()
        assert made_inside[1].is_inference()


def test_a_write_in_the_backward_is_kept(directml):
    def hook(grad):
        grad = grad.clone()
        grad[1, 0] = 7
        return grad

    def function(x):
        (y := x * 1).register_hook(hook)
        return y * 2

    with dml.patch():
        assert_equal(gradient(function, grid(directml)), gradient(function, grid("cpu")))


def test_a_view_leaves_view_replay_off(patched):
    """It would make a chain of views quadratic, on the CPU too."""
    grid(patched)[1].t()
    assert not torch._C._is_view_replay_enabled()


def test_a_chain_of_views_costs_no_memory_and_no_work(patched, counters):
    def chain():
        x = whole
        for _ in range(2000):
            x = x[1:]
        assert (x.storage_offset(), memory.allocation(x)) == (2000, memory.allocation(whole))

    whole = torch.zeros(50_000).to(patched)
    assert counters(chain) == {"dispatches": 0, "uploaded": 0, "read_back": 0, "waits": 0}


def test_two_threads_write_to_their_own_rows(patched):
    table = torch.zeros(40, 3).to(patched)

    def write(first):
        for row in range(first, 40, 4):
            table[torch.tensor([row, row + 2]).to(patched)] = torch.tensor([[row], [row + 2.0]]).to(patched)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(2)))
    assert_equal(table, torch.arange(40.0)[:, None].expand(40, 3))


def test_an_assignment_to_rows_dispatches_only_over_them(patched, monkeypatch):
    table, rows, new = (x.to(patched) for x in (torch.zeros(100_003, 4), torch.tensor([5, 9]), torch.ones(2, 4)))
    table[:50][rows] = new  # the shader's first use checks it
    threads, make_step = [], Adapter.shader
    monkeypatch.setattr(
        Adapter, "shader", lambda *args, **fields: threads.append(args[2]) or make_step(*args, **fields)
    )
    table[rows] = new
    assert max(threads) == 8


@given(shape=st.lists(st.integers(0, 4), max_size=4), seed=seeds, data=st.data())
def test_the_geometry_of_a_view_is_the_cpus(patched, shape, seed, data):
    pick, x = random.Random(seed), torch.zeros(shape)
    order, steps = pick.sample(range(x.dim()), x.dim()), [slice(None, None, pick.choice([1, 1, 2])) for _ in shape]
    new = data.draw(st.lists(st.sampled_from([-1, 0, 1, 2, 3, 4]), max_size=4))

    def facts(x):
        x = x[tuple(steps)].permute(order)
        formats = [x.is_contiguous(memory_format=each) for each in (torch.contiguous_format, torch.channels_last)]
        try:
            view = x.view(new)
        except RuntimeError as error:
            return formats, str(error)
        return (
            formats,
            view.shape,
            [step for size, step in zip(view.shape, view.stride(), strict=True) if size > 1 and x.numel()],
        )

    assert facts(x.to(patched)) == facts(x)


@pytest.mark.parametrize(
    "geometry",
    [([13], [1], 0), ([2], [1], 11), ([2], [-1], 5), ([-1], [1], 0), ([2, 2], [1], 0), ([2**40] * 2, [2**40] * 2)],
)
def test_a_view_cannot_leave_its_allocation(patched, geometry):
    with pytest.raises(RuntimeError):
        grid(patched).as_strided(*geometry)


def test_our_operators_take_a_view_at_any_offset(patched):
    x = torch.randn(2, 1, 3, 5)
    torch.testing.assert_close(dml.resample(x.to(patched)[1:], [2, 2]).cpu(), dml.resample(x[1:], [2, 2]))
    assert_equal(
        dml.roi_pool(x.to(patched)[1:], torch.ones(2, 5).triu(3).to(patched)[1:], 2),
        dml.roi_pool(x[1:], torch.ones(2, 5).triu(3)[1:], 2),
    )


@pytest.mark.parametrize("view", ["x[1:]", "x[1:].view(-1)", "x.t()"])
def test_a_view_that_the_graph_saves_does_not_keep_the_graph(directml, view):
    with dml.patch():
        x = grid(directml).requires_grad_().clone()
        eval(view, {"x": x}, {}).relu_()
        alive = weakref.ref(x)
        del x
        gc.collect()
        assert alive() is None


@pytest.mark.slow
def test_chains(directml):
    """EXAMPLES=2500 runs 5,000."""
    with dml.patch():
        for seed in range(2 * int(os.environ.get("EXAMPLES", 150))):
            chains.check(seed, directml)


@pytest.mark.slow
def test_memory_stays_flat_in_training(directml):
    """A step that kept one of its views or buffers would take over 60 MB in the last 250."""
    model = dml.ValueScale2d([1.0] * 4, [0.0] * 4, learnable=True).to(directml)
    optimizer, images = torch.optim.SGD(model.parameters(), 0.1, foreach=False), torch.rand(2, 4, 128, 128).to(directml)
    sizes, losses = [], []
    with dml.patch():
        for _ in range(500):
            y = model(images)
            y[1, :2] = y[0, 2:] * 2
            y[1:].view(4, -1)[2:].relu_()
            model(images)[1:].flatten().relu_()  # a graph that no backward frees
            loss = (y[..., :4, :4] - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    warm, late = max(sizes[:250]), max(sizes[250:])
    print(f"Peak memory: {warm:.0f} MB in the first half, {late:.0f} MB in the second")
    assert late - warm < 20
    assert losses[-1] < losses[0] / 2

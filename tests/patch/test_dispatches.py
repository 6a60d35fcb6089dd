"""What common calls cost the GPU in dispatches and waits, and that every variant behind them is reached and right."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import programs_of

from torch_dml_ops._check.agreement import difference

FLOATS = torch.float32, torch.float16
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
ACTIVATIONS = F.relu, F.relu6, F.leaky_relu, F.hardsigmoid, F.hardswish, F.silu, F.gelu, torch.sigmoid, torch.tanh
# The most dispatches of the forward and of the backward. Each gets an image, another, and two lines of parameters.
LAYERS = {
    **{each.__name__: (1, 2, lambda x, *_, each=each: each(x)) for each in ACTIVATIONS},
    "gelu tanh": (1, 2, lambda x, *_: F.gelu(x, approximate="tanh")),
    "softmax": (1, 2, lambda x, *_: x.softmax(1)),
    "log_softmax": (1, 2, lambda x, *_: x.log_softmax(-1)),
    "layer_norm": (1, 2, lambda x, _, weight, bias: F.layer_norm(x, [6], weight, bias)),
    "batch_norm": (3, 4, lambda x, _, weight, bias: F.batch_norm(x, None, None, weight, bias, True)),
    "group_norm": (3, 4, lambda x, _, weight, bias: F.group_norm(x, 3, weight, bias)),
    "bce": (3, 4, lambda x, y, *_: F.binary_cross_entropy_with_logits(x, y)),
    "l1": (3, 4, lambda x, y, *_: F.l1_loss(x, y)),
    "smooth_l1": (3, 4, lambda x, y, *_: F.smooth_l1_loss(x, y, beta=0.5)),
    "max_pool2d": (2, 1, lambda x, *_: F.max_pool2d(x, 3, 2, 1)),  # torch-directml clears new int64
}


def inputs(device, dtype, rows=3000):
    torch.manual_seed(0)
    made = torch.randn(2, 6, rows, 6) * 2, torch.rand(2, 6, rows, 6), torch.randn(6), torch.randn(6)
    return [each.half().to(dtype).to(device).requires_grad_(i != 1) for i, each in enumerate(made)]


def trained(call, args):
    """The output, and a function that gives the gradients."""
    output, leaves = call(*args), [each for each in args if each.requires_grad]
    grad = (torch.arange(output.numel()).view(output.shape) + 1).cos().half().to(output.dtype).to(output.device)
    return output, lambda: torch.autograd.grad(output, leaves, grad, retain_graph=True, allow_unused=True)


def check_layer(device, dtype, call, rows=3000, layout=torch.contiguous_format):
    def results(device, dtype):
        args = inputs(device, dtype, rows)
        args[0] = args[0].detach().contiguous(memory_format=layout).requires_grad_()
        output, backward = trained(call, args)
        return [each.detach().cpu() for each in (output, *backward()) if each is not None]

    expected = [each.to(dtype) for each in results("cpu", torch.float32)]
    assert not difference(results(device, dtype), expected, torch.max if dtype is torch.float16 else torch.median)


@each_float
@pytest.mark.parametrize("name", LAYERS)
def test_layer(patched, counters, name, dtype):
    *most, call = LAYERS[name]
    args = inputs(patched, dtype)
    costs = counters(lambda: call(*args)), counters(trained(call, args)[1])
    assert all(cost["dispatches"] <= limit and not cost["waits"] for cost, limit in zip(costs, most, strict=True)), (
        costs
    )
    check_layer(patched, dtype, call)


@pytest.mark.parametrize("name", ["batch_norm", "group_norm"])
def test_a_norm_of_channels_last(patched, name):
    check_layer(patched, torch.float32, LAYERS[name][2], layout=torch.channels_last)


@pytest.mark.parametrize("rows", [7, 40_000])
def test_cross_entropy(patched, counters, rows):
    x, labels = torch.randn(rows, 5).requires_grad_(), torch.randint(5, (rows,))
    args = x.detach().to(patched).requires_grad_(), labels.to(patched)
    assert counters(lambda: F.cross_entropy(*args))["dispatches"] <= 3
    (loss, backward), (right, right_backward) = trained(F.cross_entropy, args), trained(F.cross_entropy, (x, labels))
    assert counters(backward)["dispatches"] <= 4
    torch.testing.assert_close([loss.cpu(), backward()[0].cpu() * rows], [right, right_backward()[0] * rows])


def test_max_pool2d_makes_no_indices_for_inference(patched, counters):
    x = torch.rand(2, 3, 8, 8).to(patched)
    assert counters(lambda: F.max_pool2d(x, 2))["dispatches"] == 1


def test_sums_at_indices_cost_what_they_add(patched, counters):
    table, rows, index = (
        torch.zeros(50_000, 8).to(patched),
        torch.ones(2, 8).to(patched),
        torch.tensor([3, 9]).to(patched),
    )
    assert (
        counters(lambda: table.index_add_(0, index, rows))["dispatches"] == 2
    )  # the check and the sums, and no copy of the table
    assert table.sum().item() == 32
    index, values = torch.randint(1000, (1_000_000,)), torch.randint(4, (1_000_000,)).float()
    args = torch.zeros(1000).to(patched), 0, index.to(patched), values.to(patched)
    assert counters(lambda: torch.scatter_add(*args))["dispatches"] <= 6
    assert torch.equal(torch.scatter_add(*args).cpu(), torch.zeros(1000).scatter_add(0, index, values))


def test_dropout_uploads_a_bit_for_each_element(patched, counters):
    x = torch.ones(64, 1000).to(patched)
    for in_place in False, True:
        assert counters(partial(F.dropout, x.clone(), 0.3, inplace=in_place))["uploaded"] == x.numel() // 8
        results = [(torch.manual_seed(1), F.dropout(y.clone(), 0.3, inplace=in_place).cpu())[1] for y in (x, x.cpu())]
        torch.testing.assert_close(*results)


def stepper(kind, device, dtype=torch.float32, **options):
    torch.manual_seed(0)
    weights = [torch.randn(shape).to(dtype).to(device).requires_grad_() for shape in [(5,), (30, 41), (3, 3)] * 4]
    for each in weights:
        each.grad = torch.randn(each.shape).to(dtype).to(device)
    optimizer = kind(weights, 0.01, **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return weights, lambda: (optimizer.step(), schedule.step())


@pytest.mark.parametrize(("kind", "unpatched"), [(torch.optim.SGD, 2), (torch.optim.Adam, 10), (torch.optim.AdamW, 11)])
@pytest.mark.parametrize("fused", [None, True])
def test_an_optimizers_step(patched, counters, kind, unpatched, fused):
    (weights, step), (expected, right_step) = stepper(kind, patched, fused=fused), stepper(kind, "cpu")
    cost = counters(step)
    counting = 2 * (kind is not torch.optim.SGD)  # of the steps, eight in a dispatch
    assert cost["dispatches"] <= (len(weights) + counting if fused else len(weights) * unpatched)
    assert cost["waits"] == cost["uploaded"] == 0
    for _ in range(2):
        right_step()
    for _ in range(4):
        step(), right_step()
    torch.testing.assert_close([each.cpu() for each in weights], expected)


def test_clipping_by_norm(patched, counters):
    weights, expected = (stepper(torch.optim.SGD, device)[0] for device in (patched, "cpu"))
    cost = counters(lambda: torch.nn.utils.clip_grad_norm_(weights, 1.0))
    assert cost["dispatches"] <= 3 * len(weights) + 5  # those of the total
    assert not cost["waits"]
    torch.nn.utils.clip_grad_norm_(expected, 1.0)
    torch.testing.assert_close([each.grad.cpu() for each in weights], [each.grad for each in expected])


def other_calls(x, y):
    mask, whole = x > y, (x * 9).long()
    yield from (x + 2, x - y, x * 0.3, x / y, x.addcmul(x, y), x.addcdiv(x, y), x.lerp(y, 0.7), x.abs(), y.rsqrt())
    yield from (x.maximum(y), x.minimum(y), x == 1, x != 1, x < 1, x <= 1, x.where(mask, y), x.flip(2), F.dropout(x))
    yield from (mask & mask, mask | mask, mask ^ mask, mask.flip(2), mask.half(), mask.float(), mask.byte().float())
    yield from (x.half(), x.float(), x.clone().fill_(2), F.gelu(x[..., 1:]), x.expand(1, 1, *x.shape).sigmoid())
    yield from (x.mean(2), x.mean(), x.var(1), *x.max(2), *x.min(2), F.max_pool2d(x, 2), F.max_pool2d(whole, 2))
    yield from (whole.sum(), whole.prod(3), x.topk(2).values, whole.flip(0), whole.where(mask, 1), whole.clamp(0, 3))
    yield from (whole.maximum(-whole), whole.minimum(-whole), whole.relu(), whole.abs(), whole.sign(), whole**3)
    yield from (whole + 1, whole - 1, whole * 2, whole / 3, whole & 3, whole | 3, whole ^ 3, whole // 3, whole % 3)
    yield from (whole.fmod(3), whole.div(3, rounding_mode="trunc"), whole == 1, whole != 1, whole < 1, whole <= 1)
    yield from (
        getattr(y * 0.9, name)()
        for name in ["log1p", "expm1", "sinh", "asinh", "atanh", "erf", "erfc", "sin", "cos", "tan"]
    )
    yield from (y.asin(), y.acos(), y.atan(), (y + 1).acosh(), whole.tanh())
    yield F.cross_entropy(x[:, :, :5], mask[:, 0, :5].long())


@pytest.mark.slow
def test_every_variant_is_reached(patched, programs_run):
    for dtype in FLOATS:
        for *_, call in LAYERS.values():
            check_layer(patched, dtype, call, rows=5)
        with torch.no_grad():
            found, expected = (
                [each.cpu() for each in other_calls(*inputs(device, dtype)[:2])] for device in (patched, "cpu")
            )
        assert not difference(found, expected)
        for kind in torch.optim.SGD, torch.optim.Adam:
            runs = stepper(kind, patched, dtype, fused=True), stepper(kind, "cpu", torch.float32)
            for _, step in runs:
                step()
            assert not difference(*([each.detach().cpu().to(dtype) for each in weights] for weights, _ in runs))
    check_layer(patched, torch.float32, lambda x, y, *_: F.cross_entropy(x, (y[:, 0] * 5).long()))
    shaders = "pointwise elementwise rows totals norms nll reduce max_pool optimizers"
    assert not programs_of(*shaders.split()) - programs_run

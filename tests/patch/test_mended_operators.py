"""The operators that patch() mends on DirectML, against the CPU's."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import laid_out, layouts, seeds
from torch.utils._pytree import tree_map_only

import torch_dml_ops as dml

aten = torch.ops.aten
DTYPES = [torch.float32, torch.float16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
REDUCTIONS = torch.sum, torch.mean, torch.prod, torch.any, torch.all
shapes = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def values(shape, dtype=torch.float32):
    """Whole numbers, so that sums are exact in any order. Those of int64 need both of its words."""
    most = {torch.int64: 2**40, torch.bool: 2}.get(dtype, 100)
    return torch.randint(-most * dtype.is_signed, most, tuple(shape)).to(dtype)


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), tree)


def on_cpu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


def assert_as_on_cpu(device, function, *args, **tolerances):
    found, expected = function(*moved(args, device)), function(*moved(args, "cpu"))
    torch.testing.assert_close(on_cpu(found), expected, equal_nan=True, **tolerances)


def with_gradient(function):
    def both(x, *args):
        y = function(x.requires_grad_(), *args)
        grad = torch.arange(y.numel()).remainder(7).add(1).view(y.shape).to(y.dtype).to(y.device)
        return y.detach(), torch.autograd.grad(y, x, grad)[0]

    return both


def one_image_without_boxes(pool):
    return lambda x, boxes: pool(x.view(2, 1, 2, 3), [boxes[:0], boxes], 2)


X, ROWS, REPEATS = torch.arange(12.0).view(3, 4).sin(), torch.tensor([2, 0, 1]), torch.tensor([[1, 1, 1, 0]] * 3)
BOX = torch.tensor([[0.0, 0, 2, 1]])
FAULTS = {
    "scatter_add, repeated indices": (lambda x, i: x.scatter_add(1, i, x + 1), X, REPEATS),
    "scatter_add_, a small index": (lambda x, i: x.scatter_add_(1, i[:2, :1], x[:2, :1] + 1), X, REPEATS),
    "gather's backward": (with_gradient(lambda x, i: x.gather(1, i)), X, REPEATS),
    "nll_loss, ignore_index": (with_gradient(lambda x, t: F.nll_loss(x, t, ignore_index=-1)), X, ROWS - 1),
    "nll_loss, no reduction": (with_gradient(lambda x, t: F.nll_loss(x, t, reduction="none")), X, ROWS),
    "nll_loss2d": (
        with_gradient(lambda x, t: F.nll_loss(x.view(1, 4, 3, 1), t.view(1, 3, 1), ignore_index=-1, reduction="none")),
        X,
        ROWS - 1,
    ),
    "cdist, p=1": (lambda x: torch.cdist(x, x + 1, 1), X),
    "cdist, unequal rows": (lambda x: torch.cdist(x, x[:2] + 1), X),
    "unique, counts": (lambda i: i[0].unique(return_counts=True), REPEATS),
    "unique, inverse": (lambda i: i[0].unique(return_inverse=True), REPEATS),
    "cat, an empty part": (lambda x: torch.cat([x[:0], x]), X),
    "a product with a bool": (lambda x: (x * (x > 0), x.mul_(x < 0.5)), X),
    "reductions of nothing": (lambda x: (x[:0].mean(), x[:0].prod(), x[:0].argmax(1)), X),
    "a difference of nothing": (lambda x: x[:0] - x[:0], X),
    "a loss of nothing": (with_gradient(lambda x: F.smooth_l1_loss(x[:0], x[:0], reduction="sum")), X),
    "a linear layer without rows": (with_gradient(lambda x: F.linear(x[:0], x, x[:, 0])), X),
    "mse_loss, no reduction": (with_gradient(lambda x, y: F.mse_loss(x, y, reduction="none")), X, X.cos()),
    "smooth_l1_loss, no reduction": (with_gradient(lambda x, y: F.smooth_l1_loss(x, y, reduction="none")), X, X.cos()),
    "max_pool2d, ceil_mode": (with_gradient(lambda x: F.max_pool2d(x[None, None], 2, ceil_mode=True)), X),
    "a first operand on the CPU": (lambda x: (torch.tensor(2.0) - x, torch.tensor(2.0) / x), X),
    "uint8 subtracted": (lambda x, u: (x - u, 255 - u, u - u[0], u - 1), X, REPEATS.byte()),
    "an integer's quotient": (lambda i: (i * 41 // 41, (i - 9) // 7, i // (i[0] + 1), i % (i[0] + 1)), REPEATS),
    "a float's rounded quotient": (lambda i: (i * 41.0 // 41, (i * 5.0).div_(2, rounding_mode="trunc")), REPEATS),
    "a large integer and a number": (lambda i: (i + 1, i * 3, 1 - i, -i), REPEATS + 2**25),
    "an integer compared with a fraction": (lambda u: (u >= 0.5, u == 0.5, u < 1.5), REPEATS.byte()),
    "a broadcast operand of another dtype": (lambda x, i: (x > i[0], x.maximum(i[0])), X, REPEATS),
    "avg_pool2d, ceil_mode": (with_gradient(lambda x: F.avg_pool2d(x[None, None], 2, ceil_mode=True)), X),
    "batch_norm, one channel": (
        with_gradient(lambda w, x: F.batch_norm(x.view(3, 1, 2, 2), None, None, w, w, training=True)),
        X[0, 1:2],
        X,
    ),
    "conv_transpose2d, output_padding": (
        with_gradient(lambda x, w: F.conv_transpose2d(x[None, None], w[None, None], None, 2, 1, 1)),
        X,
        X.cos(),
    ),
    "gather, a negative dim": (with_gradient(lambda x, i: x.gather(-1, i[:, 2:])), X, REPEATS),
    "one_hot": (lambda i: F.one_hot(i, 4), ROWS),
    "roi_pool, an image without boxes": (with_gradient(one_image_without_boxes(torchvision.ops.roi_pool)), X, BOX),
    "roi_align, an image without boxes": (with_gradient(one_image_without_boxes(torchvision.ops.roi_align)), X, BOX),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_mended(patched, name):
    assert_as_on_cpu(patched, *FAULTS[name])


LACKING = {
    "log_sigmoid": lambda x: F.logsigmoid(x * 10),
    "amin": lambda x: x.amin(1),
    "lerp": lambda x: (x * 2).lerp_(x.sin(), 0.1).lerp(x, 0.9),
    "index_select": lambda x: x.index_select(1, REPEATS[0].to(x.device)),
    "mv": lambda x: x[0] @ x[1, 0],
    "group_norm": lambda x: F.group_norm(x, 2, x[0, 0, : x.shape[1]], x[1, 0, : x.shape[1]]),
}
THROUGH_THE_CPU = {
    "index": lambda x, i: x[i],
    "index by two tensors": lambda x, i: x[i, :, i],
    "index's backward": with_gradient(lambda x, i: x[i]),
    "index_put_": lambda x, i: x.index_put_((i,), x[:3] + 1),
    "fill by a mask": lambda x, i: x.index_put_((x > 0,), x[0, 0, 0] + 1),
    "uint8 to float": lambda x, i: x.new_ones(x.shape, dtype=torch.uint8).float(),
    "uint8 to half": lambda x, i: x.new_ones(x.shape, dtype=torch.uint8).half(),
    "bool to float": lambda x, i: (x > 0).float(),
    "float to uint8 and bool": lambda x, i: (x.byte(), x.bool()),
    "uint8 over a number": lambda x, i: x.new_ones(x.shape, dtype=torch.uint8) / 255,
    "the sum of a mask": lambda x, i: (x > 0).sum(),
    "any and all": lambda x, i: ((x > 0).any(), (x > 0).all(1)),
    **{name: lambda x, i, call=call: with_gradient(call)(x) for name, call in LACKING.items()},
}


@pytest.mark.parametrize("name", THROUGH_THE_CPU)
def test_features_stay_on_the_device(patched, counters, name):
    x, i = torch.randn(4, 100, 100).to(patched), ROWS.to(patched)
    assert counters(lambda: THROUGH_THE_CPU[name](x.detach(), i))["read_back"] < 200


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x.scatter_add(0, i, x),
        with_gradient(lambda x, i: F.nll_loss(x[None], i[:1])),
        with_gradient(lambda x, i: torch.cdist(x, x, 1)),
        lambda x, i: i.unique(return_inverse=True, return_counts=True),
    ],
)
def test_the_mends_read_back_only_their_checks(patched, counters, call):
    x, i = torch.randn(4, 20, 20).to(patched), torch.randint(4, (4, 20, 20)).to(patched)
    assert counters(lambda: call(x.detach(), i))["read_back"] < 100


@given(shape=shapes, dtype=st.sampled_from(DTYPES), layout=layouts, seed=seeds, data=st.data())
def test_scatter_add(patched, shape, dtype, layout, seed, data):
    torch.manual_seed(seed)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    sizes = [data.draw(st.integers(1, 9 if axis == dim % len(shape) else size)) for axis, size in enumerate(shape)]
    tensors = values(shape, dtype), torch.randint(shape[dim], sizes), values([n + seed % 2 for n in sizes], dtype)
    (x, index, source), on_host = zip(*(laid_out(tensor, layout, patched) for tensor in tensors), strict=True)
    expected = on_host[0].scatter_add(dim, *on_host[1:])
    assert torch.equal(x.scatter_add(dim, index, source).cpu(), expected)
    assert torch.equal(x.cpu(), on_host[0])
    assert torch.equal(on_host[0].to(patched).scatter_add_(dim, index, source).cpu(), expected)


@pytest.mark.parametrize("shape", [(20000,), (3, 5000), (20000, 2)])
def test_scatter_add_of_many_values_to_few_sums(patched, shape):
    sums = torch.zeros(*shape[:-1], 2)
    assert_as_on_cpu(patched, torch.scatter_add, sums, -1, torch.randint(2, shape), values(shape), rtol=0, atol=0)


def test_deterministic_scatter_add_has_the_bits_of_the_cpu(patched, deterministic):
    args = torch.zeros(3), 0, torch.randint(3, (9000,)), torch.randn(9000)
    assert_as_on_cpu(patched, torch.scatter_add, *args, rtol=0, atol=0)


@st.composite
def selections(draw):
    """A shape, and what stands between the brackets."""
    shape, indices = draw(st.lists(st.integers(1, 3), min_size=1, max_size=5)), []
    torch.manual_seed(draw(seeds))
    rest = list(shape)
    if draw(st.booleans()):
        indices += [slice(None)] * (start := draw(st.integers(0, len(shape) - 1)))
        return shape, (*indices, torch.rand(rest[start : start + draw(st.integers(1, 2))]) < 0.6)
    count, dtype = draw(st.integers(0, 4)), draw(st.sampled_from([torch.int64, torch.int32]))
    always = draw(st.integers(0, len(shape) - 1))
    for axis, size in enumerate(shape):
        sizes = draw(st.sampled_from([(count,), (2, 1), (1,), *[None] * 3 * (axis != always)]))
        indices.append(torch.randint(-size, size, sizes, dtype=dtype) if sizes else slice(None))
    return shape, tuple(indices)


@given(selection=selections(), dtype=st.sampled_from([*DTYPES, torch.float64]), layout=layouts, on_host=st.booleans())
def test_index_and_assignment(patched, selection, dtype, layout, on_host):
    shape, indices = selection
    (x, expected), theirs = (
        laid_out(values(shape, dtype), layout, patched),
        indices if on_host else moved(indices, patched),
    )
    picked = expected[indices]
    assert torch.equal(x[theirs].cpu(), picked)
    for new in values(picked.shape, dtype), values(picked.shape[-1:], dtype), 1:
        x, expected = expected.to(patched), expected.clone()
        x[theirs], expected[indices] = moved(new, patched), new
        assert torch.equal(x.cpu(), expected)


@given(selection=selections())
def test_the_gradient_of_index(patched, selection):
    assert_as_on_cpu(patched, with_gradient(torch.Tensor.__getitem__), values(selection[0]), selection[1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_accumulating_assignment(patched, dtype):
    assert_as_on_cpu(
        patched, torch.Tensor.index_put_, values([3, 5], dtype), (REPEATS[0],), values([4, 5], dtype), True
    )


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3), (2, 5, 3, 2), (2, 5, 1, 3, 2), (0, 5)])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_nll_loss(patched, shape, reduction, weighted):
    x, weight = torch.randn(shape), torch.rand(5) if weighted else None
    target = torch.randint(1, 5, (shape[0], *shape[2:]) if shape[1:] else ())
    x.select(int(len(shape) > 1), 0).fill_(-math.inf)  # no sample's class, so it must not spoil an ignored one
    for ignored, share in (-100, 0), (-1, 0.3), (255, 0.3), (2, 0.3), (-1, 1):
        loss = with_gradient(lambda *args, i=ignored: F.nll_loss(*args, ignore_index=i, reduction=reduction))
        assert_as_on_cpu(patched, loss, x, target.masked_fill(torch.rand(target.shape) < share, ignored), weight)


def test_nll_loss_of_more_float16_samples_than_float16_can_count(patched):
    x, target = -torch.rand(1, 2, 300, 300), torch.randint(2, (1, 300, 300))
    loss, grad = with_gradient(F.nll_loss)(x.half().to(patched), target.to(patched))
    assert loss.item() == pytest.approx(F.nll_loss(x, target).item(), rel=1e-3)
    assert grad.cpu().float().sum().item() == pytest.approx(-1, rel=1e-2)


@pytest.mark.parametrize("p", [0, 0.5, 1, 1.5, 2, 3, math.inf])
@pytest.mark.parametrize("shapes", [((3, 4), (5, 4)), ((2, 1, 3, 2), (3, 30, 2)), ((3, 4), (0, 4)), ((3, 0), (2, 0))])
def test_cdist(patched, monkeypatch, p, shapes):
    monkeypatch.setattr("torch_dml_ops._patch.rules.products._DIFFERENCES_AT_ONCE", 40)
    a, b = (values(shape) % 4 for shape in shapes)  # with ties, and distances of 0
    mode = "donot_use_mm_for_euclid_dist"
    assert_as_on_cpu(patched, with_gradient(lambda a, b: torch.cdist(a, b, p, mode)), a, b, rtol=1e-4, atol=1e-4)
    assert_as_on_cpu(patched, with_gradient(lambda b, a: torch.cdist(a, b, p, mode)), b, a, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (7, 9)])
def test_unique(patched, dtype, shape):
    x = values([5], dtype)[torch.randint(5, shape)]
    assert_as_on_cpu(patched, lambda x: (x.unique(), x.unique(return_inverse=True, return_counts=True)), x)


@given(shape=st.lists(st.integers(0, 3), min_size=1, max_size=4), data=st.data())
def test_cat(patched, shape, data):
    dim, parts = data.draw(st.integers(-len(shape), len(shape) - 1)), []
    for size in data.draw(st.lists(st.sampled_from([0, 0, 1, 2, None]), min_size=1, max_size=4)):
        shape[dim] = size or 0
        parts.append(values([0] if size is None else shape, data.draw(st.sampled_from([torch.float32, torch.int32]))))
    assert_as_on_cpu(patched, torch.cat, parts, dim)


@pytest.mark.parametrize("name", LACKING)
def test_operators_that_had_no_kernel(patched, name):
    assert_as_on_cpu(patched, with_gradient(LACKING[name]), torch.randn(3, 4, 5), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [(2,), (3, 2), (3, 2, 1), (2, 2, 1), ((2, 3), (3, 1), (1, 0)), (2, 1, 0, 2)])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_max_pool(patched, window, ceil_mode):
    pool = with_gradient(lambda x: F.max_pool2d(x, *window, ceil_mode=ceil_mode))
    assert_as_on_cpu(patched, pool, torch.randn(2, 2, 7, 6) - 3)


@pytest.mark.filterwarnings("ignore:torch_dml_ops. avg_pool2d")
@pytest.mark.parametrize("window", [(2,), (3, 2), (3, 2, 1), ((2, 3), (3, 1), (1, 0))])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("divide", [{}, {"count_include_pad": False}, {"divisor_override": 2}], ids=str)
def test_avg_pool(patched, window, ceil_mode, divide):
    pool = with_gradient(lambda x: F.avg_pool2d(x, *window, ceil_mode=ceil_mode, **divide))
    assert_as_on_cpu(patched, pool, torch.randn(2, 2, 7, 6))


@pytest.mark.parametrize("padding", [0, 1, (2, 0)])
@pytest.mark.parametrize("output_padding", [0, 1, (1, 2)])
def test_transposed_convolution(patched, padding, output_padding):
    def call(*tensors):
        y = F.conv_transpose2d(*(each.requires_grad_() for each in tensors), 3, padding, output_padding)
        return y.detach(), torch.autograd.grad(y, tensors, y.detach().sin())

    tensors = torch.randn(2, 3, 4, 5), torch.randn(3, 2, 3, 4), torch.randn(2)
    assert_as_on_cpu(patched, call, *tensors, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)])
def test_layer_norm_with_frozen_or_missing_weights(patched, rows, trained):
    def call(*tensors):
        leaves = [tensors[i].requires_grad_() for i in trained]
        y = F.layer_norm(tensors[0], (4,), *tensors[1:])
        return y.detach(), torch.autograd.grad(y, leaves, y.detach().sin())

    tensors = torch.randn(rows, 4), torch.randn(4), torch.randn(4)
    for count in range(max(trained) + 1, 4):
        assert_as_on_cpu(patched, call, *tensors[:count], rtol=1e-3, atol=1e-3)


def test_flip(patched):
    assert_as_on_cpu(patched, lambda x: (x.flip(-1), x.flip(0, -1), x.flip(()), x[:0].flip(-1), x[1, 1].flip(0)), X)


@pytest.mark.filterwarnings("ignore:torch_dml_ops. (median|kthvalue)")
def test_an_out_that_comes_back_from_the_cpu(patched):
    assert_as_on_cpu(patched, lambda x: (torch.eye(3, device=x.device), x.median(1), x.kthvalue(2)), X)


INTEGER_ARITHMETIC = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    lambda a, b: torch.sub(a, b, alpha=3),
    lambda a, b: b - a,
    lambda a, b: -a,
    lambda a, b: a.clone().floor_divide_(b),
]


@given(
    call=st.sampled_from(INTEGER_ARITHMETIC),
    dtype=st.sampled_from([torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]),
    second=st.sampled_from(["whole", "a row", "0-D", "a number"]),
    seed=seeds,
)
def test_integer_arithmetic_is_exact(patched, call, dtype, second, seed):
    torch.manual_seed(seed)
    a, b = (torch.empty(3, 20, dtype=dtype).random_(torch.iinfo(dtype).min + 1, None) for _ in range(2))
    b = b >> torch.randint(8 * dtype.itemsize, b.shape, dtype=dtype) | 1
    b = {"whole": b, "a row": b[0], "0-D": b[0, 0], "a number": b[0, 0].item()}[second]
    assert torch.equal(call(a.to(patched).t().contiguous().t(), moved(b, patched)).cpu(), call(a, b))


ON_TWO_DTYPES = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.maximum, torch.minimum),
    lambda a, b: torch.addcmul(a.float(), a, b),
    lambda a, b: torch.addcdiv(a.float(), a.float(), b),
    lambda a, b: torch.atan2(a.float(), b),
    lambda a, b: (a / 8) ** b.clamp(max=3),
    lambda a, b: (a.clamp(2.5, 7.5), a.clamp_min(2.5), a.clamp_max(7.5), a**0.5, a >= 3.5),
]


@given(
    call=st.sampled_from(ON_TWO_DTYPES),
    dtypes=st.tuples(*[st.sampled_from(DTYPES[:-1])] * 2),
    shapes=st.permutations([(2, 3), (3,), ()]),
)
def test_operands_of_two_dtypes(patched, call, dtypes, shapes):
    torch.manual_seed(0)
    a, b = (torch.randint(1, 12, shape).to(dtype) for shape, dtype in zip(shapes, dtypes, strict=False))
    assert_as_on_cpu(patched, call, a, b, rtol=2e-3, atol=1e-4)


def test_log_sigmoid_keeps_small_values(patched):
    x = torch.cat([torch.linspace(-30, 30, 99), torch.tensor([math.inf, -math.inf])])
    assert_as_on_cpu(patched, F.logsigmoid, x, rtol=1e-4, atol=0)


@pytest.mark.parametrize("shape", [(0,), (0, 4), (2, 0, 4)])
def test_tensors_without_elements(patched, shape):
    def calls(x):
        yield from (reduce(x, *axis) for reduce in REDUCTIONS for axis in [(), (0,), (-1,)])
        yield from (x - x, x - 1, 1 - x, x.add_(x), x.sub_(x), F.mse_loss(x, x), F.l1_loss(x, x))
        yield from (~(x > 0), F.silu(x, inplace=True), x.repeat(2, 1, 1))
        if x.dim() > 1:
            yield from (x.max(-1), x.min(-1), x.argmax(-1), x.argmin(-1), x @ x.mT, x.mT @ x)

    assert_as_on_cpu(patched, lambda x: list(calls(x)), torch.zeros(shape))


@pytest.mark.filterwarnings("ignore:torch_dml_ops. cumprod")
def test_what_was_right_stays_right_with_the_patch_and_after_it(directml):
    def calls(x, i):
        yield from (1 - x, 2 - i, torch.rsub(x, x), x * 2, x / 2, x + 1, -x, i // 2, i % 2, x % 2, x > 0, x.flip(0))
        yield from (x[i], torch.cat([x, x]), with_gradient(F.nll_loss)(x.detach(), i), i.unique(), x.cumprod(0))
        yield from (x > x[0], x.maximum(x[0]), x.clamp(max=0), x.clamp_min(0), x**2, 2**x, x.addcmul(x, x, value=2))

    with dml.patch():
        assert_as_on_cpu(directml, lambda *args: list(calls(*args)), X, ROWS)
    assert_as_on_cpu(directml, lambda *args: list(calls(*args)), X, ROWS)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.filterwarnings("ignore:torch_dml_ops.*float64")
def test_casts_to_bytes(patched, dtype):
    x = torch.tensor([0, 0.5, 1, 99.9, 255, 256, 300, -3]).to(dtype)
    assert_as_on_cpu(patched, lambda x: (x.byte(), x.bool(), x[2].byte(), x[:0].bool()), x)


@pytest.mark.parametrize("source", [torch.uint8, torch.bool])
@pytest.mark.parametrize("target", [*DTYPES, torch.float64])
@pytest.mark.filterwarnings("ignore:torch_dml_ops.*float64")
def test_casts(patched, source, target):
    x = torch.arange(255 if target is not torch.int8 else 126).view(3, -1).to(source)
    assert_as_on_cpu(
        patched, lambda x: [part.to(target) for part in (x, x.t(), x[1, 1], x[:0], x[:1].expand(2, -1))], x
    )


@pytest.mark.parametrize(
    ("form", "args"),
    [
        (aten.scatter_add.out, (X, 1, REPEATS, X)),
        (aten.index.Tensor_out, (X, [ROWS])),
        (aten.index_put.out, (X, [ROWS], X)),
        (aten.nll_loss_forward.output, (X, ROWS - 1, None, 1, -1)),
        (aten.nll_loss2d_forward.output, (X.view(1, 4, 3, 1), ROWS.view(1, 3, 1) - 1, None, 2, -1)),
        (aten.floor_divide.out, (REPEATS * 41, ROWS[:1] + 39)),
        (aten.nll_loss_backward.grad_input, (X[:, 0], X, ROWS, None, 0, -1, torch.tensor(0.0))),
        (aten._cdist_forward.out, (X, X[:2], 1.0, None)),
        (aten._unique2.out, (REPEATS, True, True, True)),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_out_forms(patched, form, args):
    expected = form.overloadpacket(*args)
    expected = expected if isinstance(expected, tuple) else (expected,)
    names = [argument.name for argument in form._schema.arguments if argument.is_out]
    outs = [torch.empty_like(each, device=patched) for each in expected]
    form(*moved(args, patched), **dict(zip(names, outs, strict=True)))
    torch.testing.assert_close(on_cpu(outs), list(expected))


def test_an_empty_out_is_resized(patched):
    assert_as_on_cpu(patched, lambda x, i: torch.scatter_add(x, 1, i, x, out=x.new_empty(0)), X, REPEATS)
    assert_as_on_cpu(patched, lambda x: torch.cat([x, x[:0], x], out=x.new_empty(0)), X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x[i + 1],
        lambda x, i: x[:, i - 5],
        lambda x, i: x[i + 2**32],
        lambda x, i: x[i, i, i],
        lambda x, i: x[x[0] > 0],
        lambda x, i: x[i, i[:2]],
        lambda x, i: x[i.float()],
        lambda x, i: x[:0][i],
        lambda x, i: x.index_put_((i + 1,), x + 1),
        lambda x, i: x.index_put_((i + 1,), x + 1, True),
        lambda x, i: x.index_put_((i,), x[:2] + 1),
        lambda x, i: x.index_put_((i,), x.long()),
        lambda x, i: x.scatter_add_(1, i[None] + 2, x + 1),
        lambda x, i: x.scatter_add_(1, i[None] - 1, x + 1),
        lambda x, i: x.scatter_add_(1, i[None] + 2**32, x + 1),
        lambda x, i: x.scatter_add_(2, i[None], x + 1),
        lambda x, i: x.scatter_add_(1, i, x + 1),
        lambda x, i: x.scatter_add_(1, i[None], x[:, :2] + 1),
        lambda x, i: x.scatter_add_(1, i[None], x.long()),
        lambda x, i: x[:0].scatter_add(0, i[None], x),
        lambda x, i: F.nll_loss(x, i + 2),
        lambda x, i: F.nll_loss(x, i - 1),
        lambda x, i: F.nll_loss(x, i, x[0, :2]),
        lambda x, i: F.nll_loss(x, x[:, 0]),
        lambda x, i: i // 0,
        lambda x, i: i % i,
        lambda x, i: i.floor_divide_(2.5),
        lambda x, i: x.flip(1, -1),
        lambda x, i: x.flip(-3),
        lambda x, i: x.index_add_(0, i + 1, x + 1),
        lambda x, i: torch.cdist(x, x.t()),
        lambda x, i: torch.cat([x, x[:0, :2]]),
        lambda x, i: torch.cat([x, x], 2),
        lambda x, i: torch.cat([x[0, 0]]),
    ],
)
def test_bad_input_raises_as_on_the_cpu_and_writes_nothing(patched, call):
    with pytest.raises((IndexError, RuntimeError)) as expected:
        call(X.clone(), ROWS)
    with pytest.raises(expected.type):
        call(x := X.to(patched), ROWS.to(patched))
    assert torch.equal(x.cpu(), X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x.scatter_add(1, i, x),
        lambda x, i: x.index_put((i[0, :3],), x, True),
        lambda x, i: F.nll_loss(x, i[:, 0]),
        lambda x, i: torch.cdist(x, x, 1),
        lambda x, i: x.unique(),
    ],
)
def test_the_way_through_the_cpu_warns(patched, call):
    with pytest.warns(RuntimeWarning, match="through the CPU.*float64"):
        assert_as_on_cpu(patched, call, X.double(), REPEATS)


FUNCTIONS = "sqrt rsqrt exp exp2 expm1 log1p erf erfc asin acos atan sinh cosh tanh asinh acosh atanh sigmoid"


@pytest.mark.parametrize("function", [getattr(torch, name) for name in FUNCTIONS.split()] + [F.mish, F.softplus])
def test_a_function_keeps_its_digits_at_every_size(patched, function):
    near_one = torch.logspace(-7, -1, 50)
    sizes = torch.cat([torch.logspace(-37, 38.5, 500), torch.linspace(0, 20, 500), 1 + near_one, 1 - near_one])
    x = torch.cat([sizes, -sizes, torch.tensor([88, math.inf, -math.inf, math.nan])])
    found, exact = function(x.to(patched)).cpu(), function(x.double()).float()
    torch.testing.assert_close(found, exact, rtol=2e-5, atol=1e-37, equal_nan=True)


def test_the_slopes_of_hardswish_at_its_corners(patched):
    """In whole vectors: the CPU gives the last few elements of a tensor the other slope at 3."""
    assert_as_on_cpu(patched, with_gradient(F.hardswish), torch.tensor([-3.0, 3]).repeat(32))


@pytest.mark.filterwarnings("ignore:torch_dml_ops.*through the CPU")
def test_an_out_that_the_cpu_leaves_blank(patched):
    assert_as_on_cpu(patched, lambda x: x.double().mean(0, dtype=torch.float16), torch.randn(5, 40))


@pytest.mark.filterwarnings("ignore:torch_dml_ops.*through the CPU")
@pytest.mark.parametrize("function", [torch.sinc, torch.tanh, torch.exp, lambda x: x / 7])
def test_integers_when_the_default_dtype_is_float64(patched, function):
    torch.set_default_dtype(torch.float64)
    try:
        assert_as_on_cpu(patched, function, torch.arange(9), rtol=1e-12, atol=1e-12)
    finally:
        torch.set_default_dtype(torch.float32)

"""Calls of every operator that has a rule, and variations of them that cross the edges of its envelope."""

import math
import random
from contextlib import suppress
from functools import cache

import torch
from agreement import HELD, difference, on_host, strided
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_dml_ops._patch.call import outs, written

aten = torch.ops.aten
_BLANK = torch.empty(0)
EDGES = {
    torch.float32: [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, 3.0, -3.0, 90.0, -90.0, 1e-6],
    torch.int64: [0, 1, -1, 2**40 + 3, -(2**35) - 1, 2**31, 2**24 + 1],
    torch.int32: [0, 1, -1, 2**30 + 1, -(2**24) - 1],
}
EDGES[torch.float64] = EDGES[torch.float32]
EDGES[torch.float16] = [*EDGES[torch.float32], 6e4, -6e4]
EDGES[torch.float32] = [*EDGES[torch.float32], 1e15, -12345678.0]
# What the CPU gives for NaN and infinity in these depends on the order of its sums, or on its vector width.
FINITE_ONLY = {
    *(aten.var_mean, aten.std_mean, aten.hardtanh_backward, aten.elu_backward),
    *(aten.hardshrink_backward, aten.softshrink_backward, aten.softplus_backward),
    *(aten.multi_margin_loss, aten.multi_margin_loss_backward, aten._log_softmax_backward_data),
    *(aten.convolution_overrideable, aten.convolution_backward_overrideable, aten._softmax_backward_data),
}
# And in these, so does what it gives at a corner or on overflow.
WITHOUT_EDGES = {
    *(
        aten.logit_backward,
        aten.prod,
        aten.hardswish_backward,
        aten.native_batch_norm,
        aten.native_layer_norm,
        aten.native_group_norm,
    ),
    *(aten.native_batch_norm_backward, aten.native_layer_norm_backward, aten.native_group_norm_backward),
}
BY_STRIDES = {
    *(aten.as_strided_scatter, aten.is_set_to, aten.set_, aten.native_dropout, aten._unsafe_view),
    *(aten._copy_from, aten._copy_from_and_resize),
}


class Fixed:
    """A tensor whose dtype and values have a meaning, such as indices. Only its layout varies."""

    def __init__(self, tensor):
        self.tensor = tensor


def R(*shape):
    return torch.randn(shape) * 2


def P(*shape):
    return torch.rand(shape) * 0.9 + 0.05


def index(size, *shape):
    return Fixed(torch.randint(size, shape))


def mask(*shape):
    return Fixed(torch.rand(shape) < 0.5)


def seeds(pick):
    """For groups of operators, arguments and perhaps a dict of options. Each overload takes those that fit."""
    any_of = lambda *choices: pick.choice(choices)  # noqa: E731
    shape = [any_of(1, 2, 2, 3, 4, 5) for _ in range(any_of(0, 1, 2, 2, 3, 4, 5, 5, 6, 7))]
    if shape and pick.random() < 0.06:
        shape[pick.randrange(len(shape))] = 0
    shape = [1] * 9 * (pick.random() < 0.05) + shape
    rank, flag, other_flag = len(shape), any_of(False, True), any_of(False, True)
    dim, narrower = pick.randrange(-max(rank, 1), max(rank, 1)), [any_of(n, n, 1) for n in shape[any_of(0, 0, 1, 2) :]]
    dims, length = pick.sample(range(rank), pick.randint(min(rank, 1), rank)), shape[dim] if shape else 1
    number, reduction = any_of(2, -3, 0.5, 2.5, 0, 1, True, 1e-3, 300, 1e5, math.inf, math.nan, 2**35), any_of(0, 1, 2)
    x, y, z, b = R(*shape), R(*shape), R(*shape), R(*narrower)
    n, c, h, w, k = any_of(1, 2, 3), any_of(1, 2, 4), pick.randint(4, 7), pick.randint(4, 8), any_of(1, 3, 4)
    image, rows = R(n, c, h, w), [3 if axis == dim % max(rank, 1) else size for axis, size in enumerate(shape)]

    yield "abs neg sign sgn floor ceil round trunc frac sqrt rsqrt reciprocal exp exp2 expm1 erf erfc log log2", [x]
    yield "log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid sinc nan_to_num logit", [x]
    yield "isnan isinf isposinf isneginf bitwise_not logical_not", [x]
    yield "relu hardsigmoid hardtanh hardswish silu gelu leaky_relu softplus", [x]
    yield "elu mish hardshrink softshrink log_sigmoid_forward max min prod any all nonzero ones_like zero", [x]
    yield "alias var std var_mean std_mean argmax argmin aminmax trace linalg_vector_norm", [x]
    binary = "add sub mul div floor_divide remainder fmod rsub pow eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"
    binary += " logical_and logical_or logical_xor maximum minimum clamp clamp_min clamp_max atan2 xlogy equal isin"
    for operands in [x, y], [x, b], [b, x], [x, number], [number, x], [x, x], [R(), R(3)], [R(3), R()]:
        yield binary, operands
    yield "add sub rsub", [x, any_of(b, number), {"alpha": any_of(2, -0.1, 0)}]
    yield "div", [x, any_of(b, number), {"rounding_mode": any_of("floor", "trunc", None)}]
    yield "addcmul addcdiv", [x, y, b, {"value": any_of(1, 2, -0.5)}]
    yield "lerp clamp", [x, y, any_of(b, 0.25, 0.8)]
    yield "clamp hardtanh threshold softplus", [x, any_of(-1, 0.5, 3), any_of(0, 2, 6.5)]
    yield "leaky_relu elu", [x, any_of(0.2, 2, 0)]
    yield "gelu", [x, {"approximate": "tanh"}]
    yield "gelu_backward", [x, y, {"approximate": any_of("none", "tanh")}]
    yield "hardsigmoid_backward hardswish_backward sigmoid_backward tanh_backward silu_backward", [x, y]
    yield "logit_backward", [x, any_of(y, P(*shape)), any_of(None, 0.2)]
    yield "rrelu_with_noise", [x, y]
    yield "threshold_backward hardshrink_backward softshrink_backward", [x, y, any_of(0, 1)]
    yield "hardtanh_backward softplus_backward", [x, y, any_of(1, 0.5), 3]
    yield "leaky_relu_backward", [x, y, 0.2, flag]
    yield "elu_backward", [x, 1.5, 1, 1, False, y]
    yield "log_sigmoid_backward", [Fixed(x), Fixed(y), Fixed((-y.abs()).exp())]
    yield "glu", [R(n, 4, 3), 1]
    yield "glu_backward", [R(n, 2, 3), R(n, 4, 3), 1]
    yield "_prelu_kernel", [x, b]
    yield "_prelu_kernel_backward", [x, y, b]
    yield "where", [mask(*narrower), x, b]
    yield "where", [mask(1), R(1), R(1)]
    yield "masked_fill", [x, mask(*narrower), any_of(number, R())]
    yield "masked_select", [x, mask(*narrower)]
    yield "masked_scatter", [x, mask(*narrower), y]
    yield "_local_scalar_dense", [R()]
    yield "fill", [x, any_of(number, R())]
    yield "copy _copy_from _copy_from_and_resize", [x, y]
    yield "copy", [x, b]

    yield "_softmax _log_softmax", [x, dim, False]
    yield "_softmax_backward_data _log_softmax_backward_data", [x, -y.abs(), dim, "its dtype"]
    yield "sum mean nanmean amax amin any all", [x, dims, flag]
    yield "count_nonzero", [x, dims]
    yield "sum mean", [x, any_of(None, [], [dim]), flag, {"dtype": any_of(None, torch.float32)}]
    yield "prod max min mode argmax argmin any all", [x, dim, flag]
    yield "sum max argmin any", [R(2, 700, 2), any_of([1], 1)]
    yield "cumsum", [x, dim]
    yield "var std var_mean std_mean", [x, dims, {"correction": any_of(None, 0, 1), "keepdim": flag}]
    yield "linalg_vector_norm norm", [x, any_of(0, 1, 2, 3, 1.5, -1, math.inf, -math.inf), dims, flag]
    yield "norm", [x, 2, dims, flag, {"dtype": torch.float32}]
    yield "sort", [any_of(x, x.round()), {"stable": True, "dim": dim, "descending": flag}]
    yield "topk", [x, pick.randint(0, length), dim, flag, True]
    yield "_unique2", [x.round(), True, flag, other_flag]

    yield "as_strided", [R(30), [2, 3], [any_of(0, 3, 7), 2], any_of(None, 5)]
    yield "view _unsafe_view reshape", [x, any_of([-1], [*shape[:1], -1], [1, *shape, 1], [-1, *shape[-1:]])]
    yield "view", [x, any_of(torch.int32, torch.uint8)]
    yield "_reshape_alias", [R(6), [6, 1], [1, 1]]
    yield "split", [x, 2, dim]
    yield "split_with_sizes", [x, [length // 2, length - length // 2], dim]
    yield "unfold", [x, dim, min(length, 2), 2]
    yield "unfold_backward", [R(n, 3, 2), [n, 6], 1, 2, 2]
    yield "resize", [x, shape[1:] if x.numel() else [0]]
    yield "resize_as", [x, y]
    yield "set is_set_to", [Fixed(x), Fixed(b)]
    yield "set", [x]
    yield "slice_scatter", [image, R(n, c, 2, w), 2, 1, 3]
    yield "select_scatter", [image, R(n, c, w), 2, -1]
    yield "diagonal_scatter", [R(4, 4), R(3), 1]
    yield "as_strided_scatter", [R(9), R(2, 2), [2, 2], [4, 1]]
    yield "cat", [[x, R(*rows), y], dim]
    yield "flip", [x, dims]
    yield "roll", [x, [any_of(1, -2)] * len(dims), dims]
    yield "repeat", [x, [any_of(1, 2) for _ in range(rank + flag)]]
    yield "tril triu diag", [x, any_of(0, 1, -1)]
    yield "constant_pad_nd", [x, [any_of(0, 1, 2, -1) for _ in range(2 * min(rank, 2))], any_of(0, 3)]
    yield "channel_shuffle", [R(n, 4, h, w), 2]
    pad = [any_of(0, 1, 2, -1) for _ in range(4)]
    yield "reflection_pad1d replication_pad1d", [image[0], pad[:2]]
    yield "reflection_pad2d replication_pad2d", [any_of(image, image[0]), pad]
    yield "reflection_pad1d_backward replication_pad1d_backward", [R(c, h, w + sum(pad[:2])), image[0], pad[:2]]
    yield (
        "reflection_pad2d_backward replication_pad2d_backward",
        [R(n, c, h + sum(pad[2:]), w + sum(pad[:2])), image, pad],
    )
    yield "im2col", [image, [2, 3], [1, 1], [1, 0], [2, 1]]
    yield "col2im", [R(n, 8, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]]

    along, line = index(max(length, 1) + (pick.random() < 0.1), *rows), index(max(length, 1), 3)
    yield "gather", [x, dim, along]
    yield "scatter scatter_add", [x, dim, along, R(*rows)]
    yield "scatter", [x, dim, along, any_of(R(*rows), 2), any_of({}, {"reduce": "add"}, {"reduce": "multiply"})]
    yield "index_select", [x, dim, line]
    yield "index_add index_copy", [x, dim, line, R(*rows)]
    yield "index_fill", [x, dim, line, 3]
    picks = any_of(
        [None, index(c, 3)], [index(n, 2, 1), None, index(h, 3)], [mask(n, c)], [None, None, index(h, 1), index(w, 5)]
    )
    yield "index", [image, picks]
    yield "_index_put_impl", [image, picks, any_of(R(), R(1)), flag]
    yield "_index_put_impl", [image, [index(n, 4)], R(4, c, 1, w), flag]
    yield "embedding", [R(5, 3), index(5, n, 4)]
    yield "embedding_dense_backward", [R(n, 4, 3), index(5, n, 4), 5, any_of(-1, 2), flag]

    m, factors = any_of(1, 2, 5, 0), any_of({}, {}, {"alpha": 2, "beta": any_of(0, 0.5)})
    yield "mm", [R(h, m), R(m, k)]
    yield "linear", [R(h, m), R(k, m), R(k)]
    yield "matmul", [any_of(R(m), R(h, m), R(n, h, m)), any_of(R(m), R(m, k), R(n, m, k))]
    yield "bmm", [R(n, h, m), R(n, m, k)]
    yield "addmm _addmm_activation", [any_of(R(k), R(h, k), R(h, 1), R()), R(h, m), R(m, k), factors]
    yield "baddbmm", [any_of(R(k), R(n, h, k), R(n, 1, k)), R(n, h, m), R(n, m, k), factors]
    yield "addmv", [R(h), R(h, m), R(m), factors]
    yield "dot", [R(m), R(m)]
    yield "linear_backward", [R(n, h, 3), R(n, h, k), R(k, 3), [True] * 3]
    yield "_cdist_forward", [R(n, 3, k), R(n, 4, k), any_of(1.0, 2.0, 3.0), 2]
    a1, a2 = R(n, 3, k), R(n, 4, k)
    yield "_cdist_backward", [Fixed(R(n, 3, 4)), Fixed(a1), Fixed(a2), 2.0, Fixed(torch.cdist(a1, a2))]

    groups, pair = any_of(1, c), lambda *choices: [any_of(*choices), any_of(*choices)]
    stride, wanted = pair(1, 2, 3), [any_of(True, True, False) for _ in range(3)]
    geometry = stride, pair(0, 1), pair(1, 1, 2), flag, [pick.randrange(step) * flag for step in stride], groups
    weight = R(*([c, k] if flag else [k * groups, c // groups]), *pair(1, 2))
    yield "convolution_overrideable", [image, weight, any_of(None, R(k * groups)), *geometry]
    convolved = aten.convolution(image, weight, None, *geometry)
    yield "convolution_backward_overrideable", [R(*convolved.shape), image, weight, *geometry, wanted]
    planes, window = any_of(image, image, image[0]), (pair(2, 3), any_of([], pair(1, 2, 3)), pair(0, 1))
    options = *window, pair(1, 1, 2) if h > 4 < w else [1, 1], flag
    pooled, places = aten.max_pool2d_with_indices(planes, *options)
    yield "max_pool2d_with_indices", [planes, *options]
    yield "max_pool2d_with_indices_backward", [R(*pooled.shape), planes, *options, Fixed(places)]
    options = *window, flag, other_flag, any_of(None, None, None, 3)
    yield "avg_pool2d", [planes, *options]
    yield "avg_pool2d_backward", [R(*aten.avg_pool2d(planes, *options).shape), planes, *options]
    yield "avg_pool3d", [R(n, c, 4, 4, 4), [2] * 3]
    yield "avg_pool3d_backward", [R(n, c, 2, 2, 2), R(n, c, 4, 4, 4), [2] * 3, [2] * 3, [0] * 3, False, True, None]
    yield "adaptive_max_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d", [planes, pair(1, 2)]
    yield "adaptive_max_pool2d_backward", [R(n, c, 2, 2), image, Fixed(aten.adaptive_max_pool2d(image, [2, 2])[1])]
    yield "_adaptive_avg_pool2d_backward", [Fixed(R(n, c, 2, 3)), Fixed(image)]
    yield "adaptive_avg_pool3d _adaptive_avg_pool3d", [Fixed(image), [1, 2, 3]]
    yield "adaptive_avg_pool3d_backward _adaptive_avg_pool3d_backward", [Fixed(R(n, 1, 2, 3)), Fixed(image)]
    for axes, linear in enumerate(["linear", "bilinear", "trilinear"], 1):
        before, after = [n, c, *[3, 4, 5][:axes]], [7, 3, 6][:axes]
        others = ["upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"] * (axes == 2)
        for name in f"upsample_nearest{axes}d", f"_upsample_nearest_exact{axes}d", f"upsample_{linear}{axes}d", *others:
            aligned = [flag] * ("nearest" not in name)
            yield name, [Fixed(R(*before)), after, *aligned]
            yield f"{name}_backward", [Fixed(R(n, c, *after)), after, before, *aligned]

    sampling = Fixed(image), Fixed(R(n, 3, k, 2) / 2), any_of(0, 1, 2), any_of(0, 1, 2), flag
    yield "grid_sampler_2d", sampling
    yield "grid_sampler_2d_backward", [Fixed(R(n, c, 3, k)), *sampling, [True, True]]

    eps = any_of(1e-5, 0.5)
    batch, maybe = R(*[n + 1, c, h, w, 2][: pick.randint(2, 5)]), lambda value: any_of(value, value, value, None)
    yield "native_batch_norm", [batch, maybe(R(c)), maybe(R(c)), R(c), P(c), flag, any_of(0.1, 0.6), eps]
    saved = (R(c), P(c)) if flag else (R(0), R(0))
    yield "native_batch_norm_backward", [R(*batch.shape), batch, maybe(R(c)), R(c), P(c), *saved, flag, eps, wanted]
    last = shape[-any_of(1, 1, 2) :]
    yield "native_layer_norm", [x, last, maybe(R(*last)), maybe(R(*last)), eps]
    if shape and x.numel():
        statistics = aten.native_layer_norm(x, last, None, None, 1e-1)[1:]
        yield "native_layer_norm_backward", [y, x, last, *statistics, R(*last), R(*last), any_of(wanted, [True] * 3)]
    yield "native_group_norm", [image, maybe(R(c)), maybe(R(c)), n, c, h * w, groups, eps]
    yield (
        "native_group_norm_backward",
        [R(*image.shape), image, R(n, groups), P(n, groups), R(c), n, c, h * w, groups, wanted],
    )

    for name, scores, target in ("nll_loss", R(h, 4), index(4, h)), ("nll_loss2d", R(n, 4, h, w), index(4, n, h, w)):
        options = target, None, reduction, any_of(-100, 2)
        loss, total = getattr(aten, f"{name}_forward")(scores, target.tensor, *options[1:])
        yield f"{name}_forward", [scores, *options]
        yield f"{name}_backward", [Fixed(R(*loss.shape)), Fixed(scores), *options, Fixed(total)]
    yield "mse_loss smooth_l1_loss huber_loss", [x, y, reduction]
    yield "mse_loss_backward", [R() if reduction else z, x, y, reduction]
    yield "smooth_l1_loss_backward huber_loss_backward", [R() if reduction else z, x, y, reduction, 0.5]
    yield "binary_cross_entropy", [any_of(P(*shape), x), P(*shape), maybe(z), reduction]
    yield "binary_cross_entropy_backward", [R() if reduction else z, P(*shape), P(*shape), None, reduction]
    yield "binary_cross_entropy_with_logits", [x, y]
    of_losses, options = R() if reduction else R(h), (any_of(1, 2), 0.5, maybe(P(4)), reduction)
    yield "multi_margin_loss", [R(h, 4), index(4, h), *options]
    yield "multi_margin_loss_backward", [of_losses, R(h, 4), index(4, h), *options]
    scores, labels = R(h, 4), torch.randint(-1, 4, (h, 4))
    is_label = aten.multilabel_margin_loss_forward(scores, labels, 0)[1]
    yield "multilabel_margin_loss_backward", [*map(Fixed, (of_losses, scores, labels)), reduction, Fixed(is_label)]
    yield "multilabel_margin_loss_forward", [scores, Fixed(labels), reduction]

    heads = [Fixed(R(n, 2, h, 4).to(dtype)) for dtype in [any_of(torch.float32, torch.float64)] * 3]
    yield "_scaled_dot_product_attention_math", [*heads, None, 0.0, flag]
    yield "_transform_bias_rescale_qkv", [R(n, h, 12), R(12), 2]
    yield "_masked_softmax", [Fixed(R(n, 2, h, h)), Fixed(torch.arange(h).expand(n, h) > 2), 3, 1]
    tokens, projections = Fixed(R(n, h, 4)), [Fixed(R(*each) / 4) for each in ([12, 4], [12], [4, 4], [4])]
    yield "_native_multi_head_attention", [tokens, tokens, tokens, 4, 2, *projections]
    block = [Fixed(R(*each) / 4) for each in ([4], [4], [4], [4], [6, 4], [6], [4, 6], [4])]
    yield "_transformer_encoder_layer_fwd", [tokens, 4, 2, *projections, flag, other_flag, 1e-5, *block]

    yield "full", [shape, number]
    yield "_efficientzerotensor", [shape]
    yield "arange", [*any_of((0, 5, 1), (2**24, 2**24 + 4, 1), (1.5, -2, -0.25))]
    yield "linspace", [-1, 4, 7]
    yield "randperm", [7, {"generator": None}]
    yield "uniform normal exponential bernoulli random", [x]
    yield "random", any_of([x, 9], [x, 2, 9])
    yield "bernoulli", any_of([P(*shape)], [x, Fixed(P(*shape))])
    yield "multinomial", [P(n, 5), 2]
    yield "native_dropout", [x, 0.3, True]
    yield "native_dropout_backward", [x, mask(*shape), 1.5]

    found = Fixed(torch.tensor(float(flag)))
    yield "_amp_foreach_non_finite_check_and_unscale", [[x, y], found, Fixed(torch.tensor(any_of(1.0, 0.25)))]
    scale, steps = torch.tensor([any_of(4.0, 3e38)]), torch.tensor([any_of(0, 2)], dtype=torch.int32)
    yield "_amp_update_scale", [Fixed(scale), Fixed(steps), found, 2.0, 0.5, 3]


# The CPU knows these by other names, or not at all.
ORACLES = {
    aten.convolution_overrideable: aten.convolution,
    aten.convolution_backward_overrideable: lambda g, *args: aten.convolution_backward(
        g, *args[:2], [g.shape[1]], *args[2:]
    ),
    aten.linear_backward: lambda x, g, w, _: (g @ w, g.flatten(0, 1).t() @ x.flatten(0, 1), g.sum((0, 1))),
    aten.adaptive_avg_pool3d_backward: aten._adaptive_avg_pool3d_backward,
    aten._copy_from: lambda source, target: target.copy_(source),
    aten._copy_from_and_resize: lambda source, target: target.copy_(source),
}


@cache
def _by_stem(seed):
    torch.manual_seed(seed)
    found = {}
    for names, args in seeds(random.Random(seed)):
        for name in names.split():
            found.setdefault(name, []).append(args)
    return found


class _Matched(Exception):
    pass


class _StopAtTheDispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, *args, **options):
        raise _Matched


def _match_schema(op, args, options):
    """Raises if these arguments are another overload's."""
    pairs = zip(args, op._schema.arguments, strict=False)
    if any(isinstance(value, torch.Tensor) and "Tensor" not in str(argument.type) for value, argument in pairs):
        raise TypeError
    with suppress(_Matched), _StopAtTheDispatcher():
        op(*args, **options, **dict.fromkeys(outs(op), _BLANK))


class Trial:
    """One call, made in the same way on either device."""

    def __init__(self, op, seed, dtype=None):
        pick = random.Random(f"{op} {seed}")
        fitting = _by_stem(seed).get(op._opname.removesuffix("_"))
        self.op, self.args = op, list(pick.choice(fitting)) if fitting else None
        self.options = self.args.pop() if self.args and isinstance(self.args[-1], dict) else {}
        self.dtype = dtype or pick.choice([torch.float32] * 9 + [torch.float16] * 4 + list(HELD))
        self.has_edges, self.is_mixed, self.is_plain = (pick.random() < share for share in (0.4, 0.1, 0.45))
        self.has_edges &= op.overloadpacket not in WITHOUT_EDGES
        self.is_plain |= op.overloadpacket is aten._amp_foreach_non_finite_check_and_unscale_  # the CPU ignores gaps
        if "backward" in op._opname:  # autograd passes nothing but floats, and the CPU's kernels can crash on others
            self.is_mixed, self.dtype = False, self.dtype if self.dtype.is_floating_point else torch.float32
        self.has_host_numbers = op._opname in ("add", "sub", "mul", "div", "lt", "eq", "maximum", "pow", "remainder")
        self.is_in_place = pick.random() < 0.25
        self.seed, self.described, self.is_widened = seed, [], False

    def _values(self, pick, tensor):
        dtype = pick.choice(HELD) if self.is_mixed else self.dtype
        values = tensor.to(dtype) if dtype.is_floating_point else (tensor * 2).long().to(dtype)
        edges = [x for x in EDGES.get(dtype, ()) if math.isfinite(x) or self.op.overloadpacket not in FINITE_ONLY]
        values = values.clone(memory_format=torch.contiguous_format)
        for place in range(values.numel()) if self.has_edges and edges else ():
            if pick.random() < 0.15:
                values.view(-1)[place] = pick.choice(edges)
        return values.float() if self.is_widened and dtype is torch.float16 else values

    def _placed(self, pick, values, device, is_written):
        layouts = ["plain", "aligned", "misaligned", "transposed", "gaps", "misaligned gaps"]
        layout = (
            "plain" if self.is_plain else pick.choice(layouts + ["expanded"] * (not is_written and values.dim() > 0))
        )
        self.described.append(f"{str(values.dtype)[6:]}{list(values.shape)} {layout}")
        if not values.dim() and not is_written and self.has_host_numbers and len(self.described) == 1 + self.seed % 2:
            self.described[-1] += " on the host"
            return values.clone()
        if layout == "plain":
            return values.clone(memory_format=torch.contiguous_format).to(device)
        if layout == "expanded":
            return values.clone(memory_format=torch.contiguous_format).to(device)[..., :1].expand(values.shape)
        offset = {"transposed": 0, "aligned": 16, "gaps": 32}.get(layout, 3)
        return strided(values, device, offset, 1 + ("gaps" in layout), reverse="aligned" not in layout)

    def run(self, device, like=None):
        """The results, and all memory under the arguments. `like` is the results that an `out=` form should give."""
        pick, made, self.described = random.Random(self.seed), {}, []

        def make(value):
            may_be_written = self.op.overloadpacket is aten.native_batch_norm or (
                value is self.args[0] and len(written(self.op)) > len(outs(self.op))
            )
            if id(value) not in made:
                values = value.tensor if isinstance(value, Fixed) else self._values(pick, value)
                made[id(value)] = self._placed(pick, values, device, may_be_written or isinstance(value, Fixed))
            # Some of the CPU's own kernels misread strides.
            is_only_read = not (self.op.is_view or self.op.overloadpacket in BY_STRIDES or may_be_written)
            return made[id(value)].contiguous() if device == "cpu" and is_only_read else made[id(value)]

        args = [
            (torch.float32 if self.is_widened else self.dtype) if isinstance(x, str) and x == "its dtype" else x
            for x in self.args
        ]
        args, options = tree_map_only((torch.Tensor, Fixed), make, args), dict(self.options)
        if any(each.name == "device" for each in self.op._schema.arguments) and not made:
            options["device"] = device
        if device == "cpu" and like is None:
            _match_schema(self.op, args, options)
        oracle = ORACLES.get(self.op.overloadpacket)
        if outs(self.op) and like is None:
            return tree_leaves((oracle or self.op.overloadpacket)(*args, **options))
        for name, result in zip(outs(self.op), like or (), strict=False):
            result = result.float() if self.is_widened and result.dtype is torch.float16 else result
            blank = torch.zeros_like(result) if pick.random() < 0.85 else result.new_zeros(0)
            fitting = [
                x
                for x in made.values()
                if (x.shape, x.dtype) == (result.shape, result.dtype) and all(x.stride()) and x.dim()
            ]
            if self.is_in_place and fitting and len(like) == 1:
                options[name] = pick.choice(fitting)
                self.described.append("out is an input")
                break
            options[name] = made[name] = self._placed(pick, blank, device, True) if blank.numel() else blank.to(device)
        torch.manual_seed(0)
        if device == "cpu" and (oracle or outs(self.op)):  # some of the CPU's own `out=` forms ignore strides
            targets = [options.pop(name) for name in outs(self.op)]
            results = tree_leaves((oracle or self.op.overloadpacket)(*args, **options))
            resized = [
                out if out.shape == x.shape else out.resize_(x.shape) for out, x in zip(targets, results, strict=False)
            ]
            results = list(map(torch.Tensor.copy_, resized, results)) or results
        else:
            results = tree_leaves(self.op(*args, **options))
        if "output_mask" in (names := [each.name for each in self.op._schema.arguments]):
            results = [x for x, wanted in zip(results, args[names.index("output_mask")], strict=True) if wanted]
        if self.op.overloadpacket is aten.topk:  # ties may fall either way
            results, made = [results[0], args[0].cpu().gather(args[2], results[1].cpu())], {}
        return on_host([*results, *(x if x._base is None else x._base for x in made.values())])

    def __str__(self):
        args = tree_map_only((torch.Tensor, Fixed), lambda _: "T", self.args)
        return f"seed {self.seed}: {args} {self.options or ''} {self.described}{' with edges' * self.has_edges}"


def trials(op, count, dtype=None):
    """Calls that the CPU accepts, with its results."""
    found = 0
    for seed in range(max(count * 10, 200)):
        if found == count:
            return
        if (trial := Trial(op, seed, dtype)).args is None:
            continue
        try:
            like = trial.run("cpu") if outs(op) else None
            wanted = trial.args[-1] if "output_mask" in str(op._schema) else []
            if like and (any(x is None for x in like) or not all(wanted)):  # `out=` needs every gradient
                continue
            expected = trial.run("cpu", like)
        except Exception:
            continue
        found += 1
        yield trial, like, expected


def faults(op, device, count, dtype=None):
    """How many calls ran, and what was wrong with any."""
    ran, found = 0, []
    for trial, like, expected in trials(op, count, dtype):
        ran += 1
        try:
            # The second time, the guard remembers its verdict, and our own work is repeated natively.
            wrong = difference(results := trial.run(device, like), expected)
            wrong = wrong or difference(results := trial.run(device, like), expected)
        except Exception as error:
            wrong = f"raises {error!r:.200}"
        if wrong and "raises" not in wrong and trial.dtype is torch.float16:  # the CPU's rounding can be the larger
            trial.is_widened = True
            wider = trial.run("cpu", like)
            wrong = difference(results, [a.to(b.dtype) for a, b in zip(wider, expected, strict=True)]) and wrong
        if wrong:
            found.append(f"{wrong}; {trial}")
    return ran, found

"""Arguments for every operator that has a rule."""

# mypy: disable-error-code="assignment, arg-type"

import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


class Fixed:
    """A tensor whose dtype and values have a meaning, such as indices. Only its layout varies."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def R(*shape: int) -> Tensor:
    return torch.randn(shape) * 2


def P(*shape: int) -> Tensor:
    return torch.rand(shape) * 0.9 + 0.05


def index(size: int, *shape: int) -> Fixed:
    return Fixed(torch.randint(size, shape))


def mask(*shape: int) -> Fixed:
    return Fixed(torch.rand(shape) < 0.5)


def seeds(pick: random.Random) -> Iterator[tuple[str, Any]]:
    """For groups of operators, arguments and perhaps a dict of options. Each overload takes those that fit."""
    any_of = lambda *choices: pick.choice(choices)  # noqa: E731
    shape = [any_of(1, 2, 2, 3, 4, 5) for _ in range(any_of(0, 1, 2, 2, 3, 4, 5, 5, 6, 7))]
    if shape and pick.random() < 0.06:
        shape[pick.randrange(len(shape))] = 0
    shape = [1] * 9 * (pick.random() < 0.05) + shape
    rank, flag, other_flag = len(shape), any_of(False, True), any_of(False, True)
    dim, narrower = pick.randrange(-max(rank, 1), max(rank, 1)), [any_of(n, n, 1) for n in shape[any_of(0, 0, 1, 2) :]]
    dims, length = pick.sample(range(rank), pick.randint(min(rank, 1), rank)), shape[dim] if shape else 1
    number, reduction = (
        any_of(2, -3, 0.5, 2.5, 0, 1, 1.0, True, 1e-3, 9e-8, 3e-30, -2e30, 300, 1e5, math.inf, math.nan, 2**35),
        any_of(0, 1, 2),
    )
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
    yield "add sub rsub", [x, any_of(b, number), {"alpha": any_of(2, -0.1, 0, 1.0, 9e-8)}]
    yield "div", [x, any_of(b, number), {"rounding_mode": any_of("floor", "trunc", None)}]
    yield "addcmul addcdiv", [x, y, b, {"value": any_of(1, 2, -0.5, 0, 9e-8)}]
    yield "lerp clamp", [x, y, any_of(b, 0.25, 0.8)]
    yield "clamp hardtanh threshold softplus", [x, any_of(-1, 0.5, 3), any_of(0, 2, 6.5)]
    yield "leaky_relu elu", [x, any_of(0.2, 2, 0, 9e-8)]
    yield "gelu", [x, {"approximate": "tanh"}]
    yield "gelu_backward", [x, y, {"approximate": any_of("none", "tanh")}]
    yield "hardsigmoid_backward hardswish_backward sigmoid_backward tanh_backward silu_backward mish_backward", [x, y]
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
    yield "sum mean max argmin any", [R(2, 700, any_of(2, 17)), any_of([1], 1)]
    yield "var", [R(2, 700, 17), [1], {"correction": 0}]
    yield "cumsum", [x, dim]
    yield "var std var_mean std_mean", [x, dims, {"correction": any_of(None, 0, 1), "keepdim": flag}]
    yield "linalg_vector_norm norm", [x, any_of(0, 1, 2, 3, 1.5, -1, math.inf, -math.inf), dims, flag]
    yield "norm", [x, 2, dims, flag, {"dtype": torch.float32}]
    yield "sort", [any_of(x, x.round()), {"stable": True, "dim": dim, "descending": flag}]
    yield "topk", [x, pick.randint(0, length), dim, flag, True]
    yield "bincount", [Fixed(torch.randint(5, [9])), None, any_of(0, 7)]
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
    yield "channel_shuffle pixel_shuffle pixel_unshuffle", [R(n, 4, 4, 6), 2]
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
    yield "max_pool2d max_pool2d_with_indices", [planes, *options]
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
    yield "rms_norm", [x, last, maybe(R(*last)), eps]
    yield "native_layer_norm", [x, last, maybe(R(*last)), maybe(R(*last)), eps]
    if shape and x.numel():
        statistics = aten.native_layer_norm(x, last, None, None, 1e-1)[1:]
        yield "native_layer_norm_backward", [y, x, last, *statistics, R(*last), R(*last), any_of(wanted, [True] * 3)]
    yield "group_norm", [image, groups, maybe(R(c)), maybe(R(c)), eps]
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
    yield "mse_loss l1_loss smooth_l1_loss huber_loss", [x, y, reduction]
    yield "mse_loss_backward", [R() if reduction else z, x, y, reduction]
    yield "smooth_l1_loss_backward huber_loss_backward", [R() if reduction else z, x, y, reduction, 0.5]
    yield "binary_cross_entropy", [any_of(P(*shape), x), P(*shape), maybe(z), reduction]
    yield "binary_cross_entropy_backward", [R() if reduction else z, P(*shape), P(*shape), None, reduction]
    yield "binary_cross_entropy_with_logits", [x, P(*shape), maybe(P(*narrower)), maybe(P(*narrower)), reduction]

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
    yield "bernoulli", any_of([P(*shape)], [x, Fixed(P(*shape))], [x, 0.3])
    yield "multinomial", [P(n, 5), 2]
    yield "native_dropout", [x, 0.3, True]
    yield "native_dropout_backward", [x, mask(*shape), 1.5]

    yield "_foreach_add", [[Fixed(R()), Fixed(R()), Fixed(any_of(R(), x))], 2]
    counts, rates = [Fixed(torch.tensor(3.0))], {"lr": any_of(0.1, Fixed(torch.tensor(0.1))), "maximize": other_flag}
    rates |= {"weight_decay": any_of(0.0, 0.1), "grad_scale": any_of(None, Fixed(torch.tensor(4.0)))}
    adam = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": flag}
    yield "_fused_adam _fused_adamw", [[x], [y], [z], [P(*shape)], [P(*shape)] * flag, counts, rates | adam]
    sgd = {"momentum": 0.9, "dampening": 0.1, "nesterov": flag, "is_first_step": any_of(False, True)}
    yield "_fused_sgd", [[x], [y], [z], rates | sgd]

    found = Fixed(torch.tensor(float(flag)))
    yield "_amp_foreach_non_finite_check_and_unscale", [[x, y], found, Fixed(torch.tensor(any_of(1.0, 0.25)))]
    scale, steps = torch.tensor([any_of(4.0, 3e38)]), torch.tensor([any_of(0, 2)], dtype=torch.int32)
    yield "_amp_update_scale", [Fixed(scale), Fixed(steps), found, 2.0, 0.5, 3]

"""torch's own test samples, from `op_db`, on DirectML against the CPU. scripts/check_operators.py runs them all."""

import copy
import random
import warnings
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_dml_ops._check.agreement import HELD, TOLERANCES, Unheld, difference, on_host, strided

DTYPES = torch.float32, torch.float16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool
# Their results are memory that nothing has written.
UNSET = "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"
WIDER = {torch.uint8: torch.float32, torch.float16: torch.float32, torch.float32: torch.float64}
GROUPS = [
    (info, dtype)
    for info in op_db
    for dtype in DTYPES
    if dtype in info.supported_dtypes("cpu") and not info.name.startswith(("jiterator", "sparse."))
]


class StableSorts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), options=None):
        if op.overloadpacket is not torch.ops.aten.sort:
            return op(*args, **options or {})
        given = dict(zip(["dim", "descending"], args[1:], strict=False)) | (options or {})
        return torch.ops.aten.sort.stable(args[0], **given | {"stable": True})


def label(group):
    info, dtype = group
    return " ".join(filter(None, [info.name, info.variant_test_name, str(dtype)[6:]]))


def cases(group, most=None, seed=0):
    """Each sample twice, plain and strided; or `most` of these, drawn at random."""
    info, dtype = group
    torch.manual_seed(0)
    differentiate = (
        info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") and dtype.is_floating_point
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiate))
    found = [(sample, offset) for number, sample in enumerate(samples) for offset in (None, (16, 3)[number % 2])]
    return found if most is None else random.Random(f"{seed} {label(group)}").sample(found, min(most, len(found)))


def describe(case):
    sample, offset = case
    args, options = tree_map_only(torch.Tensor, lambda x: list(x.shape), ((sample.input, *sample.args), sample.kwargs))
    return f"{args} {options or ''} {'plain' if offset is None else 'strided'}"[:200]


def outcome(info, case, device, widen=False, gain=1):
    """The results, and then the gradients."""
    sample, offset = case

    def leaf(tensor):
        if tensor.dtype not in HELD or tensor.layout is not torch.strided:
            raise Unheld
        values = tensor.detach().to(WIDER.get(tensor.dtype, tensor.dtype) if widen else tensor.dtype, copy=True)
        if gain != 1 and values.is_floating_point():
            values *= gain
        if offset == "contiguous":
            values = values.contiguous()
        moved = strided(values, device, offset) if isinstance(offset, int) else values.to(device)
        return moved.detach().requires_grad_(tensor.requires_grad)

    args, options = tree_map_only(torch.Tensor, leaf, ((sample.input, *sample.args), sample.kwargs))
    if widen and info.name == "_softmax_backward_data":  # it is also told its input's dtype
        args = *args[:-1], args[0].dtype
    torch.manual_seed(0)
    results = tree_leaves(info.op(*args, **options | ({"device": device} if "device" in options else {})))
    roots, leaves = ([x for x in tree_leaves(tree) if getattr(x, "requires_grad", False)] for tree in (results, args))
    found = on_host(results)
    if info.name in UNSET:
        return [torch.zeros_like(each) for each in found]
    if info.name == "topk":  # ties may fall either way, and the gradient with them
        picked = found[0] if not args[0].dim() else args[0].detach().cpu().gather(args[2] if args[2:] else -1, found[1])
        return [each.sort(args[2] if args[2:] else -1).values for each in (found[0], picked)]
    if roots and leaves:
        weights = [torch.arange(x.numel()).view(x.shape).cos().to(x) for x in roots]
        found += on_host(torch.autograd.grad(roots, leaves, weights, materialize_grads=True))
    return found


def verdict(group, case, device):
    """ "right", "wrong" or "raises", with the details; or "left out" if the CPU raises, or DirectML cannot hold it."""
    info = group[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = outcome(info, case, "cpu")
        except Exception:
            return "left out", ""
        try:
            found = outcome(info, case, device)
        except Exception as error:
            return "raises", " ".join(f"{type(error).__name__}: {error}".split())[:200]
        if (wrong := difference(found, expected)) and not _is_the_cpus_error(group, case, found, expected):
            return "wrong", wrong
    return "right", ""


def _is_the_cpus_error(group, case, found, expected):
    """Whether DirectML agrees with the CPU once that is given contiguous tensors, or more digits."""
    info, dtype = group
    if "as_strided" in info.name:
        return False
    if not difference(found, outcome(info, (case[0], "contiguous"), "cpu")):  # some of its kernels misread strides
        return True
    if info.name in ("sort", "argsort", "msort"):  # ours is always stable
        with StableSorts():
            return not difference(found, outcome(info, case, "cpu"))
    if dtype is torch.uint8 and ("interpolate" in info.name or "upsample" in info.name):  # it rounds after each axis
        return (found[0] - outcome(info, case, "cpu", widen=True)[0].clamp(0, 255)).abs().max() < 0.501
    if not dtype.is_floating_point:
        return False
    case, expected = (case[0], "contiguous"), outcome(info, (case[0], "contiguous"), "cpu")
    exact = [a.to(b.dtype) for a, b in zip(outcome(info, case, "cpu", widen=True), expected, strict=True)]
    if not difference(found, exact, typical=torch.max if dtype is torch.float16 else torch.median):
        return True
    # Each step is rounded, and large terms can then cancel. Two things show how far: the CPU's own error, and what one
    # rounding of the inputs does to the exact result.
    nudged = outcome(info, case, "cpu", widen=True, gain=1 - torch.finfo(dtype).eps)
    return all(map(_is_about_as_near, found, expected, exact, nudged))


def _is_about_as_near(ours, theirs, exact, nudged):
    if not difference([ours], [theirs]):
        return True
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not ours.is_floating_point():
        return False
    most = 4 * max((each - exact).nan_to_num(0, 0, 0).abs().max().item() for each in (theirs, nudged))
    return (ours.isclose(theirs, TOLERANCES[ours.dtype], 0, equal_nan=True) | ours.isclose(exact, 0, most)).all()


def in_place(info, *args, **options):
    assert info.inplace_variant(*args, **options) is args[0]
    return args[0]


def into_out(info, *args, **options):
    """`out` starts without elements, so it must also be resized."""
    like = info.op(*args, **options)
    out = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), tuple(like) if isinstance(like, tuple) else like)
    torch.manual_seed(0)
    info.op(*args, **options, out=out)
    return out


def in_form(info, form):
    """The entry of `op_db`, called in this way and without gradients."""
    changed = copy.copy(info)
    changed.op, changed.supports_autograd = partial(form, info), False
    return changed


def names_a_limit(message):
    """Whether an exception says what DirectML cannot do, or what torch allows only on the CPU."""
    return any(words in message for words in ("DirectML has no", "on DirectML must", "to be on cpu"))

"""torch's own test samples, from `op_db`, on DirectML against the CPU. scripts/check_operators.py runs them all."""

import random
import warnings

import torch
from agreement import HELD, Unheld, difference, on_host, strided
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = torch.float32, torch.float16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool
# Their results are memory that nothing has written.
UNSET = "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"
GROUPS = [
    (info, dtype)
    for info in op_db
    for dtype in DTYPES
    if dtype in info.supported_dtypes("cpu") and not info.name.startswith(("jiterator", "sparse."))
]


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


def outcome(info, case, device, widen=False):
    """The results, and then the gradients."""
    sample, offset = case

    def leaf(tensor):
        if tensor.dtype not in HELD or tensor.layout is not torch.strided:
            raise Unheld
        values = tensor.detach().float() if widen and tensor.dtype is torch.float16 else tensor.detach()
        moved = values.clone().to(device) if offset is None else strided(values, device, offset)
        return moved.detach().requires_grad_(tensor.requires_grad)

    args, options = tree_map_only(torch.Tensor, leaf, ((sample.input, *sample.args), sample.kwargs))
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
    info, dtype = group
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
        wrong = difference(found, expected)
        if wrong and case[1] and "as_strided" not in info.name:  # some of the CPU's own kernels misread strides
            wrong = difference(found, outcome(info, (case[0], None), "cpu"))
        if wrong and dtype is torch.float16:  # the CPU's own rounding can be the larger error
            wider = outcome(info, case, "cpu", widen=True)
            wrong = difference(found, [a.to(b.dtype) for a, b in zip(wider, expected, strict=True)]) and wrong
    return ("wrong", wrong) if wrong else ("right", "")

"""Seeded programs of views, in-place writes and reads, run side by side on the CPU and on DirectML."""

import random

import torch

SHAPES = [(6,), (3, 4), (2, 3, 4), (2, 2, 2, 3)]
DTYPES = [torch.float32] * 5 + [torch.float16, torch.int64, torch.int32]


def view(pick, x):
    """Source text of a view of `x`."""
    dim, other = (pick.randrange(max(x.dim(), 1)) for _ in range(2))
    size = x.shape[dim] if x.dim() else 1
    at = pick.randrange(max(size, 1))
    before = ":," * dim
    return pick.choice(
        [
            *[f"x[{before}{at}]", f"x[{before}{at}:]", f"x[{before}:{at + 1}]", f"x[{before}{at}::2]"] * 2,
            f"x.narrow({dim}, {at}, {pick.randrange(size - at + 1)})",
            f"x.transpose({dim}, {other})",
            f"x.permute({pick.sample(range(x.dim()), x.dim())})",
            f"x.movedim({dim}, {other})",
            f"x.unsqueeze({dim})" if x.dim() < 4 else "x.squeeze()",
            f"x.squeeze({dim})",
            "x.view(-1)",
            "x.view(2, -1)",
            "x.reshape(-1, 2)",
            f"x.flatten({dim})",
            "x[...]",
            f"x.diagonal({pick.randrange(-1, 2)}, {dim}, {other})",
            f"x.unfold({dim}, {at + 1}, {pick.randrange(1, 4)})" if x.dim() < 4 else "x.mT",
            "x.expand(2, *x.shape)" if x.dim() < 4 else "x.mT",
            f"x.split({at + 1}, {dim})[{pick.choice([0, -1])}]",
            f"x.split([{at}, {size - at}], {dim})[{pick.randrange(2)}]",
            f"x.chunk(2, {dim})[-1]",
            f"x.unbind({dim})[{at}]",
            f"x.tensor_split(2, {dim})[1]",
            "x.detach()",
            "x.data",
            f"x[...].transpose_({dim}, {other})",
            "x[...].squeeze_()",
        ]
    )


def write(pick):
    """Source text of a write to `x`. `y` is a new tensor of its shape, and `host` one on the CPU."""
    return pick.choice(
        [
            "x.fill_(3)",
            "x.zero_()",
            "x.add_(1)",
            "x.neg_()",
            "x.add_(y)",
            "x.sub_(y, alpha=2)",
            "x.mul_(y.sign())",
            "x.copy_(y)",
            "x.copy_(y.flatten()[0])",
            "x.copy_(host)",
            "x.copy_(host.flatten()[:1].squeeze())",
            "x[...] = y",
            "x[0] = 5",
            "x[-1] += y[0]",
            "x[..., 0] = y[..., -1]",
            "x[..., 1:] = y[..., :-1]",
            "x.clamp_(-2.0, 4.0)",
            "x.relu_()",
            "x.masked_fill_(y > 0, 7)",
            "x[y > 0] = 2",
            "torch.add(y, 1, out=x)",
        ]
    )


def overlaps(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride(), x.storage_offset())
    return places.unique().numel() < x.numel()


def check(seed, device, steps=10):
    """Values are small whole numbers, so both devices are exact. Odd seeds take gradients too."""
    pick, generator, program = random.Random(seed), torch.Generator().manual_seed(seed), []
    training = seed % 2 == 1
    dtype = torch.float32 if training else pick.choice(DTYPES)
    leaves = []

    def new(shape):
        values = torch.randint(-9, 10, shape, generator=generator).to(dtype)
        leaves.append([values.to(where, copy=True).requires_grad_(training) for where in ("cpu", device)])
        return [leaf.clone() for leaf in leaves[-1]]

    def agree(pair, what):
        want, got = (each.detach().cpu() for each in pair)
        assert torch.equal(got, want), f"{what} is {got}, not {want}"

    tensors = [new(pick.choice(SHAPES))]
    program.append(f"t0: {tensors[0][0].shape} {dtype}")
    try:
        while len(program) <= steps:
            which = pick.choice([pick.randrange(len(tensors)), len(tensors) - 1])
            xs, writing = tensors[which], pick.random() < 0.4
            # The gradient of a write is undefined if the view's base overlaps itself.
            written = [xs[0], xs[0]._base] if training and xs[0]._is_view() else [xs[0]]
            if writing and (any(map(overlaps, written)) or not xs[0].numel()):
                continue
            text = write(pick) if writing else f"made = {view(pick, xs[0])}"
            ys = new(xs[0].shape) if writing else [None, None]
            host = torch.randint(9, xs[0].shape, generator=generator).to(dtype)
            scopes = [{"torch": torch, "x": x, "y": y, "host": host} for x, y in zip(xs, ys, strict=True)]
            try:
                exec(text, scopes[0])
            except (RuntimeError, IndexError):
                if writing and training:
                    break  # autograd may refuse a write after making it
                continue
            program.append(f"x = t{which}; {text.replace('made', f't{len(tensors)}')}")
            exec(text, scopes[1])
            if not writing:
                tensors.append([scope["made"] for scope in scopes])
            if pick.random() < 0.2:  # a read refreshes a copy, so most steps go without
                program.append(f"read t{(read := pick.randrange(len(tensors)))}")
                agree(tensors[read], f"t{read}")
        else:
            for i in pick.sample(range(len(tensors)), len(tensors)):
                agree(tensors[i], f"t{i}")
            if training:
                check_gradients(tensors, leaves, generator, agree)
    except Exception as error:
        raise AssertionError("\n".join([f"seed {seed}", *program, str(error)])) from error


def check_gradients(tensors, leaves, generator, agree):
    weights = [torch.randint(4, pair[0].shape, generator=generator).float() for pair in tensors]

    def gradients(side):
        outputs = [
            (pair[side], weight) for pair, weight in zip(tensors, weights, strict=True) if pair[side].requires_grad
        ]
        return torch.autograd.grad(
            [output for output, _ in outputs],
            [pair[side] for pair in leaves],
            [weight.to(output.device) for output, weight in outputs],
            materialize_grads=True,
        )

    try:
        expected = gradients(0)
    except RuntimeError:  # a later write spoilt what the backward needs
        return
    for i, pair in enumerate(zip(expected, gradients(1), strict=True)):
        agree(pair, f"The gradient of leaf {i}")

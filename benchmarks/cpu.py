"""The CPU kernels beside their peers and the memory floor."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import allocator
import glue
import headline
import models
import torch
import torchvision
from headline import Gain
from peers import other_libraries
from timing import Candidates, bound, error_of, interleaved, milliseconds, reported, table
from torch import Tensor
from workloads import DEFORMABLE, FORMATS, MAIN, OTHER_SHAPES, PAIRS, TRAINING, Resample, RoiPool, ValueScale, Workload

GROUPS = {
    "Forward": MAIN,
    "Deformable operators": DEFORMABLE,
    "Other shapes": OTHER_SHAPES,
    "With a consumer": PAIRS,
    "Training": TRAINING,
    "Layouts and dtypes": FORMATS,
}
PEER_COLUMNS = ["Fastest peer, ms", "Peer", "Speed-up"]


class Result(NamedTuple):
    name: str
    target: float | None
    ours: float
    floor: float | None
    stock: float
    peer_name: str
    peer: float

    def verdict(self) -> str:
        if self.target is None:
            return "none"
        return f"{self.target:g}×" + " **missed**" * (self.peer / self.ours < self.target)

    def peer_cells(self) -> list[str]:
        return [milliseconds(self.peer), self.peer_name, f"{self.peer / self.ours:.2f}×"]

    def gain(self, label: str) -> Gain:
        return Gain(label, self.stock / self.ours, self.peer / self.ours, self.peer_name)

    def cells(self) -> list[str]:
        return [self.name, *map(milliseconds, (self.ours, self.floor, self.stock)), *self.peer_cells(), self.verdict()]


def memory_floor(work: Workload) -> Callable[[], object]:
    """Reads the input once, and fills an output that is already mapped. Training does the same backwards."""
    input, output = work.inputs[0], work.ours(*work.inputs)
    steps = [(input, output), *[(output, torch.empty_like(input))] * work.backward]
    calls = []
    for source, target in steps:
        calls += [source.as_strided((source.numel(),), (1,)).view(torch.float32).amax, partial(target.fill_, 1)]
    calls += [output.sum] * work.consumed
    return lambda: [call() for call in calls]


def check(name: str, work: Workload, candidates: Candidates) -> None:
    expected = candidates[work.stock_name]()
    # torch's uint8 resize rounds between its passes.
    rounding = 2 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.02
    for who, call in candidates.items():
        if who != work.stock_name and (error := error_of(call(), expected)) > max(3e-4, rounding) * (not work.exact):
            if who == "ours":
                raise SystemExit(f"{name}: our result is off by {error:.1e}")
            print(f"{name}: {who}'s result is off by {error:.1e}")


def measure(name: str, work: Workload, brief: bool = False) -> Result:
    """`brief` leaves out the check and the floor."""
    ours, peers = bound(work, work.ours, work.inputs), other_libraries(work)
    peers[work.stock_name] = bound(work, work.stock, work.inputs)
    if brief:
        for _ in range(10):  # the default heap takes several calls to reach its size
            ours()
    else:
        check(name, work, {"ours": ours, **peers})
    floor = {"floor": memory_floor(work)} if work.has_floor and not brief else {}
    times = interleaved({"ours": ours, **floor, **peers}, rounds=7 if brief else 5, budget=2 if brief else 0.8)
    fastest = min(peers, key=times.__getitem__)
    stock, target = times[work.stock_name], None if brief else work.target
    result = Result(name, target, times["ours"], times.get("floor"), stock, fastest, times[fastest])
    reported(*result.cells())
    return result


def beside_channels_last(name: str, work: Workload) -> list[str]:
    (x,) = work.inputs
    stock = partial(work.stock, x.contiguous(memory_format=torch.channels_last))
    ours, theirs = interleaved({"ours": partial(work.ours, x), "stock": stock}).values()
    return reported(name, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}×")


def on_threads(count: int, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return lambda: (torch.set_num_threads(count), call())[1]


def tenth_of(work: Workload) -> Workload:
    if not isinstance(work, Resample | ValueScale):
        return replace(work, boxes=math.ceil(work.boxes / 10))
    work = replace(work, shape=(*work.shape[:2], work.shape[2] // 10, work.shape[3]))
    return replace(work, size=(work.size[0] // 10, work.size[1])) if isinstance(work, Resample) else work


def scaling(name: str, work: Workload) -> list[str]:
    """Two threads against one, for our kernel and the floor; and the time that ten times the work takes."""

    def calls(work: Workload) -> Candidates:
        return {"ours": partial(work.ours, *work.inputs), "floor": memory_floor(work)}

    candidates = {f"{who} {count}": on_threads(count, call) for who, call in calls(work).items() for count in (1, 2)}
    candidates |= {f"{who} tenth": on_threads(2, call) for who, call in calls(tenth_of(work)).items()}
    times = interleaved(candidates, rounds=3)
    pairs = ("1", "2"), ("2", "tenth")
    ratios = [times[f"{who} {slow}"] / times[f"{who} {fast}"] for slow, fast in pairs for who in ("ours", "floor")]
    return reported(name, *(f"{ratio:.2f}×" for ratio in ratios))


def one_small_box(channels: int) -> list[str]:
    work = RoiPool((1, channels, 38, 63), 1, 16, max_side=64)
    stock = partial(torchvision.ops.roi_pool, *work.inputs, 7, 1 / 16)
    ours, theirs = interleaved({"ours": partial(work.ours, *work.inputs), "stock": stock}).values()
    return reported(str(channels), f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}×")


def chosen(only: str, title: str, group: dict[str, Workload]) -> Iterator[tuple[str, Workload]]:
    """Copies, so that a row's inputs are freed after it."""
    names = [name for name in group if only in f"{title} {name}"]
    if names:
        print(f"\n{title}")
    return ((name, replace(group[name])) for name in names)


def sections(only: str) -> Iterator[str]:
    header = ["Workload", "Ours, ms", "Floor, ms", "torch or torchvision, ms", *PEER_COLUMNS, "Target"]
    for title, group in GROUPS.items():
        rows = [measure(name, work).cells() for name, work in chosen(only, title, group)]
        yield f"## {title}\n\n{table(header, rows)}"

    yield f"## Glue\n\n{table(glue.HEADER, [cells for cells, _ in glue.measured(only)])}"

    resizes = {name: work for name, work in MAIN.items() if isinstance(work, Resample) and not work.channels_last}
    title = "NCHW beside torch's channels_last"
    rows = [beside_channels_last(*each) for each in chosen(only, title, resizes)]
    yield f"## {title}\n\n{table(['Workload', 'Ours, ms', 'torch on channels_last, ms', 'Speed-up'], rows)}"

    rows = [scaling(name, work) for name, work in chosen(only, "Scaling", MAIN) if work.has_floor]
    header = ["Workload", "Two threads over one", "The floor's", "Time over a tenth of the boxes or rows"]
    yield f"## Scaling\n\n{table([*header, header[2]], rows)}"

    rows = [one_small_box(channels) for channels in (3, 256) if only in "One small box"]
    yield f"## One small box\n\n{table(['Channels', 'Ours, µs', 'torchvision, µs', 'Speed-up'], rows)}"


def with_recycling(only: str) -> list[str]:
    return list(sections(only))


def by_default(only: str) -> tuple[list[str], list[Gain]]:
    results = [measure(name, work, brief=True) for name, work in chosen(only, "Default allocator", MAIN | DEFORMABLE)]
    rows = [[each.name, milliseconds(each.ours), milliseconds(each.stock), *each.peer_cells()] for each in results]
    glued = {cells[0]: (cells, gains) for cells, gains in glue.measured(only)}
    timed = list(models.measured(lambda name: only in f"Whole models {name}"))
    texts = [
        f"## Default allocator\n\n{table(['Workload', 'Ours, ms', 'torch or torchvision, ms', *PEER_COLUMNS], rows)}",
        f"## Glue with the default allocator\n\n{table(glue.HEADER, [cells for cells, _ in glued.values()])}",
        f"## Whole models\n\n{table(models.HEADER, [each.cells() for each in timed])}",
    ]
    by_name = {each.name: each for each in results}
    gains = [by_name[name].gain(label) for name, label in headline.OPERATORS.items() if name in by_name]
    if glue.FRAME in glued:
        cells, over = glued[glue.FRAME]
        gains.append(Gain(glue.FRAME, over["torchvision"], over[cells[3]], cells[3]))
    return texts, gains + [Gain(headline.MODELS[x.name], x.gain) for x in timed if x.name in headline.MODELS]


def page(only: str, threads: int) -> tuple[list[str], list[Gain]]:
    """The sections, and the figures for the README."""
    plain, gains = allocator.under(allocator.DEFAULT, threads, by_default, only)
    recycled = allocator.under(allocator.RECYCLING, threads, with_recycling, only)
    setting = f"The first three sections ran with no setting, and the rest with `GLIBC_TUNABLES={allocator.RECYCLING}`."
    return [*[setting] * allocator.IS_GLIBC, *plain, *recycled], gains

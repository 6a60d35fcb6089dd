"""The CPU kernels beside their peers and the memory floor."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torchvision
from peers import other_libraries
from timing import Candidates, bound, error_of, interleaved, table
from torch import Tensor
from workloads import FORMATS, MAIN, OTHER_SHAPES, TRAINING, RoiPool, Workload


class Result(NamedTuple):
    name: str
    target: float
    ours: float
    stock: float
    peer_name: str
    peer: float
    floor: float

    def cells(self) -> list[str]:
        speed_up = self.peer / self.ours
        times = [f"{seconds * 1e3:.3g}" for seconds in (self.ours, self.floor, self.stock, self.peer)]
        verdict = f"{self.target:g}×" + ("" if speed_up >= self.target else " **missed**")
        return [self.name, *times, self.peer_name, f"{speed_up:.2f}×", verdict]


def memory_floor(input: Tensor, output: Tensor) -> Callable[[], Tensor]:
    """Read the input once, and fill an output that is already mapped."""
    words = input.as_strided((input.numel(),), (1,)).view(torch.float32)
    return lambda: (words.amax(), output.fill_(1))[1]


def measure(name: str, work: Workload) -> Result:
    stock_name = "torchvision" if isinstance(work, RoiPool) else "torch"
    peers = {stock_name: bound(work, work.stock, work.inputs), **({} if work.torch_only else other_libraries(work))}
    ours, expected = bound(work, work.ours, work.inputs), peers[stock_name]()
    # Peers may round differently; a wrong cell in ours shows, because roi_pool must be exact.
    tolerance = 0 if isinstance(work, RoiPool) else max(3e-4, 2 * torch.finfo(expected.dtype).eps)
    for who, call in {"ours": ours, **peers}.items():
        if who != stock_name and (error := error_of(call(), expected)) > tolerance:
            if who == "ours":
                raise SystemExit(f"{name}: our result is off by {error:.1e}")
            print(f"{name}: {who}'s result is off by {error:.1e}")
    floors = [memory_floor(work.inputs[0], output := work.ours(*work.inputs))]
    floors += [memory_floor(output, torch.empty_like(work.inputs[0]))] * work.backward
    times = interleaved({"ours": ours, "floor": lambda: [floor() for floor in floors], **peers})
    fastest = min(peers, key=times.__getitem__)
    result = Result(name, work.target, times["ours"], times[stock_name], fastest, times[fastest], times["floor"])
    print(*result.cells(), sep="  ", flush=True)
    return result


def on_threads(count: int, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return lambda: (torch.set_num_threads(count), call())[1]


def scaling(name: str, work: Workload) -> list[str]:
    """Two threads against one, for our kernel and the floor; and the time that ten times the work takes."""
    if isinstance(work, RoiPool):
        tenth = replace(work, boxes=math.ceil(work.boxes / 10))
    else:
        work_of = {"shape": (*work.shape[:2], work.shape[2] // 10, work.shape[3])}
        tenth = replace(
            work, **work_of, **({"size": (work.size[0] // 10, work.size[1])} if hasattr(work, "size") else {})
        )

    def calls(work: Workload) -> Candidates:
        return {
            "ours": partial(work.ours, *work.inputs),
            "floor": memory_floor(work.inputs[0], work.ours(*work.inputs)),
        }

    candidates = {f"{who} {count}": on_threads(count, call) for who, call in calls(work).items() for count in (1, 2)}
    times = interleaved(candidates | {f"{who} tenth": on_threads(2, call) for who, call in calls(tenth).items()})
    pairs = ("1", "2"), ("2", "tenth")
    ratios = [times[f"{who} {slow}"] / times[f"{who} {fast}"] for slow, fast in pairs for who in ("ours", "floor")]
    row = [name, *(f"{ratio:.2f}×" for ratio in ratios)]
    print(*row, sep="  ", flush=True)
    return row


def one_small_box(channels: int) -> list[str]:
    work = RoiPool((1, channels, 38, 63), 1, 16, max_side=64)
    stock = partial(torchvision.ops.roi_pool, *work.inputs, 7, 1 / 16)
    times = interleaved({"ours": partial(work.ours, *work.inputs), "stock": stock})
    row = [
        str(channels),
        *(f"{seconds * 1e6:.1f}" for seconds in times.values()),
        f"{times['stock'] / times['ours']:.2f}×",
    ]
    print("one small box", *row, sep="  ", flush=True)
    return row


def sections(only: str, results: list[Result]) -> Iterator[str]:
    header = [
        "Workload",
        "Ours, ms",
        "Floor, ms",
        "torch or torchvision, ms",
        "Fastest peer, ms",
        "Peer",
        "Speed-up",
        "Target",
    ]
    groups = {"Forward": MAIN, "Other shapes": OTHER_SHAPES, "Training": TRAINING, "Layouts and dtypes": FORMATS}
    for title, group in groups.items():
        measured = [measure(name, replace(work)) for name, work in group.items() if only in f"{title} {name}"]
        results += measured if group is MAIN else []
        yield f"## {title}\n\n{table(header, [result.cells() for result in measured])}"
    rows = [scaling(name, replace(work)) for name, work in MAIN.items() if only in f"Scaling {name}"]
    header = [
        "Workload",
        "Two threads over one",
        "The floor's",
        "Time over a tenth of the boxes or rows",
        "The floor's",
    ]
    yield f"## Scaling\n\n{table(header, rows)}"
    rows = [one_small_box(channels) for channels in (3, 256) if only in "One small box"]
    yield f"## One small box\n\n{table(['Channels', 'Ours, µs', 'torchvision, µs', 'Speed-up'], rows)}"

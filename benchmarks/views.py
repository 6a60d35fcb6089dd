"""What a view costs the host on DirectML: before patch(), under it, and after undo()."""

import timeit
from collections import defaultdict

import torch
import torch_directml
from timing import table

import torch_dml_ops

VIEWS = "x.view(-1)", "x.reshape(-1)", "x.permute(1, 0)", "x[0]", "x[1]"
TENSORS = {"DirectML": torch.zeros(4, 4).to(torch_directml.device()), "CPU": torch.zeros(4, 4)}
ROUNDS = 30
seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))


def measure(when: str) -> None:
    for device, x in TENSORS.items():
        for view in VIEWS:
            seconds[f"{device}, {when}"][view] += timeit.repeat(view, number=100, repeat=5, globals={"x": x})


if __name__ == "__main__":
    for _ in range(ROUNDS):
        measure("never patched")
    for _ in range(ROUNDS):
        with torch_dml_ops.patch():
            measure("patched")
        measure("undone")
    rows = [[case, *(f"{min(times) * 1e4:.1f}" for times in seconds[case].values())] for case in sorted(seconds)]
    print(table(["Least µs for a call", *(f"`{view}`" for view in VIEWS)], rows))

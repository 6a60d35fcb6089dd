"""What a view costs the host on DirectML: before patch(), under it, and after undo()."""

import timeit

import torch
import torch_directml
from timing import table

import torch_dml_ops

VIEWS = "x.view(-1)", "x.reshape(-1)", "x.t()", "x[0]", "x[:, :2]", "x[1]"


def microseconds(device: torch.device) -> list[str]:
    names = {"x": torch.zeros(4, 4).to(device)}
    return [f"{min(timeit.repeat(view, number=100, repeat=30, globals=names)) * 1e4:.1f}" for view in VIEWS]


if __name__ == "__main__":
    devices, rows = (torch_directml.device(), torch.device("cpu")), []
    rows += [[f"{device.type}, before", *microseconds(device)] for device in devices]
    with torch_dml_ops.patch():
        rows += [[f"{device.type}, patched", *microseconds(device)] for device in devices]
    rows += [[f"{device.type}, undone", *microseconds(device)] for device in devices]
    print(table(["µs", *(f"`{view}`" for view in VIEWS)], sorted(rows, key=lambda row: row[0][0])))

"""Run the benchmark, and write its tables and chart."""

import argparse
import os
import platform
import re
from importlib import metadata
from pathlib import Path

THREADS = 2
if hasattr(os, "sched_setaffinity"):  # before any library starts its threads
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])

from torch_dml_ops._cpu.core import INSTRUCTION_SET  # noqa: E402


def machine(packages: list[str]) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ["torch", "torchvision", *packages])
    processor = found[1] if found else platform.processor()
    return f"{processor}, {INSTRUCTION_SET}, {THREADS} threads, {platform.system()}; {versions}"


def draw_chart(results: list, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.32 * len(results)), layout="constrained")
    axes = figure.subplots()
    for shift, label, colour, field in (
        (-0.2, "torch or torchvision", "#b8c4d0", "stock"),
        (0.2, "the fastest peer", "#1f6fb4", "peer"),
    ):
        ratios = [getattr(result, field) / result.ours for result in results]
        bars = axes.barh([row + shift for row in range(len(results))], ratios, 0.4, color=colour, label=f"over {label}")
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set(
        xscale="log", xlim=(0.25, None), xlabel=f"Speed-up on {THREADS} CPU threads", ylim=(len(results) - 0.4, -0.6)
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "directml"], default="cpu")
    parser.add_argument("--only", default="", help="just print the rows whose section or name holds this text")
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent.parent / "docs/benchmarks", help="a folder"
    )
    args = parser.parse_args()

    results: list = []
    if args.device == "cpu":
        import cpu

        title, packages = "CPU", ["onnxruntime", "openvino", "opencv-python-headless", "transformers"]
        sections, results = cpu.page(args.only, THREADS)
    else:
        import directml
        from timing import start_threads

        start_threads(THREADS)
        title, packages = "DirectML", ["torch-directml"]
        sections = list(directml.sections(args.only))
        print(*sections[:-1], sep="\n\n")
    if args.only:
        return
    command = f"python benchmarks/run.py --device {args.device}"
    origin = f"Written by `{command}`; [the method](../performance.md).\n\nMachine: {machine(packages)}."
    args.output.mkdir(parents=True, exist_ok=True)
    page = args.output / f"{args.device}.md"
    page.write_text("\n\n".join([f"# {title} benchmark", origin, *sections]) + "\n", encoding="utf-8")
    if results:
        draw_chart(results, page.with_suffix(".png"))
    print(f"Wrote {page}")


if __name__ == "__main__":
    main()

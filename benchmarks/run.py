"""Run the benchmark, and write its tables and chart."""

import argparse
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import readme

THREADS = 2
PAGES = Path(__file__).resolve().parent.parent / "docs/benchmarks"
if hasattr(os, "sched_setaffinity"):  # before any library starts its threads
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])

from torch_dml_ops._cpu.core import INSTRUCTION_SET  # noqa: E402


def machine(packages: list[str]) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ["torch", "torchvision", *packages])
    processor = found[1] if found else platform.processor()
    return f"{processor}, {INSTRUCTION_SET}, {THREADS} threads, {platform.system()}; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "directml"], default="cpu")
    parser.add_argument("--only", default="", help="just print the rows whose section or name holds this text")
    parser.add_argument("--output", type=Path, default=PAGES, help="another folder, which leaves the README alone")
    args = parser.parse_args()

    gains: list = []
    if args.device == "cpu":
        import cpu

        title, packages = "CPU", ["onnxruntime", "openvino", "opencv-python-headless", "transformers"]
        sections, gains = cpu.page(args.only, THREADS)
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
    if gains:
        import headline

        headline.draw_chart(gains, page.with_suffix(".png"))
        if args.output == PAGES:
            readme.write_table("benchmarks/run.py", f"On {machine([])}.\n\n{headline.as_table(gains)}")
    print(f"Wrote {page}")


if __name__ == "__main__":
    main()

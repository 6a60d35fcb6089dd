"""Run all of torch's own test samples on DirectML under patch(), against the CPU.

It exits non-zero if a sample is wrong or ends the process, or if 1% of them raise. Needs expecttest.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/patch"))
GROUPS_PER_PROCESS = 600  # torch-directml keeps all that it compiles


def work(options: argparse.Namespace, job: int, start: tuple[int, int]) -> None:
    """Reports each sample before running it, so that the parent knows which one aborted."""
    import sweep
    import torch
    import torch_directml

    import torch_dml_ops

    torch.set_num_threads(1)
    torch_dml_ops.patch()
    chosen = [group for group in sweep.GROUPS if not options.only or group[0].name in options.only]
    chosen = [group for group in chosen if not options.dtype or str(group[1])[6:] in options.dtype][job :: options.jobs]
    for place, group in list(enumerate(chosen))[start[0] :][:GROUPS_PER_PROCESS]:
        for number, case in enumerate(sweep.cases(group, options.most)):
            if (place, number) >= start:
                print(json.dumps([place, number, f"{sweep.label(group)} | {sweep.describe(case)}"]), flush=True)
                print(json.dumps(sweep.verdict(group, case, torch_directml.device())), flush=True)
    if start[0] + GROUPS_PER_PROCESS >= len(chosen):
        print(json.dumps([]), flush=True)


def supervise(job: int) -> Counter[str]:
    counts, start, sample = Counter[str](), (0, 0), ""
    while True:
        command, began = [sys.executable, *sys.argv, "--worker", json.dumps([job, start])], start
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            for report in (json.loads(line) for line in worker.stdout if line.startswith("[")):
                if not report:
                    return counts
                if len(report) == 3:
                    start, sample = (report[0], report[1] + 1), report[2]
                    continue
                counts[report[0]] += 1
                if report[1]:
                    print(sample, *report, sep=" | ", flush=True)
        if not worker.returncode:
            start = began[0] + GROUPS_PER_PROCESS, 0
        elif start == began:
            sys.exit("The worker failed outside a sample.")
        else:
            print(sample, "aborts", sep=" | ", flush=True)
            counts["aborts"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names in op_db; the default is all")
    parser.add_argument("--dtype", action="append", help="the default is all seven")
    parser.add_argument("--most", type=int, help="cases of each function and dtype; the default is all")
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options, options.worker[0], tuple(options.worker[1]))
    with ThreadPoolExecutor(options.jobs) as pool:
        counts = sum(pool.map(supervise, range(options.jobs)), Counter[str]())
    ran = counts.total() - counts["left out"]
    print(f"{ran} samples: {counts['wrong']} wrong, {counts['aborts']} abort, {counts['raises']} raise.")
    print(f"{counts['left out']} more raise on the CPU, or need a tensor that DirectML cannot hold.")
    sys.exit(bool(counts["wrong"] or counts["aborts"] or counts["raises"] * 100 >= ran))


if __name__ == "__main__":
    main()

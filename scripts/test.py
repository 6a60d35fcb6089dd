"""Set up both torch versions under .cache/, run the tests on them, and say what could not be run."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
import venv
from collections import deque
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from build_wheels import ROOT, build_wheel

CACHE, TESTS, WHEELS = ROOT / ".cache", ROOT / "tests", ROOT / ".cache/wheels"
NEWEST = ["torch==2.14.1", "torchvision==0.29.1", "build", "mypy==2.5.0", "ruff==0.17.8"]
HAS_ADAPTER = "import torch_directml; assert torch_directml.is_available()"
STARTED = time.monotonic()

not_run: list[str] = []
failed: list[str] = []


def minutes() -> str:
    return f"{(time.monotonic() - STARTED) / 60:.1f} min"


def check(*command: object, cwd: Path = ROOT, **variables: str) -> bool:
    """Run a command whose failure should not hide the other results. Its last lines are kept for the summary."""
    words, last_lines = list(map(str, command)), deque[bytes](maxlen=8)
    print(f"\n[{minutes()}] $ {shlex.join(words)}", flush=True)
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
    with subprocess.Popen(words, cwd=cwd, env=os.environ | variables, **streams) as process:
        for line in process.stdout:
            last_lines.append(line)
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    if code := process.returncode:
        failed.append(f"{shlex.join(words)} (exit {code})\n{b''.join(last_lines).decode(errors='replace')}")
    return code == 0


def run(*command: object) -> None:
    if not check(*command):
        exit_on_failures()


def exit_on_failures() -> None:
    if failed:
        sys.exit("\n".join(f"FAILED: {each}" for each in failed))


def environment(name: str, wheel: Path, extras: str, *packages: str) -> Path:
    """The Python of a virtual environment that holds this wheel."""
    python = CACHE / name / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(CACHE / name, with_pip=True)
    run(python, "-m", "pip", "install", "-qq", f"{wheel}[{extras}]", *packages)
    run(python, "-m", "pip", "install", "-qq", "--no-deps", "--force-reinstall", wheel)
    return python


def find_adapter(python: Path, test_device: bool) -> dict[str, str] | str:
    """The variables under which DirectML has an adapter, or else why it has none."""
    if subprocess.run([python, "-c", HAS_ADAPTER], capture_output=True).returncode == 0:
        return {}
    if not test_device or sys.platform != "linux":
        return "there is no adapter"
    built = subprocess.run(
        [sys.executable, TESTS / "softgpu/setup.py", CACHE / "softgpu"], capture_output=True, text=True
    )
    if built.returncode:
        return f"there is no adapter, and {built.stderr.strip()}"
    not_run.append("DirectML on a hardware GPU: the tests used the software test device")
    return dict(word.split("=", 1) for word in shlex.split(built.stdout) if word != "export")


def test_with_directml(wheel: Path, test_device: bool, strict: bool) -> None:
    if sys.version_info >= (3, 13) or sys.platform == "darwin":
        problem = "torch-directml needs Python 3.10 to 3.12, on Windows or Linux"
        not_run.append(f"torch 2.4.1 and DirectML: {problem}")
    else:
        python = environment("torch-2.4.1", wheel, "test,directml")
        found = find_adapter(python, test_device)
        if isinstance(found, dict):
            # In tests/, so that Python imports the installed package and not the source.
            check(python, "-m", "pytest", "-q", cwd=TESTS, **found, REQUIRE_DIRECTML="1" if strict else "")
            return
        not_run.append(f"DirectML: {(problem := found)}")
        check(python, "-m", "pytest", "-q", "-m", "not directml", cwd=TESTS)
    if strict:
        failed.append(f"DirectML cannot run: {problem}")


def test_on_windows() -> None:
    wine = CACHE / "wine"
    run(TESTS / "softgpu/windows/setup", wine)
    pip = sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--upgrade", "--platform", "win_amd64"
    run(*pip, "--target", wine / "python/Lib/site-packages", build_wheel("win_amd64", WHEELS))
    # Wine has no traffic counters, no compiler for Inductor, and none of the examples' or ONNX's packages.
    chosen = "-m", "not counters and not toolchain", "--ignore=test_onnx.py", "--ignore=test_examples.py"
    check("timeout", 1200, wine / "winpy", "-m", "pytest", "-q", *chosen, cwd=TESTS, REQUIRE_DIRECTML="1")


def test_packaging(python: Path) -> None:
    run(python, "-m", "build", "-q", "--sdist", "--outdir", WHEELS)
    sdist = max(WHEELS.glob("*.tar.gz"), key=os.path.getmtime)
    for source in (build_wheel("manylinux2014_x86_64", WHEELS), sdist, f"git+{ROOT.as_uri()}"):
        with tempfile.TemporaryDirectory() as folder:
            run(python, "-m", "pip", "install", "-qq", "--no-deps", "--no-cache-dir", "--target", folder, source)
            check(python, ROOT / "examples/detect.py", cwd=Path(folder), PYTHONPATH=folder)
    print("Cross-compiled", build_wheel("manylinux2014_aarch64", WHEELS).name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-test-device", action="store_true", help="do not build the software Direct3D 12 device")
    parser.add_argument("--all", action="store_true", help="also Windows under Wine and packaging; DirectML must run")
    args = parser.parse_args()

    wheel = build_wheel(None, WHEELS)
    python = environment("torch-2.14.1", wheel, "test", *NEWEST)
    check(python, "-m", "ruff", "check")
    check(python, "-m", "ruff", "format", "--check")
    check(python, "-m", "mypy")
    check(python, "-m", "pytest", "-q", "-m", "not directml", cwd=TESTS)
    test_with_directml(wheel, not args.no_test_device, args.all)
    if args.all:
        test_on_windows()
        test_packaging(python)
    else:
        not_run.append("Windows under Wine, and packaging: pass --all, as root on Debian")
    print("", *(f"Not run: {each}" for each in not_run), "pytest lists above any test that it skipped.", sep="\n")
    exit_on_failures()
    print(f"All that ran passed, in {minutes()}.")


if __name__ == "__main__":
    main()

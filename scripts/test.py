"""Set up both torch versions under .cache/, run the tests on them side by side, and say what could not be run."""

import argparse
import contextlib
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
import time
import venv
import zipfile
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from build_wheels import ROOT, build_wheel

CACHE, TESTS, WHEELS = ROOT / ".cache", ROOT / "tests", ROOT / ".cache/wheels"
NEWEST = ["torch==2.14.1", "torchvision==0.29.1", "mypy==2.5.0", "ruff==0.17.8"]
# Ultralytics is AGPL, so never a dependency. Without torch's pin, pip would upgrade it for accelerate.
OLDEST = ["build", "torch==2.4.1", "accelerate==1.15.0", "transformers==4.49.0", "ultralytics==8.3.100"]
# The newest that run on torch 2.4.1, with what they need beyond the above. The recipes are tested on both.
LIBRARIES = ["transformers==4.57.6", "tokenizers==0.22.2", "lightning==2.6.6", "lightning-utilities", "torchmetrics"]
LIBRARIES += ["ultralytics==8.4.190", "ultralytics-thop", "polars", "polars-runtime-32"]
HAS_ADAPTER = "import torch_directml; assert torch_directml.is_available()"
# These test the native libraries, which are the same for both versions of torch.
NATIVE_ONLY = "test_under_sanitizers or test_the_other_instruction_sets or test_more_than_2_to_the_31_outputs"
STARTED = time.monotonic()

not_run: list[str] = []
failed: list[str] = []


class Abandoned(Exception):
    """A step failed, and the rest of its lane needs it."""


def minutes() -> str:
    return f"{(time.monotonic() - STARTED) / 60:.1f} min"


def say(line: str) -> None:
    print(f"[{threading.current_thread().name}] {line}\n", end="", flush=True)


def check(*command: object, cwd: Path = ROOT, **variables: str) -> bool:
    """Run a command whose failure should not hide the other results. Its last lines are kept for the summary."""
    words, last_lines = list(map(str, command)), deque[str](maxlen=8)
    say(f"{minutes()} $ {shlex.join(words)}")
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(words, cwd=cwd, env=os.environ | variables, **streams) as process:
        for line in process.stdout:
            last_lines.append(line)
            say(line.rstrip())
    if code := process.returncode:
        failed.append(f"{shlex.join(words)} (exit {code})\n{''.join(last_lines)}")
    return code == 0


def run(*command: object) -> None:
    if not check(*command):
        raise Abandoned


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(repr([(str(path), path.read_bytes()) for path in sorted(files)]).encode()).hexdigest()


def holds(stamp: Path, text: str) -> bool:
    return stamp.exists() and stamp.read_text() == text


def get_wheel() -> Path:
    """A new one, or for --quick any whose native libraries are current. Those go into the checkout."""
    sources = [ROOT / "setup.py", ROOT / "pyproject.toml", *ROOT.glob("csrc/**/*.cpp"), *ROOT.glob("csrc/**/*.h")]
    folder = WHEELS / digest(sources)[:16]
    wheel = next(folder.glob("*.whl"), None) if args.quick else None
    if not wheel:
        say("Building the wheel")
        wheel = build_wheel("manylinux2014_x86_64" if args.all else None, folder)
    if args.quick:
        with zipfile.ZipFile(wheel) as archive:
            for name in (name for name in archive.namelist() if name.endswith((".so", ".dll"))):
                (ROOT / name).unlink(missing_ok=True)  # a process may have it mapped
                archive.extract(name, ROOT)
    return wheel


def environment(name: str, wheel: Path, extras: str, *packages: str) -> Path:
    """The Python of a virtual environment that holds this wheel, or for --quick its dependencies."""
    python = CACHE / name / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(CACHE / name, with_pip=True)
    stamp, wanted = CACHE / name / "installed", f"{digest([ROOT / 'pyproject.toml'])} {extras} {packages}"
    if not args.quick or not holds(stamp, wanted):
        run(python, "-m", "pip", "install", "-qq", "--no-deps", "--force-reinstall", wheel)
    if not holds(stamp, wanted):
        run(python, "-m", "pip", "install", "-qq", f"{wheel}[{extras}]", *packages)
        stamp.write_text(wanted)
    return python


def pytest(python: list[object], markers: str, *options: str, **variables: str) -> None:
    if args.quick:
        markers = f"({markers}) and not slow and not network"
        variables |= {"PYTHONPATH": str(ROOT), "EXAMPLES": os.environ.get("EXAMPLES", "30")}
    options = "-q", "-p", "no:cacheprovider", "--durations", "5" if args.quick else "15", "-m", markers, *options
    # In tests/, so that Python imports the installed package. Idle threads sleep, to leave cores to the other lane.
    check(*python, "-m", "pytest", *options, cwd=TESTS, OMP_WAIT_POLICY="passive", YOLO_OFFLINE="true", **variables)


def find_adapter(python: Path) -> dict[str, str] | str:
    """The variables under which DirectML has an adapter, or else why it has none."""
    if subprocess.run([python, "-c", HAS_ADAPTER], capture_output=True).returncode == 0:
        return {}
    if args.no_test_device or sys.platform != "linux":
        return "there is no adapter"
    built = subprocess.run(
        [sys.executable, TESTS / "softgpu/setup.py", CACHE / "softgpu"], capture_output=True, text=True
    )
    if built.returncode:
        return f"there is no adapter, and {built.stderr.strip()}"
    not_run.append("DirectML on a hardware GPU: the tests used the software test device")
    return dict(word.split("=", 1) for word in shlex.split(built.stdout) if word != "export")


def test_on_windows() -> None:
    wine = CACHE / "wine"
    run(TESTS / "softgpu/windows/setup", wine)
    pip = sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--upgrade", "--platform", "win_amd64"
    run(*pip, "--target", wine / "python/Lib/site-packages", build_wheel("win_amd64", WHEELS))
    # Wine has no traffic counters, no compiler for Inductor, and none of the examples' or ONNX's packages.
    ignored = "--ignore-glob=*onnx*.py", "--ignore=tools/test_examples.py"
    markers = "not counters and not toolchain and not network and (windows or not slow)"
    pytest(["timeout", 2400, wine / "winpy"], markers, *ignored, REQUIRE_DIRECTML="1", EXAMPLES="30")  # it is slow


def test_packaging(python: Path, wheel: Path, adapter: dict[str, str]) -> None:
    """The README's Python snippets run, in order, from each kind of install."""
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    from_here = "import os, torch_dml_ops; assert torch_dml_ops.__file__.startswith(os.getcwd())"
    run(python, "-m", "build", "-q", "--sdist", "--outdir", WHEELS)
    for source in (wheel, max(WHEELS.glob("*.tar.gz"), key=os.path.getmtime), f"git+{ROOT.as_uri()}"):
        with tempfile.TemporaryDirectory() as folder:
            run(python, "-m", "pip", "install", "-qq", "--no-deps", "--no-cache-dir", "--target", folder, source)
            Path(folder, "readme.py").write_text("\n".join([*snippets, from_here]))
            check(python, "readme.py", cwd=Path(folder), **adapter)
    say(f"Cross-compiled {build_wheel('manylinux2014_aarch64', WHEELS).name}")


def newest_lane(wheel: Path) -> None:
    python = environment("torch-2.14.1", wheel, "test", *NEWEST)
    check(python, "-m", "ruff", "check")
    check(python, "-m", "ruff", "format", "--check")
    check(python, "-m", "mypy")
    pytest([python], "not directml")
    if args.all:
        threading.current_thread().name = "wine"
        test_on_windows()


def directml_lane(wheel: Path) -> None:
    if sys.version_info >= (3, 13) or sys.platform == "darwin":
        problem = "torch-directml needs Python 3.10 to 3.12, on Windows or Linux"
        (failed if args.all else not_run).append(f"torch 2.4.1 and DirectML: {problem}")
        return
    python = environment("torch-2.4.1", wheel, "test,directml", *OLDEST)
    if isinstance(adapter := find_adapter(python), str):
        (failed if args.all else not_run).append(f"DirectML: {adapter}")
        pytest([python], "not directml", "-k", f"not ({NATIVE_ONLY})")
        return
    if not args.quick:
        pip = python, "-m", "pip", "install", "-qq", "--no-deps", "--upgrade"
        run(*pip, "--target", CACHE / "newest-libraries", *LIBRARIES)
    markers, required = "directml" if args.quick else "", "1" if args.all else ""
    pytest([python], markers, "-k", f"not ({NATIVE_ONLY})", **adapter, REQUIRE_DIRECTML=required)
    if args.all:
        test_packaging(python, wheel, adapter)


def in_lane(name: str, lane: Callable[[Path], None], wheel: Path) -> None:
    threading.current_thread().name = name
    with contextlib.suppress(Abandoned):
        lane(wheel)


def main() -> None:
    sys.stdout.reconfigure(errors="replace")
    threading.current_thread().name = "build"
    wheel = get_wheel()
    with ThreadPoolExecutor() as pool:
        list(pool.map(in_lane, ["2.14.1", "2.4.1"], [newest_lane, directml_lane], [wheel] * 2))
    if args.quick:
        not_run.append("slow and network tests, and the CPU's tests on torch 2.4.1: leave out --quick")
    if not args.all:
        not_run.append("Windows under Wine, and packaging: pass --all, as root on Debian")
    print("", *(f"Not run: {each}" for each in not_run), "pytest lists above any test that it skipped.", sep="\n")
    if failed:
        sys.exit("\n".join(f"FAILED: {each}" for each in failed))
    print(f"All that ran passed, in {minutes()}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-test-device", action="store_true", help="do not build the software Direct3D 12 device")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--quick", action="store_true", help="test the checkout, without the slow and network tests")
    scope.add_argument("--all", action="store_true", help="also Windows under Wine and packaging; DirectML must run")
    args = parser.parse_args()
    main()

"""Build the Windows and Linux wheels into dist/. Each serves every supported Python."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PLATFORMS = ["win_amd64", "manylinux2014_x86_64", "manylinux2014_aarch64"]


def build_wheel(platform: str | None, folder: Path) -> Path:
    """From a clean copy of the source, so that no other platform's libraries get in. None is this machine."""
    with tempfile.TemporaryDirectory() as scratch:
        source, built = Path(scratch, "source"), Path(scratch, "built")
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.dll", "*venv*"))
        options = [f"--config-settings=--build-option=--plat-name={platform}"] if platform else []
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", built, *options, source], check=True
        )
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(next(built.glob("*.whl")), folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="default: the first two")
    for each in parser.parse_args().platform or PLATFORMS[:2]:
        print(build_wheel(each, ROOT / "dist"))

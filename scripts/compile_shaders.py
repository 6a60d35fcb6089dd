"""Compile csrc/shaders into the package, and record what was compiled from what.

Needs the test device's HLSL compiler:  eval "$(tests/softgpu/setup.py .cache/softgpu)"
"""

import hashlib
import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES, COMPILED = ROOT / "csrc/shaders", ROOT / "torch_dml_ops/_directml/shaders"
MANIFEST = SOURCES / "compiled.json"


def run_compiler(*args: str) -> bytes:
    return subprocess.run([os.environ["SOFTGPU_HLSL"], *args], cwd=SOURCES, check=True, stdout=subprocess.PIPE).stdout


def compiler_version() -> str:
    return run_compiler("--version").decode().strip()


def compile_shader(source: Path) -> bytes:
    return run_compiler("-e", "main", source.name)


def digests() -> dict[str, str]:
    files = sorted([*SOURCES.glob("*.hlsl*"), *COMPILED.glob("*.cso")])
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


if __name__ == "__main__":
    for source in SOURCES.glob("*.hlsl"):
        (COMPILED / f"{source.stem}.cso").write_bytes(compile_shader(source))
    MANIFEST.write_text(json.dumps({"compiler": compiler_version(), "sha256": digests()}, indent=2) + "\n")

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

# The bytecode's numbers, from d3d11TokenizedProgramFormat.hpp.
CUSTOM_DATA, LD_STRUCTURED = 53, 167
SWIZZLE, SELECT_ONE = 0b0110, 0b1010  # an operand token's low bits: four components, and how they are chosen
IMMEDIATE = 4  # an operand's type


def run_compiler(*args: str, cwd: Path = SOURCES) -> bytes:
    return subprocess.run([os.environ["SOFTGPU_HLSL"], *args], cwd=cwd, check=True, stdout=subprocess.PIPE).stdout


def compiler_version() -> str:
    return run_compiler("--version").decode().strip()


def after_extensions(words: memoryview, at: int) -> int:
    while words[at] >> 31:
        at += 1
    return at + 1


def after_operand(words: memoryview, at: int) -> int:
    token, at = words[at], after_extensions(words, at)
    if token >> 12 & 0xFF == IMMEDIATE:
        return at + (0, 1, 4)[token & 3]
    for index in range(token >> 20 & 3):
        form = token >> 22 + 3 * index & 7
        at += (1, 2, 0, 1, 2)[form]  # a number of so many words, then perhaps a register
        at = after_operand(words, at) if form >= 2 else at
    return at


def conform(code: bytes) -> bytes:
    """Give each `ld_structured` the operands that Direct3D specifies. The checksum is left stale.

    Its address and offset select one component, and its buffer has a swizzle. vkd3d's compiler has it the other way.
    """
    words = memoryview(bytearray(code)).cast("I")
    (chunk,) = (start // 4 for start in words[8 : 8 + words[7]] if code[start : start + 4] in (b"SHDR", b"SHEX"))
    words[chunk] = int.from_bytes(b"SHEX", "little")  # the name that Microsoft's compiler gives shader model 5 code
    at, end = chunk + 4, chunk + 2 + words[chunk + 3]
    while at < end:
        opcode = words[at] & 0x7FF
        if opcode == LD_STRUCTURED:
            operand = after_extensions(words, at)
            for wanted in (SELECT_ONE, SELECT_ONE, SWIZZLE):
                token = words[operand := after_operand(words, operand)]
                if token & 0xF in {SWIZZLE, SELECT_ONE} - {wanted}:
                    components = (token >> 4 & 3) * (0b01010101 if wanted == SWIZZLE else 1)
                    words[operand] = token & ~0xFFF | components << 4 | wanted
        at += words[at + 1] if opcode == CUSTOM_DATA else words[at] >> 24 & 0x7F
    return words.tobytes()


def sign(code: bytes) -> bytes:
    """With a new checksum."""
    command = [Path(os.environ["SOFTGPU_HLSL"]).with_name("dxbc"), "--ignore-checksum", "--emit"]
    return subprocess.run(command, input=code, check=True, stdout=subprocess.PIPE).stdout


def compile_shader(source: Path) -> bytes:
    return sign(conform(run_compiler("-e", "main", source.name, cwd=source.parent)))


def digests() -> dict[str, str]:
    files = sorted([*SOURCES.rglob("*.hlsl*"), *COMPILED.glob("*.cso")])
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


if __name__ == "__main__":
    for source in SOURCES.rglob("*.hlsl"):
        (COMPILED / f"{source.stem}.cso").write_bytes(compile_shader(source))
    MANIFEST.write_text(json.dumps({"compiler": compiler_version(), "sha256": digests()}, indent=2) + "\n")

"""Compile csrc/shaders into the package, and record what was compiled from what.
Names as arguments compile just those, for a quick try, and record nothing.

A line such as `// Variants: INPUT=FLOAT32,UINT8 TAPS=2,4` in a shader asks for a program for each combination, with
those names defined as macros. Each shader becomes one archive of its programs.

Needs the test device's HLSL compiler:  eval "$(tests/softgpu/setup.py .cache/softgpu)"
"""

import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
import zipfile
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SOURCES, COMPILED = ROOT / "csrc/shaders", ROOT / "torch_dml_ops/_directml/shaders"
MANIFEST = SOURCES / "compiled.json"

# The bytecode's numbers, from d3d11TokenizedProgramFormat.hpp.
CUSTOM_DATA, NOP, LD_STRUCTURED = 53, 58, 167
SWIZZLE, SELECT_ONE = 0b0110, 0b1010  # an operand token's low bits: four components, and how they are chosen
IMMEDIATE = 4  # an operand's type


def run_compiler(*args: str, **options: Any) -> bytes:
    return subprocess.run([os.environ["SOFTGPU_HLSL"], *args], check=True, stdout=subprocess.PIPE, **options).stdout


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


def shorten(words: memoryview, at: int, operand: int) -> None:
    """Makes one number of an operand that repeats it four times. The instruction's spare words become `nop`s."""
    end = at + (words[at] >> 24 & 0x7F)
    words[at], words[operand] = words[at] - (3 << 24), words[operand] - 1
    words[operand + 2 : end] = array("I", [*words[operand + 5 : end], *[NOP | 1 << 24] * 3])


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
                if token >> 12 & 0xFF == IMMEDIATE and token & 3 == 2:
                    shorten(words, at, operand)
                elif token & 0xF in {SWIZZLE, SELECT_ONE} - {wanted}:
                    components = (token >> 4 & 3) * (0b01010101 if wanted == SWIZZLE else 1)
                    words[operand] = token & ~0xFFF | components << 4 | wanted
        at += words[at + 1] if opcode == CUSTOM_DATA else words[at] >> 24 & 0x7F
    return words.tobytes()


def sign(code: bytes) -> bytes:
    """With a new checksum."""
    command = [Path(os.environ["SOFTGPU_HLSL"]).with_name("dxbc"), "--ignore-checksum", "--emit"]
    return subprocess.run(command, input=code, check=True, stdout=subprocess.PIPE).stdout


def programs(source: Path) -> list[str]:
    """Each is the shader's name, and then its variant's settings in alphabetical order."""
    names = []
    for line in re.findall(r"^// Variants: (.*)", source.read_text(), re.MULTILINE) or [""]:
        choices = [[f"{key}={each}" for each in values.split(",")] for key, values in re.findall(r"(\w+)=(\S+)", line)]
        names += [" ".join([source.stem, *sorted(settings)]) for settings in itertools.product(*choices)]
    return names


def compile_raw(source: Path, program: str) -> bytes:
    macros = "".join(f"#define {setting.replace('=', ' ')}\n" for setting in program.split()[1:])
    return run_compiler("-e", "main", input=f'{macros}#include "{source.name}"\n'.encode(), cwd=source.parent)


def compile_shader(source: Path) -> dict[str, bytes]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        names = programs(source)
        return dict(zip(names, pool.map(lambda name: sign(conform(compile_raw(source, name))), names), strict=True))


def write_archive(source: Path) -> None:
    compiled = compile_shader(source)
    with zipfile.ZipFile(COMPILED / f"{source.stem}.zip", "w") as archive:
        for program, code in compiled.items():
            archive.writestr(zipfile.ZipInfo(program), code, zipfile.ZIP_DEFLATED, 9)  # with no date


def digests() -> dict[str, str]:
    files = sorted([*SOURCES.rglob("*.hlsl*"), *COMPILED.glob("*.zip")])
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


if __name__ == "__main__":
    for source in SOURCES.rglob("*.hlsl"):
        if source.stem in sys.argv or len(sys.argv) == 1:
            write_archive(source)
    if len(sys.argv) == 1:
        MANIFEST.write_text(json.dumps({"compiler": compiler_version(), "sha256": digests()}, indent=2) + "\n")

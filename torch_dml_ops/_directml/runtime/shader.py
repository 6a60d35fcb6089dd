"""Reads a shader's buffers and constants from its bytecode, so that the HLSL is their only declaration."""

import struct
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .device import BUFFERS, CONSTANTS

_CONSTANT_BUFFER, _IS_USED = 0, 2  # D3D_SIT_CBUFFER, D3D_SVF_USED
_NUMBERS = {2: "i", 3: "f", 19: "I"}  # D3D_SVT_INT, _FLOAT and _UINT
_VECTOR = 1  # D3D_SVC_VECTOR


class Shader(NamedTuple):
    code: bytes
    buffers: list[str]  # by register; "" where it uses none
    constants: dict[str, bool]  # those that it uses, and whether each is a vector
    layout: struct.Struct  # of those constants, padded to fill the root signature's

    def pack(self, fields: Mapping[str, Any]) -> bytes:
        numbers: list[float] = []
        for name, is_vector in self.constants.items():
            numbers += fields[name] if is_vector else (fields[name],)
        return self.layout.pack(*numbers)


def program_of(name: str, variant: Mapping[str, Any]) -> str:
    """As scripts/compile_shaders.py names it. A dtype, a word or a number stands for its macro."""
    words = {key: int(value) if isinstance(value, bool) else value for key, value in variant.items()}
    return " ".join([name, *sorted(f"{key}={str(word).removeprefix('torch.').upper()}" for key, word in words.items())])


def _archive(name: str) -> zipfile.Path:
    return zipfile.Path(Path(__file__).parents[1] / "shaders" / f"{name}.zip")


@cache
def programs(name: str) -> frozenset[str]:
    return frozenset(each.name for each in _archive(name).iterdir())


@cache
def load(program: str) -> Shader:
    code = (_archive(program.split()[0]) / program).read_bytes()
    chunk = code[code.index(b"RDEF") + 8 :]

    def records(count: int, start: int, words: int) -> Iterator[tuple[int, ...]]:
        return struct.iter_unpack(f"<{words}I", chunk[start : start + count * words * 4])

    def text(start: int) -> str:
        return chunk[start : chunk.index(0, start)].decode()

    block_count, blocks, binding_count, bindings = struct.unpack_from("<4I", chunk)
    registers = {
        register: text(label)
        for label, kind, _, _, _, register, _, _ in records(binding_count, bindings, 8)
        if kind != _CONSTANT_BUFFER
    }
    ((count, variables),) = [block[1:3] for block in records(block_count, blocks, 6) if text(block[0]) == "Call"]
    constants, layout = {}, "@"  # in which a number past float32 becomes infinite
    for label, offset, _, flags, type_start, *_ in records(count, variables, 10):
        if flags & _IS_USED:
            form, number, _, length = struct.unpack_from("<4H", chunk, type_start)
            constants[text(label)] = form == _VECTOR
            layout += f"{offset - struct.calcsize(layout)}x{length}{_NUMBERS[number]}"
    spare_bytes = 4 * CONSTANTS - struct.calcsize(layout)
    if spare_bytes < 0 or max(registers) >= BUFFERS:
        raise ValueError(f"{program} needs more than the carrier's {BUFFERS} buffers or {CONSTANTS} constants")
    buffers = [registers.get(register, "") for register in range(max(registers) + 1)]
    return Shader(code, buffers, constants, struct.Struct(f"{layout}{spare_bytes}x"))

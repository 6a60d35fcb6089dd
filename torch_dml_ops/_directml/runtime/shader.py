"""Reads a shader's buffers and constants from its bytecode, so that the HLSL is their only declaration."""

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .device import BUFFERS, CONSTANTS

_CONSTANT_BUFFER, _IS_USED = 0, 2  # D3D_SIT_CBUFFER, D3D_SVF_USED
_SCALARS = {2 << 16: "i", 3 << 16: "f", 19 << 16: "I"}  # D3D_SVC_SCALAR with D3D_SVT_INT, _FLOAT or _UINT


class Shader(NamedTuple):
    code: bytes
    buffers: list[str]  # by register; "" where it uses none
    constants: list[str]  # those that it uses
    layout: struct.Struct  # of those constants, padded to fill the root signature's


@cache
def load(name: str) -> Shader:
    code = (Path(__file__).parent.parent / "shaders" / f"{name}.cso").read_bytes()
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
    constants, layout = [], "<"
    for label, offset, _, flags, type_start, *_ in records(count, variables, 10):
        if flags & _IS_USED:
            constants.append(text(label))
            layout += f"{offset - struct.calcsize(layout)}x{_SCALARS[struct.unpack_from('<I', chunk, type_start)[0]]}"
    spare_bytes = 4 * CONSTANTS - struct.calcsize(layout)
    if spare_bytes < 0 or max(registers) >= BUFFERS:
        raise ValueError(f"the shader {name} needs more than the carrier's {BUFFERS} buffers or {CONSTANTS} constants")
    buffers = [registers.get(register, "") for register in range(max(registers) + 1)]
    return Shader(code, buffers, constants, struct.Struct(f"{layout}{spare_bytes}x"))

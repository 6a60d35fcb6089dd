"""The shaders that ship are the ones in csrc/shaders. scripts/compile_shaders.py brings them into line."""

import json
import re
import runpy
import zipfile
from types import SimpleNamespace

import pytest
from support import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/compile_shaders.py")))
manifest = json.loads(script.MANIFEST.read_text())
each_source = pytest.mark.parametrize("source", sorted(script.SOURCES.rglob("*.hlsl")), ids=lambda path: path.stem)


def shipped(name):
    with zipfile.ZipFile(script.COMPILED / f"{name}.zip") as archive:
        return {program: archive.read(program) for program in archive.namelist()}


def test_neither_has_changed_since_they_were_compiled():
    assert script.digests() == manifest["sha256"]


@pytest.mark.slow
@each_source
def test_compiling_again_gives_the_same_bytes(counters, source):
    compiled = script.compile_shader(source)
    if script.compiler_version() != manifest["compiler"]:
        pytest.skip(f"compiles, but only {manifest['compiler']} would give the same bytes")
    assert compiled == shipped(source.stem)


@each_source
def test_none_needs_correcting(source):
    for program, code in shipped(source.stem).items():
        assert script.conform(code) == code, program


def disassemble(code):
    """By vkd3d, which also checks the checksum."""
    return script.run_compiler("-x", "dxbc-tpf", "-b", "d3d-asm", input=code).decode()


@each_source
def test_buffer_operands_are_as_direct3d_specifies(counters, source):
    for code in shipped(source.stem).values():
        accesses = re.findall(r"(?:ld|store)_structured\S* (.*)", disassemble(code))
        assert accesses
        for operands in accesses:
            _, address, offset, _ = re.split(r", (?![^(]*\))", operands)
            assert all(re.fullmatch(r".*\.[xyzw]|l\([^,]*\)", each) for each in (address, offset)), operands


def test_the_correction_changes_nothing_else(counters):
    source = script.SOURCES / "operators/roi_pool.hlsl"
    raw = script.compile_raw(source, script.programs(source)[0])
    expected = re.sub(r"(ld_structured \S+, \S+\.\w)\w*", r"\1", disassemble(raw))
    assert disassemble(script.sign(script.conform(raw))) == expected

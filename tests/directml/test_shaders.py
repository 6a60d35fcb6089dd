"""The shaders that ship are the ones in csrc/shaders. scripts/compile_shaders.py brings them into line."""

import json
import re
import runpy
from types import SimpleNamespace

import pytest
from support import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/compile_shaders.py")))
manifest = json.loads(script.MANIFEST.read_text())


def test_neither_has_changed_since_they_were_compiled():
    assert script.digests() == manifest["sha256"]


@pytest.mark.parametrize("source", sorted(script.SOURCES.rglob("*.hlsl")), ids=lambda path: path.stem)
def test_compiling_again_gives_the_same_bytes(counters, source):
    compiled = script.compile_shader(source)
    if script.compiler_version() != manifest["compiler"]:
        pytest.skip(f"compiles, but only {manifest['compiler']} would give the same bytes")
    assert compiled == (script.COMPILED / f"{source.stem}.cso").read_bytes()


def test_none_needs_correcting():
    for path in script.COMPILED.glob("*.cso"):
        assert script.conform(path.read_bytes()) == path.read_bytes(), path.name


def disassemble(path):
    """By vkd3d, which also checks the checksum."""
    return script.run_compiler("-x", "dxbc-tpf", "-b", "d3d-asm", str(path)).decode()


@pytest.mark.parametrize("path", sorted(script.COMPILED.glob("*.cso")), ids=lambda path: path.stem)
def test_buffer_operands_are_as_direct3d_specifies(counters, path):
    accesses = re.findall(r"(?:ld|store)_structured\S* (.*)", disassemble(path))
    assert accesses
    for operands in accesses:
        _, address, offset, _ = re.split(r", (?![^(]*\))", operands)
        assert all(re.fullmatch(r".*\.[xyzw]|l\([^,]*\)", each) for each in (address, offset)), operands


def test_the_correction_changes_nothing_else(counters, tmp_path):
    (tmp_path / "raw.cso").write_bytes(
        script.run_compiler("-e", "main", "roi_pool.hlsl", cwd=script.SOURCES / "operators")
    )
    (tmp_path / "corrected.cso").write_bytes(script.compile_shader(script.SOURCES / "operators/roi_pool.hlsl"))
    load = r"(ld_structured \S+, \S+\.\w)\w*"
    expected = re.sub(load, r"\1", disassemble(tmp_path / "raw.cso"))
    assert disassemble(tmp_path / "corrected.cso") == expected

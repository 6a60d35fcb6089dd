"""The shaders that ship are the ones in csrc/shaders. scripts/compile_shaders.py brings them into line."""

import json
import runpy
from types import SimpleNamespace

import pytest
from support import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/compile_shaders.py")))
manifest = json.loads(script.MANIFEST.read_text())


def test_neither_has_changed_since_they_were_compiled():
    assert script.digests() == manifest["sha256"]


@pytest.mark.parametrize("source", sorted(script.SOURCES.glob("*.hlsl")), ids=lambda path: path.stem)
def test_compiling_again_gives_the_same_bytes(counters, source):
    compiled = script.compile_shader(source)
    if script.compiler_version() != manifest["compiler"]:
        pytest.skip(f"compiles, but only {manifest['compiler']} would give the same bytes")
    assert compiled == (script.COMPILED / f"{source.stem}.cso").read_bytes()

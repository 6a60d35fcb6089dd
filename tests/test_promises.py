"""What the docs say, and what users have stored, keeps working."""

import re

import pytest
import torch
from support import ROOT, Detector, ops

STORED = ROOT / "tests/stored"  # written by release 0.1.0 on torch 2.4.1; never write these again
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]


@pytest.mark.parametrize("code", SNIPPETS, ids=range(len(SNIPPETS)))
def test_snippet(code):
    exec(code, {})


def test_schemas():
    released = (STORED / "schemas.txt").read_text().splitlines()
    assert [str(getattr(ops, re.match(r"dml::(\w+)", line)[1]).default._schema) for line in released] == released
    documented = re.findall(r"^dml::.*", (ROOT / "docs/operators.md").read_text("utf-8"), re.MULTILINE)
    assert documented == [line for line in released if not line.startswith("dml::_")]


def test_stored_models_open():
    stored = torch.load(STORED / "detector.pt", weights_only=False)
    restored = Detector()
    restored.load_state_dict(stored["state_dict"])
    for model in (restored, stored["pickled"], torch.jit.load(STORED / "scripted.pt")):
        torch.testing.assert_close(model(*stored["inputs"]), stored["output"])

"""What the docs say, and what users have stored, keeps working."""

import doctest
import inspect
import re

import pytest
import torch
from support import OPERATORS, ROOT, Detector, Glue, ops

import torch_dml_ops as dml
from torch_dml_ops import _patch

STORED = ROOT / "tests/stored"  # written on torch 2.4.1, by 0.1.0 or by the release that a folder names; never again
RECIPES = ROOT / "docs/recipes.md"  # test_recipes.py runs these, with their data
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {RECIPES})]
SNIPPETS = [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]


def needs_directml(code):
    return re.search(r"compare\(|^import .*torch_directml", code, re.MULTILINE) is not None


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, marks=[pytest.mark.directml] * needs_directml(code)) for code in SNIPPETS],
    ids=range(len(SNIPPETS)),
)
def test_snippet(request, monkeypatch, tmp_path, code):
    monkeypatch.chdir(tmp_path)
    if needs_directml(code):
        request.getfixturevalue("directml")
    try:
        exec(code, {})
    finally:
        for handle in list(_patch._handles):
            handle.undo()


@pytest.mark.parametrize("name", dml.__all__)
def test_docstring_example(name):
    names = vars(dml) | {"torch": torch}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(dml, name)), names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def test_schemas():
    released = {line for path in STORED.rglob("schemas.txt") for line in path.read_text().splitlines()}
    assert {str(getattr(ops, name).default._schema) for name in OPERATORS} == released
    documented = re.findall(r"^dml::.*", (ROOT / "docs/operators.md").read_text("utf-8"), re.MULTILINE)
    assert set(documented) == {line for line in released if not line.startswith("dml::_")}


def test_stored_models_open():
    stored = torch.load(STORED / "detector.pt", weights_only=False)
    restored = Detector()
    restored.load_state_dict(stored["state_dict"])
    for model in (restored, stored["pickled"], torch.jit.load(STORED / "scripted.pt")):
        torch.testing.assert_close(model(*stored["inputs"]), stored["output"])


def test_stored_models_of_the_second_release_open():
    stored = torch.load(STORED / "0.2.0/models.pt", weights_only=False)
    images, rois = stored["inputs"]
    torch.testing.assert_close(stored["align"](stored["resizes"](images), rois), stored["aligned"])
    for model in (stored["fx"], torch.jit.load(STORED / "0.2.0/scripted.pt")):
        torch.testing.assert_close(model(images, rois), stored["output"])


def test_stored_files_of_the_third_release_open():
    stored = torch.load(STORED / "0.3.0/models.pt", weights_only=False)
    for model in (stored["fx"], torch.jit.load(STORED / "0.3.0/scripted.pt")):
        torch.testing.assert_close(model(*stored["inputs"]), stored["output"])
    checkpoint = torch.load(STORED / "0.3.0/from_directml.pt", map_location="cpu", weights_only=True)
    values = {name: tensor.tolist() for name, tensor in checkpoint.items()}
    assert values == {"whole": [[0, 1, 2], [3, 4, 5]], "column": [1, 4], "counts": [2**40, 3]}


def test_stored_files_of_the_fourth_release_open():
    stored = torch.load(STORED / "0.4.0/models.pt", weights_only=False)
    for model in (Glue(), stored["fx"], torch.jit.load(STORED / "0.4.0/traced.pt")):
        torch.testing.assert_close(model(*stored["inputs"]), stored["outputs"], rtol=1e-4, atol=1e-4)
    assert torch.jit.load(STORED / "0.4.0/scripted.pt")(*stored["nms_inputs"]).tolist() == stored["kept"].tolist()
    assert stored["placement"].restore(torch.tensor([0.0, 4, 24, 20]), 1).tolist() == pytest.approx([0, 0, 30, 20])


@pytest.mark.parametrize("path", sorted(STORED.glob("readmes/*.txt")), ids=lambda path: path.stem)
def test_the_snippets_of_an_earlier_readme_run(path):
    try:
        exec(path.read_text("utf-8"), {})
    finally:
        for handle in list(_patch._handles):
            handle.undo()

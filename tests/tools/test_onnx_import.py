"""The ONNX exporter is loaded only by those who use it, and then knows the operators."""

import pytest
import torch
from support import run_python

pytest.importorskip("onnx")
pytestmark = pytest.mark.slow

EXPORT = """
import sys, onnx
model, x = torch_dml_ops.Resample([2, 2], "linear").eval(), torch.ones(1, 1, 2, 2)
torch.onnx.export(model, (x,), sys.argv[1], dynamo={dynamo})
assert "Resize" in [node.op_type for node in onnx.load(sys.argv[1]).graph.node]
"""
IMPORT_ALONE = """
import importlib.util, sys, torch
before = set(sys.modules)
import torch_dml_ops
assert not (loaded := [name for name in set(sys.modules) - before if name.startswith(("torch.onnx", "onnx"))]), loaded
assert importlib.util.find_spec("torch.onnx")  # looking for it is not importing it
"""
UNTOUCHED = "assert type(torch.onnx.__loader__) is type(torch.onnx.__spec__.loader) is type(torch.nn.__loader__)"


@pytest.mark.parametrize(
    ("imports", "dynamo"),
    [
        pytest.param(IMPORT_ALONE, False, id="torchscript"),
        *[pytest.param(IMPORT_ALONE, True, id="dynamo")] * hasattr(torch.onnx, "ops"),
        pytest.param("import torch.onnx, torch_dml_ops", False, id="exporter first"),
    ],
)
def test_export_needs_no_extra_call(tmp_path, imports, dynamo):
    done = run_python(tmp_path / "model.onnx", code=imports + EXPORT.format(dynamo=dynamo) + UNTOUCHED)
    assert done.returncode == 0, done.stderr

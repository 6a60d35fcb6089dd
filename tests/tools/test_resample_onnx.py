import pytest
import torch
from test_onnx import Calls, export  # noqa: F401
from test_resample import COORDINATES, FILTERS, MODES

import torch_dml_ops as dml

# ruff: noqa: F811


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[2:])
def test_fixed_sizes(export, mode):
    forms = [(None, [1, 30]), ([0.5, 1.7], None), ([1.01], None), ([2], [30])]
    calls = [dml.Resample(scales, mode, size) for scales, size in forms]
    model = Calls(*calls, *(dml.Resample(None, mode, [11], each) for each in COORDINATES[1:]))
    x = torch.rand(2, 3, 4, 14)
    torch.testing.assert_close(export(model, (x,))[1](x), list(model(x)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", ["cubic", "linear-antialias", "cubic-antialias"])
def test_dynamic_sizes(export, mode):
    if "antialias" in mode and not hasattr(torch.onnx, "ops"):
        pytest.skip("this torch exports opset 17")
    model = Calls(lambda x: dml.interpolate(x, (9, 30), **FILTERS[mode]), dml.Resample([0.5, 1.5], mode))
    types, run = export(model, (torch.rand(2, 3, 14, 20),), [[2, 3]])
    assert "Resize" in types
    x = torch.rand(2, 3, 41, 17)
    torch.testing.assert_close(run(x), list(model(x)), rtol=0, atol=1e-5)


def test_what_needs_fixed_sizes_says_so(tmp_path):
    options = {"input_names": ["x"], "dynamic_axes": {"x": [2, 3]}, "dynamo": False, "opset_version": 17}
    for mode, remedy in (("area", "fixed sizes"), ("linear-antialias", "opset 18")):
        with pytest.raises(ValueError, match=remedy):
            torch.onnx.export(
                dml.Resample(None, mode, [3, 3]), (torch.rand(1, 1, 8, 8),), tmp_path / "x.onnx", **options
            )


@pytest.mark.slow
def test_uint8_with_overshoot_and_a_long_window(export):
    model = Calls(dml.Resample([4], "cubic"), dml.Resample(None, "area", [2]))
    x = torch.tensor([0, 0, 255, 255], dtype=torch.uint8).repeat(1, 40)
    actual, expected = export(model, (x,))[1](x), model(x)
    torch.testing.assert_close(actual, list(expected), rtol=0, atol=1)

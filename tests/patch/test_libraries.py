"""Model libraries' own deformable attention under patch(): on the installed ones, and on a stand-in for mmcv."""

import importlib
import inspect
import io
import pickle
import re
import sys
import uuid
from functools import partial
from pathlib import Path

import detectors  # noqa: F401  (keeps Ultralytics off the network)
import pytest
import torch
from deformable import assert_all_near, with_gradients
from support import run_python

import torch_dml_ops as dml
from torch_dml_ops._patch import libraries

SHAPES = [(4, 6), (2, 3)]
NAME = "multi_scale_deformable_attn_pytorch"
SOURCE = f"""
import torch

def {NAME}(value, value_spatial_shapes, sampling_locations, attention_weights):
    images, _, heads, depth = value.shape
    maps, first, terms = value.permute(0, 2, 3, 1).flatten(0, 1), 0, []
    grids, weights = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1), attention_weights.transpose(1, 2)
    for level in range(len(value_spatial_shapes)):
        height, width = int(value_spatial_shapes[level][0]), int(value_spatial_shapes[level][1])
        cells = maps[:, :, first : first + height * width].reshape(-1, depth, height, width)
        samples = torch.nn.functional.grid_sample(cells, grids[:, :, level], align_corners=False)
        terms.append((samples * weights.flatten(0, 1)[:, None, :, level]).sum(-1))
        first += height * width
    return torch.stack(terms).sum(0).view(images, heads * depth, -1).transpose(1, 2)
"""


def inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 30, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)
    value, locations, weights = (torch.rand(shape, generator=generator) for shape in shapes)
    return value, torch.tensor(SHAPES), locations, weights


def operators_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


def is_ours(call):
    return "dml::deformable_attention" in operators_of(call)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """load(source) imports a new library, which the table lists as it does mmcv."""
    name = f"library_{uuid.uuid4().hex}"
    monkeypatch.syspath_prepend(tmp_path)
    libraries._watch_imports()  # now, or the first patch() would watch this one a second time
    monkeypatch.setitem(libraries.LIBRARIES, name, libraries.LIBRARIES["mmcv.ops.multi_scale_deform_attn"])
    libraries.wrapt.register_post_import_hook(partial(libraries._on_import, name), name)

    def imported(source=SOURCE):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return getattr(importlib.import_module(name), NAME)

    yield imported
    del sys.modules[name]


@pytest.mark.parametrize("imported_first", [False, True])
def test_replaced_until_the_last_undo(load, imported_first):
    if imported_first:
        load()
    with dml.patch():
        function = load()
        with dml.patch():
            output = function(*inputs())
        assert is_ours(lambda: function(*inputs()))
    assert not is_ours(lambda: function(*inputs()))
    torch.testing.assert_close(output, function(*inputs()))
    with dml.patch():
        assert is_ours(lambda: function(**dict(zip(inspect.signature(function).parameters, inputs(), strict=True))))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("align_corners=False", "align_corners=True", "does not give the result that we know"),
        ("align_corners=False", "padding_mode='border', align_corners=False", "does not give"),
        ("first += height * width", "raise ValueError", "does not give"),
        ("attention_weights):", "attention_weights, scale=1):", "has other parameters"),
        ("def ", "@torch.no_grad()\ndef ", "something else has wrapped it"),
    ],
)
def test_one_that_differs_is_left_alone_with_a_warning(load, old, new, reason):
    function = load(SOURCE.replace(old, new))
    code = function.__code__
    with pytest.warns(UserWarning, match=f"leaves library_.*{NAME} as it is: .*{reason}"):
        handle = dml.patch()
    with handle:
        assert function.__code__ is code


def test_rf_detrs_layout(load):
    """Its values are [N, heads, depth, cells], and its weights are flat."""
    (value, shapes, locations, weights), swaps = inputs(), libraries.LIBRARIES
    (swap,) = swaps["rfdetr.models.ops.functions.ms_deform_attn_func"].values()
    found = swap.serve(None, value.permute(0, 2, 3, 1), shapes, locations, weights.flatten(3), None, None)
    with dml.patch():
        torch.testing.assert_close(found, load().__wrapped__(*inputs()))


def test_the_check_leaves_the_users_state_alone(load):
    state = torch.get_rng_state()
    with dml.patch():
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            function = load()
        assert is_ours(lambda: function(*inputs()))
    assert torch.equal(torch.get_rng_state(), state)


def test_other_devices_keep_the_librarys_code(load):
    (value, shapes, locations, weights), function = inputs(), load()
    with dml.patch():
        assert not is_ours(lambda: function(value.to("meta"), shapes, locations.to("meta"), weights.to("meta")))


def test_autocast_gives_the_librarys_dtype(load):
    (value, *others), function = inputs(), load()
    with torch.autocast("cpu"):
        expected = function(value.bfloat16(), *others)
        with dml.patch():
            torch.testing.assert_close(function(value.bfloat16(), *others), expected)


def test_directmls_autocast_gives_the_librarys_dtype(load, directml):
    (value, shapes, *others), function = inputs(), load()
    dml.patch().undo()
    args = value.half().to(directml), shapes, *(each.to(directml) for each in others)
    with torch.autocast(directml.type):
        expected = function(*args)
        with dml.patch():
            torch.testing.assert_close(function(*args).cpu(), expected.cpu())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_what_is_saved_under_the_patch_does_not_need_this_package(load):
    function = load()
    expected = function(*inputs())
    with dml.patch():
        assert pickle.loads(pickle.dumps(function)) is function
        for program in torch.jit.script(function), torch.jit.trace(function, inputs()):
            assert "dml::" not in str(program.inlined_graph)
            torch.testing.assert_close(torch.jit.load(io.BytesIO(program.save_to_buffer()))(*inputs()), expected)


def test_compile(load):
    (value, _, *others), function = inputs(), load()
    compiled = torch.compile(lambda *args: function(*args) + 1, fullgraph=True, backend="aot_eager")
    with dml.patch():
        output = compiled(value, SHAPES, *others)
        assert is_ours(lambda: compiled(value, SHAPES, *others))
    torch.testing.assert_close(output, compiled(value, SHAPES, *others))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_has_the_librarys_code(load, strict):
    (value, _, *others), function = inputs(), load()

    class Model(torch.nn.Module):
        def forward(self, value, locations, weights):
            return function(value, SHAPES, locations, weights)

    with dml.patch():
        program = torch.export.export(Model(), (value, *others), strict=strict)
    assert "grid_sample" in str(program.graph)
    assert "dml" not in program.graph_module.code.replace("dml_ops", "")


def test_fx_traces_the_librarys_code(load):
    function = load()

    def outcome():
        try:
            return torch.fx.symbolic_trace(lambda value, where, weights: function(value, SHAPES, where, weights)).code
        except torch.fx.proxy.TraceError as error:
            return str(error)

    expected = outcome()
    with dml.patch():
        assert outcome() == expected


def test_on_directml(load, directml):
    (value, shapes, *others), function = inputs(), load()

    def results(device):
        tensors = [each.to(device) for each in (value, *others)]
        return with_gradients(lambda v, *rest: function(v, shapes.to(device), *rest), tensors, torch.detach)

    expected = results("cpu")
    with dml.patch():
        assert is_ours(lambda: results(directml))
        assert_all_near(results(directml), expected, [torch.float32] * 4)


@pytest.mark.slow
def test_patch_imports_no_library():
    code = """
        import sys, torch_dml_ops
        torch_dml_ops.patch()
        print({"transformers", "ultralytics", "mmcv", "torchvision", "torch._dynamo"} & set(sys.modules))
    """
    assert run_python(code=code).stdout.strip() == "set()"


@pytest.mark.slow
def test_the_table_has_every_model_of_the_installed_transformers():
    """Reads the sources, because importing them all is slow."""
    root = Path(pytest.importorskip("transformers").__file__).parent
    pattern = re.compile(r"^(def multi_scale_deformable_attention|class MultiScaleDeformableAttention\b)", re.MULTILINE)
    paths = [path for path in root.glob("models/**/modeling_*.py") if pattern.search(path.read_text("utf-8"))]
    assert paths
    assert {".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths} <= set(libraries.LIBRARIES)


@pytest.mark.slow
@pytest.mark.parametrize("name", libraries.LIBRARIES)
def test_each_installed_library_passes_the_check(name):
    """A function that did not would warn, which is an error here."""
    module = pytest.importorskip(name)
    with dml.patch():
        replaced = [each.function for each in libraries._replacements if each.function.__module__ == module.__name__]
        assert replaced
        assert all(inspect.unwrap(each) is not each for each in replaced)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["default", "discrete"])
def test_the_second_version_of_rt_detr(method):
    function = pytest.importorskip(
        "transformers.models.rt_detr_v2.modeling_rt_detr_v2"
    ).multi_scale_deformable_attention_v2
    value, _, locations, weights = inputs()
    args = value, SHAPES, locations.flatten(3, 4), weights.flatten(3, 4), [4, 2], method
    expected = function(*args)
    with dml.patch():
        torch.testing.assert_close(function(*args), expected)
        assert is_ours(lambda: function(*args)) == (method == "default")

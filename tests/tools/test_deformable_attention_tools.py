"""PyTorch's tools on the public function. The raw operators meet them in test_tools.py."""

import io
import pickle

import pytest
import torch

import torch_dml_ops as dml


class Encoder(torch.nn.Module):
    """It takes its levels' shapes from their tensors, so that they can be dynamic."""

    def forward(self, fine, coarse, locations, weights):
        shapes = [(fine.shape[2], fine.shape[3]), (coarse.shape[2], coarse.shape[3])]
        value = torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2).unflatten(2, (2, 3))
        by_level = dml.deformable_attention(value, shapes, locations, weights)
        return by_level + dml.deformable_attention(
            value, shapes, locations.flatten(3, 4), weights.flatten(3, 4), [1, 3]
        )


def inputs(images=2, queries=5, side=7):
    maps = torch.randn(images, 6, side, side + 2), torch.randn(images, 6, side - 3, side + 1)
    return *maps, torch.rand(images, queries, 2, 2, 2, 2) * 1.4 - 0.2, torch.randn(images, queries, 2, 2, 2)


def saved_and_loaded(scripted):
    return torch.jit.load(io.BytesIO(scripted.save_to_buffer()))


def exported(model):
    queries = {1: torch.export.Dim("queries")}
    return torch.export.export(model, inputs(), dynamic_shapes=[None, None, queries, queries]).module()


CONVERSIONS = {
    "script": lambda model: saved_and_loaded(torch.jit.script(model)),
    "trace": lambda model: saved_and_loaded(torch.jit.trace(model, inputs())),
    "fx": lambda model: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
    "export": exported,
    "compile": lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
}


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_values_and_gradients_are_the_eager_ones(convert):
    converted = CONVERSIONS[convert](Encoder())
    for sizes in (2, 5, 7), (2, 9, 7) if convert == "export" else (3, 9, 11):
        leaves = [each.requires_grad_() for each in inputs(*sizes)]
        outputs = converted(*leaves), Encoder()(*leaves)
        torch.testing.assert_close(*((each, torch.autograd.grad(each, leaves, each)) for each in outputs))


def test_torchscript_takes_the_shapes_as_a_tensor():
    args = torch.randn(2, 9, 2, 3), torch.tensor([[2, 3], [3, 1]]), *inputs()[2:]
    torch.testing.assert_close(torch.jit.script(dml.deformable_attention)(*args), dml.deformable_attention(*args))


def test_vmap_of_gradients():
    call = torch.func.grad(lambda *args: Encoder()(*args).square().sum(), (0, 2, 3))
    samples = [inputs() for _ in range(3)]
    batched = torch.vmap(call)(*map(torch.stack, zip(*samples, strict=True)))
    expected = zip(*(call(*sample) for sample in samples), strict=True)
    torch.testing.assert_close(batched, tuple(map(torch.stack, expected)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("opset", [18, 20])
@pytest.mark.parametrize("dynamo", [False, *[pytest.param(True, marks=pytest.mark.slow)] * hasattr(torch.onnx, "ops")])
def test_onnx(tmp_path, dynamo, opset, dynamic):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    axes, path = {"a": [0, 2, 3], "b": [0, 2, 3], "c": [0, 1], "d": [0, 1]}, str(tmp_path / "model.onnx")
    options = {"dynamic_axes": axes} if dynamic else {}
    if dynamo and dynamic:
        options = {"dynamic_shapes": [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]}
    torch.onnx.export(
        Encoder().eval(), inputs(), path, input_names=[*axes], opset_version=opset, dynamo=dynamo, **options
    )
    nodes = onnx.load(path).graph.node
    assert "GridSample" in {node.op_type for node in nodes} and not any(node.domain for node in nodes)

    args = inputs(3, 9, 11) if dynamic else inputs()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {name: arg.numpy() for name, arg in zip(axes, args, strict=True)})
    torch.testing.assert_close(torch.from_numpy(output), Encoder()(*args), rtol=1e-4, atol=1e-4)


def test_onnx_names_the_opset_that_it_needs(tmp_path):
    with pytest.raises(ValueError, match="opset 16 or later, not 13"):
        torch.onnx.export(Encoder(), inputs(), str(tmp_path / "model.onnx"), opset_version=13, dynamo=False)

"""PyTorch's tools give the eager results."""

import copy
import io
import pickle

import pytest
import torch
from support import DIFFERENTIABLE, OPERATORS, SAMPLES, Detector, assert_equal, detector_inputs, for_each, ops
from torch.func import functionalize, grad

import torch_dml_ops as dml


def assert_like_eager(converted, model, device="cpu", sizes=((5, 12), (9, 12), (3, 12))):
    for count, side in sizes:
        args = [each.to(device) for each in detector_inputs(count, side)]
        torch.testing.assert_close(converted(*args).cpu(), model(*args).cpu())


def test_the_samples_call_every_operator():
    assert {sample.op.overloadpacket.__name__ for sample in SAMPLES} == OPERATORS


@pytest.mark.slow
@for_each(SAMPLES)
def test_opcheck(sample):
    inputs = [sample.input.clone().requires_grad_(sample in DIFFERENTIABLE)]
    if sample.input.dim() == 4:
        inputs.append(sample.input.contiguous(memory_format=torch.channels_last))
    if sample.op is ops.value_scale_2d.default:
        inputs.append(sample.input.mul(50).byte())
    for input in inputs:
        assert set(torch.library.opcheck(sample.op, (input, *sample.rest)).values()) == {"SUCCESS"}


@for_each(SAMPLES)
def test_functionalize(sample):
    def after_a_write(x):
        base = torch.stack([x, x])
        view = base[1]
        base.mul_(2)
        return sample(view)

    assert_equal(functionalize(after_a_write)(sample.input), sample(sample.input * 2))
    if sample in DIFFERENTIABLE:
        expected = grad(lambda x: sample(x).sum())(sample.input)
        assert_equal(functionalize(grad(lambda x: sample(x).sum()))(sample.input), expected)
        assert_equal(grad(functionalize(lambda x: sample(x).sum()))(sample.input), expected)


@for_each(SAMPLES)
def test_vmap(our_device, sample):
    batch = torch.stack([sample.input, sample.input * 2], 1)
    expected = torch.stack([sample(each) for each in batch.unbind(1)])
    torch.testing.assert_close(torch.vmap(sample, 1)(batch.to(our_device)).cpu(), expected)


class Head(torch.nn.Module):
    """What Detector lacks."""

    def __init__(self):
        super().__init__()
        self.align = dml.RoIAlign((2, 3), 0.5, 2, aligned=True)

    def forward(self, images, rois):
        kept = dml.nms(rois[:, 1:], rois[:, 1], 0.2)
        return self.align(images, rois.index_select(0, kept)).sum(0) + dml.roi_align(images, rois, (2, 3)).sum(0)


def saved_and_loaded(scripted):
    return torch.jit.load(io.BytesIO(scripted.save_to_buffer()))


def exported(model):
    dynamic = {"images": None, "rois": {0: torch.export.Dim("boxes")}}
    return torch.export.export(model, detector_inputs(), dynamic_shapes=dynamic).module()


CONVERSIONS = {
    "script": lambda model: saved_and_loaded(torch.jit.script(model)),
    "trace": lambda model: saved_and_loaded(torch.jit.trace(model, detector_inputs())),
    "fx": lambda model: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
    "export": exported,
    "compile": lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
}


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_roi_align_after_nms(convert):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_like_eager(CONVERSIONS[convert](Head()), Head())


@pytest.mark.parametrize("convert", ["script", "trace"])
def test_torchscript(our_device, convert):
    model = Detector().to(our_device)
    args = tuple(each.to(our_device) for each in detector_inputs())
    converted = torch.jit.script(model) if convert == "script" else torch.jit.trace(model, args, check_trace=False)
    assert_like_eager(converted, model, our_device, [(5, 12), (9, 17), (3, 8)])
    converted(*args).sum().backward()
    assert model.scale.bias.grad is not None


@pytest.mark.parametrize("convert", ["script", "trace"])
def test_torchscript_save_and_load(convert):
    model, file = Detector(), io.BytesIO()
    torch.jit.save(torch.jit.script(model) if convert == "script" else torch.jit.trace(model, detector_inputs()), file)
    assert_like_eager(torch.jit.load(io.BytesIO(file.getvalue())), model, sizes=[(5, 12), (9, 17)])


def test_scripted_functions_take_every_form():
    def call(x: torch.Tensor, boxes: list[torch.Tensor]):
        x = dml.normalize(dml.value_scale_2d(x, 2, [1.0, 2.0, 3.0]), x.mean((0, 2, 3)), 0.5)
        x = dml.interpolate(x, scale_factor=1.3, mode="bilinear", recompute_scale_factor=True)
        return dml.roi_pool(dml.interpolate(x, 9, mode="bicubic"), boxes, 2) + dml.roi_pool(x, boxes, (2, 2), 0.5)

    x, rois = detector_inputs()
    args = x, [rois[:2, 1:], rois[2:, 1:]]
    saved = torch.jit.script(call).save_to_buffer()
    assert_equal(torch.jit.load(io.BytesIO(saved))(*args), call(*args))


def test_fx_has_one_leaf_for_each_call(our_device):
    model = Detector().to(our_device)
    traced = torch.fx.symbolic_trace(model)
    called = [node.target.__name__ for node in traced.graph.nodes if node.op == "call_function"]
    expected = ["normalize", "value_scale_2d", "resample", "interpolate", "value_scale_2d", "roi_pool"]
    assert [name for name in called if name in dml.__all__] == expected
    assert_like_eager(traced, model, our_device)


@pytest.mark.slow
@pytest.mark.toolchain
def test_compile():
    model = Detector()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_like_eager(compiled, model, sizes=[(7, 12), (9, 12), (30, 12), (8, 17)])
    args = detector_inputs(7)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(*args).sum(), model.scale.scale) for each in (compiled, model))
    )


def test_an_uncompiled_call_inside_a_compiled_function(no_warnings):
    args = detector_inputs()
    eager_part = torch.compiler.disable(lambda x, rois: ops.roi_pool(x, rois, 1.0, 2, 2), recursive=False)
    compiled = torch.compile(lambda x, rois: eager_part(x + 1, rois) * 2, backend="eager")
    assert_equal(compiled(*args), dml.roi_pool(args[0] + 1, args[1], 2) * 2)


def test_compile_with_a_list_of_boxes():
    x, rois = detector_inputs()
    args = x, [rois[:2, 1:], rois[2:, 1:]], 3
    assert_equal(torch.compile(dml.roi_pool, fullgraph=True, backend="aot_eager")(*args), dml.roi_pool(*args))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, file = Detector(), io.BytesIO()
    dynamic = {"images": None, "rois": {0: torch.export.Dim("boxes")}}
    program = torch.export.export(model, detector_inputs(), dynamic_shapes=dynamic, strict=strict)
    assert ops.roi_pool.default in {node.target for node in program.graph.nodes}
    torch.export.save(program, file)
    assert_like_eager(torch.export.load(io.BytesIO(file.getvalue())).module(), model)


def test_func_grad_and_jvp():
    model, (x, rois) = Detector(), detector_inputs()
    leaf, tangent = x.clone().requires_grad_(), torch.randn_like(x)
    (expected,) = torch.autograd.grad(model(leaf, rois).square().sum(), leaf)
    torch.testing.assert_close(torch.func.grad(lambda x: model(x, rois).square().sum())(x), expected)
    _, along = torch.func.jvp(lambda x: model(x, rois).square().sum(), (x,), (tangent,))
    torch.testing.assert_close(along, (expected * tangent).sum(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dims", [(1, None), (None, 0), (1, 0)])
def test_vmap_of_values_and_gradients(our_device, dims):
    model, samples = Detector().to(our_device), [[each.to(our_device) for each in detector_inputs()] for _ in range(3)]
    samples = [[sample[i] if dim is not None else samples[0][i] for i, dim in enumerate(dims)] for sample in samples]
    args = [samples[0][i] if dim is None else torch.stack([s[i] for s in samples], dim) for i, dim in enumerate(dims)]
    for call in (model, torch.func.grad(lambda *args: model(*args).sum())):
        expected = torch.stack([call(*sample).cpu() for sample in samples])
        torch.testing.assert_close(torch.vmap(call, dims)(*args).cpu(), expected, rtol=1e-5, atol=1e-4)


def test_jacobians_agree():
    x, rois = detector_inputs(2, 3)
    call = Detector()
    torch.testing.assert_close(torch.func.jacrev(call)(x, rois), torch.func.jacfwd(call)(x, rois))


def test_inference_mode(our_device):
    model, args = Detector().to(our_device), [each.to(our_device) for each in detector_inputs()]
    transposed, mean = args[0].mT, torch.rand(3, 1, 1).to(our_device)
    stds = list(mean)

    def call():
        return model(*args), model(transposed, args[1]), dml.normalize(args[0], mean, stds)

    with torch.inference_mode():
        results = call()
    for result, expected in zip(results, call(), strict=True):
        assert_equal(result, expected.detach().cpu())


def test_pickle_and_deepcopy(our_device):
    model = Detector()
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_like_eager(twin.to(our_device), copy.deepcopy(model).to(our_device), our_device)


def test_meta_device():
    assert Detector().to("meta")(*(each.to("meta") for each in detector_inputs())).shape == (5, 3, 2, 3)

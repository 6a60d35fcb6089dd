"""A driver may get any one program wrong, or refuse it. The faults are injected on the way to the real DirectML."""

import ctypes
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import ROOT, SAMPLES, programs_of

import torch_dml_ops as dml
from torch_dml_ops import _cpu
from torch_dml_ops.__main__ import _results
from torch_dml_ops._directml.aten import indexed, max_pool, nll, optimizers, rows, scatter_add  # noqa: F401 (probes)
from torch_dml_ops._directml.runtime import bridge, descriptors, route, shader
from torch_dml_ops._directml.runtime.adapter import Adapter
from torch_dml_ops._directml.runtime.com import DirectMLError
from torch_dml_ops._directml.runtime.device import BUFFERS, Device
from torch_dml_ops._directml.runtime.probes import PROBES

SAMPLERS = "deformable_attention", "deform_conv2d", "grid_sample"
NEEDED_BY = {
    "clear": ["roi_pool_backward", "ROI_POOLING", *SAMPLERS],
    "roi_align_plan": ["roi_align", "roi_align_backward", "level_boxes"],
    "roi_align": ["level_boxes"],
    "resample": ["preprocess"],
    "totals": ["norms"],
    "pointwise": ["norms"],
    "indexed": ["scatter_add"],
    "roi_pool": ["ROI_POOLING"],
    "roi_pool_plan": ["ROI_POOLING", "roi_pool"],
}


def run_everything(device):
    results = []
    for sample in SAMPLES:
        results += _results(sample, sample.input.to(device))
    torch.use_deterministic_algorithms(True)
    try:
        results += _results(SAMPLES[0], SAMPLES[0].input.to(device))
    finally:
        torch.use_deterministic_algorithms(False)
    with dml.patch():
        index, values = torch.tensor([0, 2, 2, 1]).to(device), torch.ones(4).to(device)
        results.append(torch.zeros(3).to(device).scatter_add(0, index, values).cpu())
        results.append(((index + 39) // 41).cpu())
        x = SAMPLES[0].input[:, :2, :2, :2].to(device)
        results.append(torch.grid_sampler_2d(x, x, 0, 0, False).cpu())
        results.append(torchvision.ops.deform_conv2d(x, x, torch.ones(1, 2, 1, 1).to(device)).cpu())
        results += [x.softmax(1).cpu(), x.mean(1).cpu(), F.group_norm(x, 1).cpu(), (x + 1).cpu()]
        results.append(dml.preprocess(x, 5)[0].cpu())
        results.append(dml.paste_masks(x[:, :1], values.expand(2, 4), 3).cpu())
        results.append(dml.pool_pyramid([x, x], [values[None]], 1, [1, 0.5]).cpu())
        results.append(F.nll_loss(x.reshape(4, 4), index).cpu())
        value, grad = values.clone(), values.clone()
        options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
        torch._fused_sgd_([value], [grad], [], lr=0.5, is_first_step=False, **options)
        results += [
            value.cpu(),
            values[index].cpu(),
            index.argmax().cpu(),
            torch.max_pool2d(values.view(1, 2, 2), 2).cpu(),
        ]
    return results


@pytest.fixture(scope="module")
def expected():
    return run_everything("cpu")


def spoil_descriptor(monkeypatch, program, fault):
    compile = Device.compile

    def spoiled(self, descriptor):
        if descriptor.name == program and fault == "failed creation":
            monkeypatch.setattr(type(descriptor), "operator_type", 0)
        elif descriptor.name == program:
            for field, _ in descriptor._fields_:
                if field in ("Scale", "SpatialScale"):
                    setattr(descriptor, field, getattr(descriptor, field) / 2)
                elif field == "InterpolationMode":
                    descriptor.InterpolationMode ^= 1
        return compile(self, descriptor)

    monkeypatch.setattr(Device, "compile", spoiled)


def spoil_shader(monkeypatch, program, fault):
    pipeline, make_step = Device.pipeline, Adapter.shader

    codes = [shader.load(each).code for each in programs_of(program)]

    def refused(self, code, buffers):
        return pipeline(self, code[:64] if code in codes else code, buffers)

    def halved(self, name, threads, /, **fields):
        """The shader is given half the work."""
        if name != program:
            return make_step(self, name, threads, **fields)
        sizes = {key: fields[key] // 2 for key in ("count", "boxes", "threads", "last_add", "ratio") if key in fields}
        return make_step(self, name, threads // 2, **fields | sizes)

    monkeypatch.setattr(*(Device, "pipeline", refused) if fault == "failed creation" else (Adapter, "shader", halved))


def test_every_program_has_a_probe_and_passes_it(directml, new_adapter, expected, no_warnings):
    shaders = {path.stem for path in (ROOT / "csrc/shaders").rglob("*.hlsl")}
    declared = {each.name for each in vars(descriptors).values() if hasattr(each, "operator_type")}
    assert set(PROBES) == shaders | declared
    torch.testing.assert_close(run_everything(directml), expected, rtol=1e-5, atol=1e-4)
    faults = route.adapter_or_reason(directml).faults
    assert {(program.split()[0], fault) for program, fault in faults.items()} == {(name, "") for name in PROBES}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong values", "failed creation"])
@pytest.mark.parametrize("program", PROBES)
def test_one_program_falls_back_alone(directml, new_adapter, monkeypatch, expected, program, fault):
    (spoil_descriptor if program.isupper() else spoil_shader)(monkeypatch, program, fault)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(run_everything(directml), expected, rtol=1e-5, atol=1e-4)
    messages = [str(each.message) for each in caught]
    assert 0 < len(messages) == len(set(messages))
    outcome = "cannot be created" if fault == "failed creation" else "gave wrong values"
    for message in messages:  # one for each variant
        assert re.search(rf"\b{program}( \w+=\w+)* {outcome}", message)
        assert re.search("a shader stands in" if program.isupper() else "through the CPU|other operators", message)

    faults = route.adapter_or_reason(directml).faults
    working = {name.split()[0] for name, each in faults.items() if not each}
    # Another program stops only if its operator cannot do without this one.
    assert working >= {name for name in PROBES if name not in (program, *NEEDED_BY.get(program, ()))}


def test_a_failed_probe_leaves_no_plan(directml, new_adapter, monkeypatch):
    spoil_descriptor(monkeypatch, "VALUE_SCALE_2D", "wrong values")
    x, args = torch.rand(2, 3, 5, 7), (0.3, [1.0, -2.0, 0.5])  # the probe's own call
    with pytest.warns(RuntimeWarning, match="a shader stands in"):
        dml.value_scale_2d(x[:1].to(directml), *args)
    torch.testing.assert_close(dml.value_scale_2d(x.to(directml), *args).cpu(), dml.value_scale_2d(x, *args))


def test_a_probe_leaves_no_right_answer_in_the_gpus_memory(directml):
    x, args = torch.rand(2, 3, 5, 7), ([0.3], [1.0], False)
    output = torch.empty(x.shape, device=directml)
    routed = route.Routed(lambda adapter, x, *args: output.copy_(dml.value_scale_2d(x, 0.3, 1.0)), _cpu.value_scale_2d)
    ((actual, right),) = routed.both_ways(route.adapter_or_reason(directml), x, *args)
    torch.testing.assert_close(actual, right)
    assert not output.cpu().isclose(right).any()


def test_a_probe_leaves_the_users_state_alone(directml, new_adapter):
    x, state = SAMPLES[0].input.to(directml), torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        for call in (dml.roi_pool, dml.roi_align):
            call(x, torch.zeros(1, 5, device="cpu"), 2)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_carrier_has_room_for_many_steps(directml):
    adapter, tensors = route.adapter_or_reason(directml), [torch.ones(3).to(directml) for _ in range(100)]
    adapter.run(*(adapter.shader("clear", 64, output=tensor, count=2) for tensor in tensors))
    assert all(tensor.tolist() == [0, 0, 1] for tensor in tensors)


def describe_split(count):
    """DML_SPLIT_OPERATOR_DESC, for an int32 tensor of 2 * count values."""
    fields = {"Input": ctypes.c_void_p, "Count": ctypes.c_uint32, "Outputs": ctypes.c_void_p, "Axis": ctypes.c_uint32}
    whole, part = (descriptors.tensor(torch.int32, (1, 1, 1, size)) for size in (2 * count, 2))
    parts = (descriptors.TensorDesc * count)(*[part.contents] * count)
    split = descriptors._operator("SPLIT", 62, **fields)
    split.keeps = whole, part, parts
    return split(ctypes.addressof(whole.contents), count, ctypes.addressof(parts), 3)


def test_several_integer_outputs_and_errors_past_the_carriers_room(directml, new_adapter):
    adapter, whole = route.adapter_or_reason(directml), torch.arange(4, dtype=torch.int32).to(directml)
    adapter.faults["SPLIT"] = ""
    parts = [torch.empty(2, dtype=torch.int32, device=directml) for _ in range(2)]
    step = adapter.operator(describe_split, (2,), [whole], parts)
    adapter.run(step)
    assert [part.tolist() for part in parts] == [[0, 1], [2, 3]]

    with pytest.raises(ValueError, match=f"room for {BUFFERS} tensors"):
        adapter.operator(describe_split, (2,), [whole] * BUFFERS, parts)
    overfull = bridge.Step(dispatchable=step[0].dispatchable, inputs=2**32 - 1, outputs=2)
    for steps in ([step, step], [bridge.step([whole], overfull)]):
        with pytest.raises(DirectMLError, match="0x80070057"):
            adapter.run(*steps)

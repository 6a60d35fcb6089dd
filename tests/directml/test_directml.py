"""That the descriptors do the work, that nothing leaves the GPU, and that the way in is safe."""

import ctypes
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from support import DIFFERENTIABLE, assert_equal, detector_inputs, for_each, run_python

import torch_dml_ops as dml
from torch_dml_ops._directml.runtime import adapter, com, layout, route
from torch_dml_ops._directml.runtime.com import DirectMLError
from torch_dml_ops._directml.runtime.device import Device
from torch_dml_ops._directml.runtime.probes import PROBES

CALLS = {
    "roi_pool": lambda x, rois: dml.roi_pool(x, rois, 3, 0.5),
    "roi_pool list": lambda x, rois: dml.roi_pool(x, [rois[:, 1:]], 3, 0.5),
    "roi_align": lambda x, rois: dml.roi_align(x, rois, 3, 0.5),
    "linear": lambda x, _: dml.resample(x, [2, 1.5], "linear"),
    "align_corners": lambda x, _: dml.interpolate(x, 17, mode="bilinear", align_corners=True),
    "nearest": lambda x, _: dml.interpolate(x, scale_factor=2),
    "nearest halved": lambda x, _: dml.interpolate(x, scale_factor=0.5),
    "four axes": lambda x, _: dml.resample(x.view(2, 3, 2, 6, 12), [1.5] * 4, "linear"),
    "value_scale_2d": lambda x, _: dml.value_scale_2d(x, 2, [1, 2, 3]),
    "normalize": lambda x, _: dml.normalize(x, [1, 2, 3], [4, 5, 6]),
}


@pytest.fixture
def inputs(directml):
    return [each.to(directml) for each in detector_inputs()]


@pytest.fixture
def compiled(monkeypatch, directml, new_adapter):
    """The names of the descriptors that reach DirectML. Each is first given to compiled.tamper."""
    route.adapter_or_reason(directml).faults.update(dict.fromkeys(PROBES, ""))  # so that no probe is among them
    names, compile = type("Names", (list,), {"tamper": lambda self, descriptor: None})(), Device.compile

    def spy(self, descriptor):
        names.append(descriptor.name)
        names.tamper(descriptor)
        return compile(self, descriptor)

    monkeypatch.setattr(Device, "compile", spy)
    return names


def assert_all_calls_work(inputs):
    for call in CALLS.values():
        torch.testing.assert_close(call(*inputs).cpu(), call(*(each.cpu() for each in inputs)))


@pytest.mark.parametrize(
    ("name", "descriptor", "field", "value", "tampered"),
    [
        ("roi_pool", "ROI_POOLING", "SpatialScale", 0.0, lambda x, rois: dml.roi_pool(x, rois, 3, 0.0)),
        ("linear", "RESAMPLE", "InterpolationMode", 0, lambda x, _: dml.resample(x, [2, 1.5])),
        ("value_scale_2d", "VALUE_SCALE_2D", "Scale", 5.0, lambda x, _: dml.value_scale_2d(x, 5, [1, 2, 3])),
    ],
)
def test_the_descriptor_makes_the_result(inputs, compiled, name, descriptor, field, value, tampered):
    """With one of its fields changed on the way to DirectML, the result changes to match."""
    compiled.tamper = lambda each: setattr(each, field, value)
    actual, expected = CALLS[name](*inputs).cpu(), tampered(*(each.cpu() for each in inputs))
    assert compiled == [descriptor]
    # Every third column of that resample lies on a boundary, where the bare descriptor may pick either cell.
    torch.testing.assert_close(actual[..., ::3], expected[..., ::3])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("align_corners", ["RESAMPLE1", "RESAMPLE_GRAD"]),
        ("nearest", ["RESAMPLE", "RESAMPLE_GRAD"]),
        ("nearest halved", ["RESAMPLE1"]),
        ("four axes", []),
    ],
)
def test_sibling_descriptors(inputs, compiled, name, expected):
    CALLS[name](inputs[0].requires_grad_(), inputs[1]).sum().backward()
    assert compiled == expected


def test_a_new_box_count_seldom_compiles(inputs, compiled, directml):
    for count in range(200, 400):
        dml.roi_pool(inputs[0], torch.zeros(count, 5).to(directml), 2)
    assert len(compiled) == 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_only_binds_its_tensors(inputs, directml, monkeypatch, name, dtype):
    CALLS[name](inputs[0].to(dtype), inputs[1])
    monkeypatch.setattr(adapter, "step", lambda *_: pytest.fail("a step was made again"))
    x, rois = detector_inputs()
    x = x.to(dtype)
    torch.testing.assert_close(CALLS[name](x.to(directml), rois.to(directml)).cpu(), CALLS[name](x, rois))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_nothing_leaves_the_gpu(inputs, counters, name, dtype):
    x, rois = inputs[0].to(dtype), inputs[1]
    leaf, grad = x.detach().requires_grad_(), torch.ones_like(CALLS[name](x, rois))
    forward = counters(lambda: CALLS[name](x, rois))
    training = counters(lambda: torch.autograd.grad(CALLS[name](leaf, rois), leaf, grad))
    for cost in (forward, training):
        assert (cost["uploaded"], cost["read_back"]) == (0, 0)
    if not name.startswith("roi_pool"):  # roi_align places its samples first, and a pass resamples two axes at most
        assert forward["dispatches"] == {"roi_align": 2, "four axes": 3}.get(name, 1)


@for_each(DIFFERENTIABLE)
def test_no_sample_leaves_the_gpu(directml, counters, sample):
    on_device = replace(sample, rest=[arg.to(directml) if torch.is_tensor(arg) else arg for arg in sample.rest])
    leaf = sample.input.to(directml).requires_grad_()
    grad = on_device(leaf).detach()
    cost = counters(lambda: torch.autograd.grad(on_device(leaf), leaf, grad))
    assert (cost["uploaded"], cost["read_back"]) == (0, 0)


def test_nms_reads_back_20_bytes_a_box(directml, counters, no_warnings):
    boxes, scores = torch.rand(1000, 4).to(directml), torch.rand(1000).to(directml)
    cost = counters(lambda: dml.nms(boxes, scores, 1.0))
    assert (cost["uploaded"], cost["read_back"]) == (8000, 20_000)


def test_learnable_scales_stay_on_the_gpu(inputs, counters, directml):
    module = dml.ValueScale2d(2, [1, 2, 3], learnable=True).to(directml)
    cost = counters(lambda: module(inputs[0]).sum().backward())
    assert (cost["uploaded"], cost["read_back"]) == (0, 0)


def test_the_counters_see_the_cpu_route(inputs, counters):
    doubled = inputs[0].double()
    with pytest.warns(RuntimeWarning, match="no float64"):
        cost = counters(lambda: CALLS["value_scale_2d"](doubled, None))
    assert min(cost["uploaded"], cost["read_back"]) >= doubled.nbytes


def test_a_view_sees_writes_to_its_base(inputs):
    x = inputs[0]
    view = x[1:]
    x.add_(1)
    assert_equal(dml.value_scale_2d(view, 1, 0), x.cpu()[1:])


@pytest.mark.parametrize(
    ("reason", "sabotage"),
    [
        ("TORCH_DML_OPS_FORCE_CPU is set", lambda patch: patch.setenv("TORCH_DML_OPS_FORCE_CPU", "1")),
        ("only .* are tested", lambda patch: patch.setattr(layout.metadata, "version", lambda name: "0.3.0")),
    ],
)
def test_the_cpu_route_warns_once_and_is_right(inputs, new_adapter, monkeypatch, reason, sabotage):
    sabotage(monkeypatch)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert_all_calls_work(inputs)
    assert len(caught) == 4
    with pytest.warns(RuntimeWarning, match="roi_pool_backward"):
        CALLS["roi_pool"](inputs[0].requires_grad_(), inputs[1]).sum().backward()
    assert inputs[0].grad.device == inputs[0].device


@pytest.mark.parametrize(
    ("reason", "shape", "dtype", "call"),
    [
        ("no float64", (1, 3, 4, 4), torch.float64, lambda x: dml.resample(x, [2, 2], "linear")),
        (r"2\^22 cells", (1, 1, 2049, 2048), torch.float32, lambda x: dml.roi_pool(x, torch.ones(1, 5) - 1, 1)),
        (r"2\^22 cells", (1, 1, 2049, 2048), torch.float32, lambda x: dml.roi_align(x, torch.ones(1, 5) - 1, 1)),
        ("2 GiB", (1, 1, 64, 64), torch.float32, lambda x: dml.value_scale_2d(x, 2, 1)),
    ],
)
def test_past_a_limit_comes_the_cpu_route(directml, monkeypatch, reason, shape, dtype, call):
    if reason == "2 GiB":
        monkeypatch.setattr(route, "MOST_BYTES", 1000)
    x = torch.randn(shape, dtype=dtype)
    with pytest.warns(RuntimeWarning, match=reason):
        output = call(x.to(directml))
    assert output.device == directml
    assert_equal(output, call(x))


def test_more_threads_than_one_row_of_groups(directml):
    x = torch.randint(256, (1, 2, 1500, 1500), dtype=torch.uint8)
    assert_equal(dml.value_scale_2d(x.to(directml), 2, [1, 3]), dml.value_scale_2d(x, 2, [1, 3]))


def test_the_cache_is_bounded(inputs, new_adapter, monkeypatch, directml):
    monkeypatch.setattr(adapter, "CACHED_OPERATORS", 8)
    results = [dml.value_scale_2d(inputs[0], 1, bias) for bias in range(50)]
    assert route.adapter_or_reason(directml)._operator.cache_info().currsize == 8
    for bias, result in enumerate(results):
        assert_equal(result, inputs[0].cpu() + bias)


@pytest.mark.parametrize("name", CALLS)
def test_queued_work_keeps_the_tensors_that_python_has_dropped(directml, name):
    """torch-directml pools 512 freed buffers, and destroys the others at once."""

    def step(x, rois):
        output = CALLS[name](dml.value_scale_2d(x.requires_grad_(), 2, 1), rois)
        return torch.autograd.grad(output, x, output.detach())[0]

    host = detector_inputs()
    for _ in range(2):
        crowd = [torch.empty(64 * size + 9999, device=directml) for size in range(600)]
        result = step(*(each.to(directml) for each in host))
        crowd.clear()
        torch.testing.assert_close(result.cpu(), step(host[0].clone(), host[1]))


def test_a_tensor_is_held_until_the_gpu_is_done_and_no_longer(inputs):
    core = ctypes.c_uint64.from_address(inputs[0]._cdata + 184).value  # Tensor::core, in layout.h

    def references():
        com.call(core, "IUnknown::AddRef")
        return com.call(core, "IUnknown::Release")

    def settles_at(count):
        inputs[1].cpu()  # waits for the GPU; another thread then lets go
        return any(references() == count or time.sleep(0.01) for _ in range(1000))

    assert settles_at(1)
    for _ in range(3):  # at most one of them fills the command list
        CALLS["value_scale_2d"](*inputs)
        if references() > 1:
            break
    else:
        pytest.fail("queued work does not hold its input")
    assert settles_at(1)


@pytest.mark.slow
def test_the_carrier_survives_many_other_kernels(inputs, directml):
    assert_all_calls_work(inputs)
    for size in range(2, 2500):
        torch.empty(size, device=directml).neg()
    assert_all_calls_work(inputs)


@pytest.mark.slow
def test_threads_share_a_device(directml):
    def work(seed):
        host = torch.rand(1, 3, 8 + seed, 9)
        x, rois = host.to(directml), torch.tensor([[0.0, 0, 0, 6, 6]])

        def step(x):
            if seed % 2:  # torch-directml's own operations, passing through the diverted methods
                return torch.where(x > 0.5, x + x, x)
            leaf = x.detach().requires_grad_()
            pooled = dml.roi_pool(dml.resample(dml.value_scale_2d(leaf, 2, seed), [2, 2], "linear"), rois, 3)
            return torch.autograd.grad(pooled.sum(), leaf)[0]

        for result in [step(x) for _ in range(100)]:
            torch.testing.assert_close(result.cpu(), step(host))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def diverted_methods(device):
    entries = route.adapter_or_reason(device)._compiler.binding_methods().values()
    return [ctypes.c_uint64.from_address(entry).value for entry in entries]


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [(lambda: 1 / 0, ZeroDivisionError, "division"), (lambda: None, DirectMLError, "0 times, not once")],
)
def test_a_failure_in_mid_dispatch_is_raised_and_leaves_no_trace(inputs, directml, operation, error, message):
    before = diverted_methods(directml)
    layout.native.dml_forget_repeats()  # which would not run the operation below
    with pytest.MonkeyPatch.context() as patch, pytest.raises(error, match=message):
        patch.setattr(route.adapter_or_reason(directml)._carrier, "_operation", ctypes.py_object(operation))
        CALLS["linear"](*inputs)
    assert diverted_methods(directml) == before
    assert_all_calls_work(inputs)


@pytest.mark.slow
@pytest.mark.windows
def test_ctrl_c_in_mid_dispatch(inputs, directml, request):
    gc.disable()  # a finalizer would swallow the interrupt
    request.addfinalizer(gc.enable)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    before, x = diverted_methods(directml), inputs[0]
    assert_all_calls_work(inputs)

    def interrupt(armed, delay):
        armed.acquire()
        time.sleep(delay)
        signal.raise_signal(signal.SIGINT)

    for attempt in range(100):
        armed = threading.Lock()  # threading's other tools, start() too, break if they are interrupted
        armed.acquire()
        thread = threading.Thread(target=interrupt, args=(armed, attempt * 2e-5))
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            armed.release()
            try:
                for _ in range(100_000):
                    layout.native.dml_forget_repeats()  # so that Python serves the first two
                    CALLS["roi_pool"](*inputs), CALLS["linear"](*inputs), CALLS["linear"](*inputs)
            except Exception:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # a late interrupt would end the session, and hide this
                thread.join()
                raise
        thread.join()
        assert diverted_methods(directml) == before
        assert_equal(torch.where(x > 0.5, x, -x), torch.where(x.cpu() > 0.5, x.cpu(), -x.cpu()))
    assert_all_calls_work(inputs)


@pytest.mark.parametrize("imports", ["torch_dml_ops, torch_directml", "torch_directml, torch_dml_ops"])
@pytest.mark.slow
def test_any_import_order_and_a_quiet_exit_with_work_queued(directml, imports):
    done = run_python(
        code=f"""
        import {imports}, torch
        x = torch.ones(1, 3, 64, 64).to(torch_directml.device()).requires_grad_()
        print(torch_dml_ops.value_scale_2d(x, 2, 1).sum().item())
        torch_dml_ops.roi_pool(torch_dml_ops.resample(x, [2, 2], "linear"), torch.zeros(9, 5), 7).sum().backward()
        """
    )
    noise = [line for line in done.stderr.splitlines() if "weak version" not in line]  # the test device's own
    assert (done.returncode, done.stdout.strip(), noise) == (0, "36864.0", [])


@pytest.mark.slow
def test_memory_stays_flat(directml):
    """Each step has a new box count, size and scale. STEPS=5000 is the long run."""
    steps, sizes = int(os.environ.get("STEPS", 900)), []
    for step in range(steps):
        x = torch.rand(1, 3, 16 + step % 23, 16 + step % 19).to(directml).requires_grad_()
        rois = torch.cat([torch.zeros(1 + step % 211, 1), torch.rand(1 + step % 211, 4) * 30], 1).to(directml)
        features = dml.resample(dml.value_scale_2d(x, 1 + step / 1000, 0.5), [1 + step / steps] * 2, "linear")
        dml.roi_pool(features.detach(), rois, 3, 1 / (1 + step))
        # Not sum(): torch-directml's own operations keep a kernel for each shape that they meet.
        dml.roi_pool(features, rois, 3, 1 / (1 + step)).backward(torch.ones(len(rois), 3, 3, 3).to(directml))
        assert x.grad.cpu().isfinite().all()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    warm, late = max(sizes[: steps // 2]), max(sizes[steps // 2 :])
    print(f"Peak memory: {warm:.0f} MB in the first half, {late:.0f} MB in the second")
    assert late - warm < 25  # unreleased operators or buffers take over 50

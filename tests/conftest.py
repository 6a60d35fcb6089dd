import ctypes
import os
import sys
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_dml_ops
from torch_dml_ops import _backend, _portable
from torch_dml_ops._directml.runtime import adapter, fallback, layout, route, shader

try:
    import torch_directml  # now: autograd serves only the devices that it knew at its first backward

    why_no_directml = None if torch_directml.is_available() else "there is no adapter"
except ImportError as error:
    why_no_directml = str(error)

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "directml: needs torch-directml and an adapter")
    config.addinivalue_line("markers", "counters: needs the Linux test device, with its traffic counters and headers")
    config.addinivalue_line("markers", "toolchain: needs a C++ compiler")
    config.addinivalue_line("markers", "slow: takes more than a few seconds, so the quick lane leaves it out")
    config.addinivalue_line("markers", "windows: is slow, but runs under Wine all the same")
    config.addinivalue_line("markers", "network: downloads a model")


def may_patch(item):
    return item.path.parent.name in ("patch", "tools") or item.path.name == "test_faults.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker in ("directml", "counters"):
            if marker in item.fixturenames:
                item.add_marker(marker)
    # The first patch() mends DirectML for good, and the operators must be right without it too.
    items.sort(key=may_patch)


def unavailable(reason):
    (pytest.fail if os.environ.get("REQUIRE_DIRECTML") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def fresh_state(request):
    torch.manual_seed(0)
    fallback._warned.clear()  # every trip through the CPU warns, and that warning is an error here
    yield
    assert may_patch(request.node) or "torch_dml_ops._patch.dispatcher" not in sys.modules


@pytest.fixture(scope="session")
def directml():
    if why_no_directml:
        unavailable(f"DirectML cannot run: {why_no_directml}")
    return torch_directml.device()


@pytest.fixture
def patched(directml):
    with torch_dml_ops.patch():
        yield directml


@pytest.fixture(params=["cpu", pytest.param("directml", marks=pytest.mark.directml)])
def our_device(request):
    """The devices with kernels of ours."""
    return request.getfixturevalue("directml") if request.param == "directml" else torch.device("cpu")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("directml", marks=pytest.mark.directml),
        "portable",
        *["cuda"] * torch.cuda.is_available(),
    ]
)
def device(request, monkeypatch):
    """Those, and the route of every other device, which `portable` takes with CPU tensors."""
    if request.param == "portable":
        monkeypatch.setattr(_backend, "_cpu", _portable)
        return torch.device("cpu")
    return request.getfixturevalue("directml") if request.param == "directml" else torch.device(request.param)


@pytest.fixture
def counters(directml):
    """counters(f): what a second call of f costs, as a dict."""
    if "SOFTGPU_HLSL" not in os.environ:
        unavailable("only the Linux test device counts traffic")
    read = ctypes.CDLL("libd3d12.so").softgpu_counter
    read.restype = ctypes.c_uint64

    def measure(function):
        function()
        torch.ones(1).to(directml).cpu()  # flushes
        before = [read(i) for i in range(4)]
        function()
        return {name: read(i) - before[i] for i, name in enumerate(["dispatches", "uploaded", "read_back", "waits"])}

    return measure


@pytest.fixture
def new_adapter(directml):
    """An adapter with nothing cached, which checks each kernel again."""

    def forget():
        route.adapter_or_reason.cache_clear()
        layout.native.dml_forget_repeats()

    forget()
    yield
    forget()


@pytest.fixture
def programs_run(new_adapter, monkeypatch):
    """The variants of shaders that calls have used, leaving out what the probes use."""
    programs, make_step = set(), adapter.Adapter.shader

    def spy(self, name, threads, /, **fields):
        if not self._probing:
            programs.add(shader.program_of(name, {key: value for key, value in fields.items() if key.isupper()}))
        return make_step(self, name, threads, **fields)

    monkeypatch.setattr(adapter.Adapter, "shader", spy)
    return programs


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield

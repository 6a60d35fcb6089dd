"""What needs a process of its own: imports, instruction sets, sanitizers, forks and the command line."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, Detector, assert_equal, detector_inputs, run_python, scratch_megabytes

import torch_dml_ops as dml
from torch_dml_ops import __main__ as command
from torch_dml_ops import _cpu, _portable
from torch_dml_ops._cpu import core, threads
from torch_dml_ops._ops.operator import Operator


def operators(base):
    return [found for each in base.__subclasses__() for found in (each, *operators(each))]


# Each operator's tests are in the file that is named as its module is.
KERNEL_FAMILIES = {each.__module__.split(".")[-1] for each in operators(Operator) if "schema" in vars(each)}
KERNEL_FAMILIES |= {"preprocess", "pool_pyramid", "paste_masks"}  # they have kernels, but no schema
KERNEL_TESTS = [
    "-m",
    "pytest",
    "-qx",
    "-p",
    "no:cacheprovider",
    "-m",
    "not directml",
    "-k",
    "not portable and not scratch",
]
KERNEL_TESTS += [ROOT / f"tests/ops/test_{name}.py" for name in sorted({"cpu_kernels", *KERNEL_FAMILIES})]
KERNEL_TESTS += [ROOT / "tests/patch/test_deform_conv2d.py"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def assert_succeeded(done):
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_import_only_registers():
    done = run_python(code="import sys, torch_dml_ops; print({'torchvision', 'torch_directml'} & set(sys.modules))")
    assert (done.stdout.strip(), done.stderr) == ("set()", "")
    assert [name for name in dir(dml) if not name.startswith("_")] == sorted(dml.__all__)


@pytest.mark.parametrize("name", core.instruction_sets()[:-1])
@pytest.mark.slow
def test_the_other_instruction_sets(name):
    variables = os.environ | {"TORCH_DML_OPS_ISA": name}
    assert (
        f"kernels-{name}."
        in run_python(code="import torch_dml_ops as d; print(d._cpu.core._library)", env=variables).stdout
    )
    assert_succeeded(run_python(*KERNEL_TESTS, env=variables))


@pytest.mark.slow
def test_an_unknown_instruction_set_is_named():
    assert (
        "TORCH_DML_OPS_ISA is 'mmx'"
        in run_python(code="import torch_dml_ops", env=os.environ | {"TORCH_DML_OPS_ISA": "mmx"}).stderr
    )


@linux_only
@pytest.mark.toolchain
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.slow
@pytest.mark.parametrize("lanes", [8, 16])
def test_under_sanitizers(tmp_path, lanes):
    """Sixteen lanes are AVX-512's kernels, but for two permutes, on a processor that need not have it."""
    package = shutil.copytree(Path(dml.__file__).parent, tmp_path / "torch_dml_ops")
    name = core.instruction_sets()[:2][-1]
    flags = "-std=c++20 -O1 -g1 -shared -fPIC -Wno-psabi -ffp-contract=off -fno-strict-aliasing -fno-exceptions"
    flags += " -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" + " -mavx2 -mf16c" * (
        name == "avx2"
    )
    flags += f" -DDML_WIDTH={lanes}"
    sources = sorted((ROOT / "csrc/cpu").glob("*.cpp"))
    subprocess.run(["g++", *flags.split(), *sources, "-o", package / f"_cpu/kernels-{name}.so"], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name=lib{each}.so"], text=True).strip()
        for each in ("asan", "stdc++")
    ]
    variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "TORCH_DML_OPS_ISA": name}
    assert_succeeded(run_python(*KERNEL_TESTS, "-s", cwd=tmp_path, env=os.environ | variables))


@pytest.mark.slow
@pytest.mark.windows
def test_kernels_run_on_torchs_own_threads():
    done = run_python(
        code="""
        import json, psutil, torch, torch_dml_ops
        def busy():
            return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
        torch.set_num_threads(2)
        x, rois = torch.rand(1, 256, 50, 50) + 1, torch.tensor([[0.0, 0, 0, 49, 49]]).repeat(500, 1)
        torch_dml_ops.resample(torch.ones(1), [2])  # the first call imports parts of torch
        before = busy()
        for _ in range(100):
            torch_dml_ops.roi_pool(x, rois, 7)
        print(json.dumps([[before.get(thread), time] for thread, time in busy().items()]))
        """,
        env=os.environ | {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0", "OPENBLAS_NUM_THREADS": "1"},
    )
    times = json.loads(done.stdout)
    assert all(before is not None for before, _ in times)  # no new ones
    assert sum(after > before for before, after in times) >= 2


@linux_only
@pytest.mark.slow
@pytest.mark.windows
def test_a_failed_allocation_is_a_memory_error():
    done = run_python(
        code="""
        import psutil, resource, torch, torch_dml_ops
        torch.set_num_threads(1)
        torch_dml_ops.resample(torch.ones(1), [2])  # the first call imports parts of torch
        x = torch.empty(4096, 2048, 1, 1)  # the kernel lists all of these planes
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (20 << 20), -1))
        torch_dml_ops.resample(x, size=[1, 1, 2, 2], mode="area")
        """
    )
    assert "MemoryError: dml::resample: not enough memory" in done.stderr


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_a_refused_output_leaves_the_heap_intact():
    done = run_python(
        code="""
        import contextlib, ctypes, torch, torch_dml_ops
        with contextlib.suppress(RuntimeError):
            torch_dml_ops.resample(torch.zeros(2, 2), size=[2**24, 2**24])
        kernel32 = ctypes.windll.kernel32
        kernel32.GetProcessHeap.restype = ctypes.c_void_p
        assert kernel32.HeapValidate(ctypes.c_void_p(kernel32.GetProcessHeap()), 0, None)
        """,
        env=os.environ | {"WINEDEBUG": "-all,warn+heap"},  # so that Wine checks freed blocks too
    )
    assert_succeeded(done)


@linux_only
@pytest.mark.parametrize(
    "call",
    [
        "roi_pool(x, torch.tensor([[0, 0, i, 2000, i + 100.0] for i in range(0, 2000, 5)]), 7)",
        "roi_pool(x, torch.tensor([[0, 0, 0, 2000, 2000.0]]), 1)",
        "roi_align(x, torch.tensor([[0, 0, i, 2000, i + 100.0] for i in range(0, 2000, 5)]), 7)",
        "roi_align(x, torch.tensor([[0, 0, 0, 2000, 2000.0]]), 1)",
        "resample(x, [1.5, 1.5], 'linear')",
        "value_scale_2d(x, 2, 1)",
    ],
)
@pytest.mark.slow
def test_memory_is_the_output_and_64_mb_a_thread(call):
    peak, kept = scratch_megabytes("x = torch.ones(1, 32, 2000, 2000)", f"dml.{call}", threads=2)
    assert peak < 2 * 64
    assert kept < 16


@pytest.mark.skipif(psutil.virtual_memory().available < 11 * 2**30, reason="needs 11 GB of memory")
@pytest.mark.slow
def test_more_than_2_to_the_31_outputs():
    x, rois = torch.randn(1, 256, 8, 8), torch.tensor([[0.0, 0, 0, 7, 7]]).repeat(171_197, 1)
    rois[-1, 1:3] = 3
    output = dml.roi_pool(x, rois, 7)
    expected = dml.roi_pool(x, rois[-2:], 7)
    assert output.numel() > 2**31
    assert_equal(output[-2:], expected)
    assert_equal(output[:-1:1000], expected[:1].expand(172, -1, -1, -1))


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    @torch.no_grad()
    def __getitem__(self, index):
        torch.manual_seed(index)
        return Detector()(*detector_inputs(200, 128))


@linux_only
@pytest.mark.slow
def test_dataloader_workers_after_a_fork():
    expected = [Photos()[index] for index in range(4)]  # starts the parent's threads
    loader = torch.utils.data.DataLoader(Photos(), None, num_workers=2, multiprocessing_context="fork", timeout=60)
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


def gradients(model, samples):
    (sum(model(*sample).square().mean() for sample in samples) / len(samples)).backward()
    return [parameter.grad for parameter in model.parameters()]


def distributed_worker(rank, samples, folder):
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Detector())
    torch.save(gradients(model, [samples[rank]]), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@linux_only
@pytest.mark.slow
def test_two_processes_get_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    samples = [detector_inputs(), detector_inputs(9)]
    torch.multiprocessing.spawn(distributed_worker, (samples, tmp_path), nprocs=2)
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt", weights_only=True), gradients(Detector(), samples)
        )


@pytest.mark.slow
@pytest.mark.windows
def test_the_report(our_device):
    done = run_python("-m", "torch_dml_ops")
    assert_succeeded(done)
    assert f"CPU: {core.INSTRUCTION_SET} kernels" in done.stdout
    assert our_device.type == "cpu" or "route: on the GPU" in done.stdout


def test_the_report_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(_cpu, "nms", lambda *args: _portable.nms(*args) + 1)
    assert command.main() == 1
    assert re.findall(r"WRONG (\S+)", capsys.readouterr().out)[-2:] == ["nms", "batched_nms"]


def test_one_thread_and_a_warning_without_openmp(monkeypatch, request):
    x, rois = detector_inputs(200, 128)
    expected = dml.roi_pool(x, rois, 7)
    request.addfinalizer(threads.team.cache_clear)
    threads.team.cache_clear()
    monkeypatch.setattr(threads, "_loaded_runtimes", list)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.warns(RuntimeWarning, match="one thread") as caught:
        assert_equal(dml.roi_pool(x, rois, 7), expected)
        assert_equal(dml.roi_pool(x, rois, 7), expected)
    assert len(caught) == 1


def test_the_version_is_the_distributions():
    assert f"\n## {dml.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert "site-packages" not in dml.__file__ or dml.__version__ == metadata.version("torch_dml_ops")

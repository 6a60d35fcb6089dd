"""With tiled resources, as on hardware, tensors share buffers. The test device has them unless it is told not to."""

import ctypes
import os

import psutil
import pytest
import torch
from support import ROOT, assert_equal, run_python

from torch_dml_ops._directml.runtime import route
from torch_dml_ops._samples import samples

GUARD = 0x5A5A5A5A


def offset_of(tensor):
    return route.adapter_or_reason(tensor.device)._carrier.buffer_of(tensor).Offset


@pytest.fixture
def tiled(counters, directml):
    if "SOFTGPU_NO_TILES" in os.environ:
        pytest.skip("tiled resources are switched off")
    return directml


def check_offsets_and_neighbours(device, call, dtype):
    host = call.input.to(dtype)
    call(host.to(device))  # its first use makes tensors of its own
    expected = call(host)

    # Every other tensor of the output's size is freed, so that the output falls into a hole between two guards.
    guard = torch.full((-(-expected.nbytes // 4),), GUARD, dtype=torch.int32)
    _, x = sorted((host.to(device) for _ in range(2)), key=offset_of)
    x.cpu()  # waits for the GPU, which holds tensors until it is done
    guards = sorted((guard.to(device) for _ in range(41)), key=offset_of)
    holes = [offset_of(each) for each in guards[1::2]]
    del guards[1::2]
    x.cpu()
    output = call(x)

    assert offset_of(x) > 0
    assert offset_of(output) in holes
    torch.testing.assert_close(output.cpu(), expected, rtol=2e-3, atol=2e-3)
    assert_equal(x, host)
    for each in guards:
        assert_equal(each, guard)


def check_every_sample(device):
    for sample in samples():
        for dtype in (torch.float32, torch.float16):
            print(sample.name, dtype, flush=True)
            check_offsets_and_neighbours(device, sample, dtype)
    faults = route.adapter_or_reason(device).faults
    assert {"VALUE_SCALE_2D", "RESAMPLE", "ROI_POOLING", "roi_align", "roi_pool_backward"} <= {
        program.split()[0] for program in faults
    }
    assert not any(faults.values())  # or the CPU stood in


@pytest.mark.slow
def test_kernels_honour_offsets_and_leave_their_neighbours_alone(tiled):
    """In a new process, whose arena has no other holes."""
    code = "import torch_directml, directml.test_tiles as tiles; tiles.check_every_sample(torch_directml.device())"
    done = run_python(code=code, cwd=ROOT / "tests")
    assert done.returncode == 0, done.stdout + done.stderr


def test_tensors_share_a_buffer(tiled):
    tensors = [torch.ones(9).to(tiled) for _ in range(4)]
    assert len({offset_of(each) for each in tensors}) > 1


def test_freed_memory_and_objects_are_used_again(tiled):
    def churn():
        for step in range(100):
            torch.empty((step % 10 + 1) << 16, device=tiled).fill_(1).view(-1, 1024)[0].cpu()
        return ctypes.CDLL("libd3d12.so").softgpu_most_objects(), psutil.Process().memory_info().rss >> 20

    (objects, megabytes), (later_objects, later_megabytes) = churn(), churn()
    assert later_objects - objects < 50
    assert later_megabytes - megabytes < 40  # of 140 written


@pytest.mark.slow
def test_a_short_run_without_tiles(tiled):
    variables = os.environ | {"SOFTGPU_NO_TILES": "1", "EXAMPLES": "10"}
    code = """
        import sys, pytest, torch, torch_directml, directml.test_tiles as test_tiles
        tensors = [torch.ones(9).to(torch_directml.device()) for _ in range(4)]
        assert [test_tiles.offset_of(each) for each in tensors] == [0] * 4
        sys.exit(pytest.main(sys.argv[1:]))
    """
    files = "directml/test_directml.py", "ops/test_value_scale_2d.py", "ops/test_roi_pool.py", "patch/test_patch.py"
    options = "-qx", "-p", "no:cacheprovider", "-m", "directml and not slow"
    done = run_python(*options, *files, code=code, cwd=ROOT / "tests", env=variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("size", [3, 1000, 70_000])
def test_the_device_runs_reductions_that_add_in_64_bits(directml, size):
    flags, numbers = torch.ones(size, dtype=torch.bool), torch.randint(-(2**40), 2**40, (size,))
    assert flags.to(directml).all().item()
    flags[-2] = False
    assert not flags.to(directml).all().item()
    assert numbers.to(directml).sum().item() == numbers.sum().item()

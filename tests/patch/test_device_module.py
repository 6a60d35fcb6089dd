import pytest
import torch
from support import run_python

import torch_dml_ops as dml


def test_synchronize_waits(patched, counters):
    module = torch.get_device_module(patched)
    for device in None, 0, patched, str(patched), patched.type:
        assert counters(lambda: module.synchronize(device))["waits"] == 1  # noqa: B023
    with pytest.raises(ValueError, match="device must be one of DirectML's, not cpu"):
        module.synchronize("cpu")


def test_random_state(patched):
    module = torch.get_device_module(patched)
    module.manual_seed(5)
    state, first = module.get_rng_state(patched), torch.rand(4, device=patched)
    module.set_rng_state(state, patched)
    assert torch.rand(4, device=patched).tolist() == first.tolist()
    assert first.tolist() == torch.rand(4, generator=torch.Generator().manual_seed(5)).tolist()


def test_empty_cache_drops_our_tables(patched, counters):
    x, module = torch.rand(1, 3, 40, 50), torch.get_device_module(patched)
    on_device, expected = x.to(patched), dml.resample(x, [0.4, 0.4], "cubic")

    def resized():
        torch.testing.assert_close(dml.resample(on_device, [0.4, 0.4], "cubic").cpu(), expected)

    assert counters(resized)["uploaded"] == 0
    assert counters(lambda: (module.empty_cache(), resized()))["uploaded"] > 0


MEASURED = """
    import ctypes, psutil, torch, torch_directml, torch_dml_ops as dml
    torch_directml.disable_tiled_resources({untiled})
    dml.patch()
    device, module = torch_directml.device(), torch.get_device_module(torch_directml.device())
    module.empty_cache()  # before there is a tensor

    def megabytes():
        module.synchronize()
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        return psutil.Process().memory_info().rss / 2**20
"""


def measured(code, untiled=False):
    """The test device's memory is the process's."""
    done = run_python(code=MEASURED.format(untiled=untiled) + code)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


@pytest.mark.slow
def test_empty_cache_gives_pooled_buffers_back(counters):
    code = """
    for size in range(2**23, 2**23 + 8):
        torch.ones(size, device=device)
    before = megabytes()
    module.empty_cache()
    print(before - megabytes())
    """
    assert measured(code, untiled=True) > 0.95 * 8 * 32


@pytest.mark.slow
def test_photos_of_ever_new_sizes_level_off_in_one_batch_size(counters):
    code = """
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.SiLU(), torch.nn.MaxPool2d(2)).to(device)
    for i in range(900):
        if i == 600:  # the caches are full
            module.empty_cache()
            before = megabytes()
        photo = torch.zeros(3, 1200 - i, 100 + i // 4, dtype=torch.uint8)
        model(dml.preprocess(photo, 32, mode="linear-antialias", fit="center", device=device)[0]).cpu()
    module.empty_cache()
    print(megabytes() - before)
    """
    assert measured(code) < 2

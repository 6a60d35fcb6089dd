"""resample's work and memory follow the job, whatever its shape."""

import mmap
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from support import scratch_megabytes

import torch_dml_ops as dml
from torch_dml_ops._planning import tables
from torch_dml_ops._planning.filters import table_of
from torch_dml_ops._planning.sampling import COORDINATES, MODES, Axis, Rule

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@linux_only
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("shape", "size"), [((2**24,), [4]), ((4, 2**22), [2, 4]), ((2**22, 4), [4, 2])])
def test_only_the_cells_that_are_sampled_are_read(mode, shape, size):
    from resource import RUSAGE_SELF, getrusage

    def page_faults():
        untouched = mmap.mmap(-1, 2**26, mmap.MAP_PRIVATE)
        untouched.madvise(mmap.MADV_NOHUGEPAGE)
        x, before = torch.frombuffer(untouched, dtype=torch.float32).view(shape), getrusage(RUSAGE_SELF).ru_minflt
        assert not dml.resample(x, None, mode, size).any()
        return getrusage(RUSAGE_SELF).ru_minflt - before

    page_faults()
    assert page_faults() < 2**26 / mmap.PAGESIZE / 10


@linux_only
@pytest.mark.slow
def test_scratch_memory_is_small_for_deep_pixels():
    setup = "x = torch.ones(1, 1, 20000, 2048, dtype=torch.uint8).permute(0, 3, 1, 2)"
    modes = "nearest", "linear", "cubic", "area", "cubic-antialias"
    call = f"[dml.resample(x, None, mode, [1, 4]) for mode in {modes}]"
    assert scratch_megabytes(setup, call).peak < 32
    x = torch.ones(1, 1, 20000, 2048, dtype=torch.uint8).permute(0, 3, 1, 2)
    assert all(dml.resample(x, None, mode, [1, 4]).eq(1).all() for mode in modes)


def test_tables_are_kept_only_up_to_a_bound():
    def table(samples):
        return table_of(Axis(7, samples), Rule("linear", "half_pixel"), False, torch.float32)

    assert table(2**21) is not table(2**21)
    small = table(100)
    assert table(100) is small
    for samples in range(2**18, 2**18 + 5):  # 4 MB each
        table(samples)
    assert table(100) is not small


@pytest.mark.parametrize(
    ("mode", "cells", "samples"),
    [
        ("lanczos-antialias", 2**20, 100),
        ("cubic-antialias", 2**20, 1),
        ("linear-antialias", 2**21, 2**17),
        *[(mode, 1000, 2**20) for mode in MODES],
    ],
)
def test_making_a_table_takes_at_most_twice_its_size(mode, cells, samples):
    def with_peak(make):
        tracemalloc.start()
        try:
            return make(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    table, peak = with_peak(lambda: table_of.__wrapped__(Axis(cells, samples), Rule(mode, "half_pixel"), False, None))
    assert peak < 2.01 * table.nbytes
    adjoint, peak = with_peak(table.transposed)
    assert peak < 2 * max(table.nbytes, adjoint.nbytes)


@pytest.mark.parametrize("mode", MODES)
def test_a_table_does_not_depend_on_its_blocks(monkeypatch, mode):
    def made():
        axes = Axis(50, 3), Axis(50, 23), Axis(9, 40), Axis(9, 40, 2.0)
        forward = [table_of.__wrapped__(axis, Rule(mode, each), False, None) for axis in axes for each in COORDINATES]
        return [np.concatenate(table[1:]) for table in forward + [table.transposed() for table in forward]]

    whole = made()
    monkeypatch.setattr(tables, "_BLOCK", 7)
    torch.testing.assert_close(made(), whole, rtol=0, atol=1e-7)

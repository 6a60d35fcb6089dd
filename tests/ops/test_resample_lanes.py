"""The kernels in AVX-512's width, on a processor that need not have it. Only its two permutes are left out."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run_python

import torch_dml_ops as dml
from torch_dml_ops._cpu import core


@pytest.mark.slow
@pytest.mark.toolchain
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++")
@pytest.mark.skipif("avx2" not in core.instruction_sets(), reason="needs AVX2")
def test_sixteen_lanes(tmp_path):
    package = shutil.copytree(Path(dml.__file__).parent, tmp_path / "torch_dml_ops")
    library = package / "_cpu/kernels-avx2.so"
    other_kernels = library.rename(tmp_path / "other-kernels.so")
    flags = (
        "-std=c++20 -O1 -shared -fPIC -Wno-psabi -ffp-contract=off -fno-strict-aliasing -mavx2 -mf16c -DDML_WIDTH=16"
    )
    sources = [ROOT / "csrc/cpu/resample.cpp", "-Wl,--no-as-needed", other_kernels]
    subprocess.run(["g++", *flags.split(), *sources, "-o", library], check=True)
    tests = (
        ROOT / "tests/ops/test_resample.py",
        "-m",
        "not directml and not slow",
        "-k",
        "(generated or image_sizes or nan) and not portable",
    )
    variables = os.environ | {"TORCH_DML_OPS_ISA": "avx2"}
    done = run_python("-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests, cwd=tmp_path, env=variables)
    assert done.returncode == 0, done.stdout[-3000:]

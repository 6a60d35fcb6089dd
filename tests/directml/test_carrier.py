"""csrc/directml under AddressSanitizer and UBSan, on the test device."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, run_python

import torch_dml_ops as dml

FLAGS = "-std=c++20 -O1 -g1 -shared -fPIC -fno-exceptions -fno-rtti -fno-strict-aliasing"
FILES = ["directml/test_directml.py", "directml/test_repeats.py", "patch/test_programs.py"]
FILES += ["patch/test_mend_views.py", "patch/test_autocast.py"]
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.mark.slow
@pytest.mark.toolchain
def test_the_carrier_is_clean_under_sanitizers(counters, tmp_path):
    package = shutil.copytree(Path(dml.__file__).parent, tmp_path / "torch_dml_ops")
    library = package / "_directml/carrier-native.so"
    sources = (ROOT / "csrc/directml").glob("*.cpp")
    subprocess.run(["g++", *FLAGS.split(), *SANITIZERS.split(), *sources, "-o", library], check=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name=lib{each}.so"], text=True).strip()
        for each in ("asan", "stdc++")
    ]
    variables = {
        "LD_PRELOAD": " ".join(runtimes),
        # The last two are for DirectML and the driver, whose allocations pass through the sanitizer too.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        "PYTHONMALLOC": "malloc",  # so that the steps and constants that Python hands over have guards around them
    }
    code = f"""
        import pathlib, sys, pytest
        failed = pytest.main(sys.argv[1:])
        assert {str(library)!r} in pathlib.Path("/proc/self/maps").read_text()
        sys.exit(failed)
    """
    chosen = "-k", "not memory and not import_order and not ctrl_c", "-m", "directml and not slow"
    options = "-qxs", "-p", "no:cacheprovider", *chosen, *(ROOT / "tests" / name for name in FILES)
    done = run_python(*options, code=code, cwd=tmp_path, env=os.environ | variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]

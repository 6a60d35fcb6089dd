"""Compiles the native libraries with Zig's C++ compiler, which pip fetches: no other is needed.

They use neither Python's nor torch's ABI, so one wheel serves every version of both.
`bdist_wheel --plat-name` with a key of TARGETS cross-compiles.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

TARGETS = {
    "win_amd64": "x86_64-windows-gnu",
    "manylinux2014_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux2014_aarch64": "aarch64-linux-gnu.2.17",
}
# Contraction is off because coordinates must round as torch's do.
FLAGS = "-std=c++20 -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -ffp-contract=off -fno-strict-aliasing"
FLAGS += " -fasynchronous-unwind-tables"  # torch's exceptions pass through the guard
KERNELS = sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.cpp"))
CARRIER = sorted(path.as_posix() for path in Path("csrc/directml").glob("*.cpp"))
HEADERS = sorted(path.as_posix() for path in Path("csrc").rglob("*.h"))


def library(name: str, sources: list[str], cpu: str = "baseline") -> Extension:
    return Extension(f"torch_dml_ops.{name}", sources, depends=HEADERS, extra_compile_args=[f"-mcpu={cpu}"])


class BuildLibraries(build_ext):
    def finalize_options(self) -> None:
        self.set_undefined_options("bdist_wheel", ("plat_name", "plat_name"))
        self.platform = self.plat_name.replace("-", "_")
        self.plat_name = None  # setuptools would look for a cross compiler of its own
        if not self.platform.endswith(("x86_64", "amd64")):
            self.distribution.ext_modules = [e for e in self.distribution.ext_modules if "avx" not in e.name]
        super().finalize_options()

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + (".dll" if self.platform.startswith("win") else ".so")

    def zig(self, *args: str | Path, output: Path) -> Path:
        target = ["-target", TARGETS[self.platform]] if self.platform in TARGETS else []
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *target, "-O2", "-s", *args, "-o", output], check=True)
        return output

    def build_extensions(self) -> None:
        """All sources share one queue. The first link, for which Zig builds a C runtime, runs beside it."""
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:

            def start(ext: Extension, source: str) -> Future[Path]:
                output = Path(folder, f"{ext.name}.{Path(source).stem}.o")
                return pool.submit(self.zig, *FLAGS.split(), *ext.extra_compile_args, "-c", source, output=output)

            for ext, jobs in [(ext, [start(ext, source) for source in ext.sources]) for ext in self.extensions]:
                output, objects = Path(self.get_ext_fullpath(ext.name)), [job.result() for job in jobs]
                output.parent.mkdir(parents=True, exist_ok=True)
                # Linked for the baseline, or Zig would build that runtime again for each processor.
                shutil.copy(self.zig("-mcpu=baseline", "-shared", *objects, output=Path(folder, output.name)), output)

    def run(self) -> None:
        super().run()
        if self.platform not in TARGETS or self.platform == sysconfig.get_platform().replace("-", "_"):
            self.copy_extensions_to_source()  # Python started in a clone imports the clone, not the installed copy


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", self.plat_name.replace("-", "_").replace(".", "_")


setup(
    ext_modules=[
        library("_directml.carrier-native", CARRIER),
        library("_cpu.kernels-baseline", KERNELS),
        library("_cpu.kernels-avx2", KERNELS, "baseline+avx2+f16c+fma"),
        library("_cpu.kernels-avx512", KERNELS, "x86_64_v4"),
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForEveryPython},
)

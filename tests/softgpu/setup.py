#!/usr/bin/env python3
"""Build the software Direct3D 12 device in DIR and print the environment that selects it.

Usage: eval "$(setup.py DIR)"      Needs Debian, apt-get, g++ 10+, binutils and micromamba.
"""

import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Debian stable's vkd3d predates DXIL, and bookworm's headers lack DirectML.h.
PACKAGES = ["libvkd3d1", "libvkd3d-shader1", "libvkd3d-headers", "vkd3d-compiler", "directx-headers-dev/trixie"]
VULKAN = ["mesa-lavapipe", "libvulkan-loader"]
TOOLS = {"hlsl": "vkd3d-compiler -x hlsl -b dxbc-tpf -p cs_5_0", "dxbc": "vkd3d-dxbc"}
OLDEST_GLIBC = 36  # 2.36, Debian 12's


def run(*command: object, cwd: Path | None = None) -> str:
    if not shutil.which(str(command[0])):
        sys.exit(f"the test device needs {command[0]}")
    done = subprocess.run(list(map(str, command)), cwd=cwd, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def unpack_debian(root: Path) -> None:
    """Unpack PACKAGES under root, through a private apt state: nothing is installed."""
    apt = root / "apt"
    lists = apt / "lists"
    shutil.rmtree(apt, ignore_errors=True)  # with any older packages
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    mirror = run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    if not (found := re.search(r"^(?:bookworm|trixie) (\S+)", mirror, re.MULTILINE)):
        sys.exit("the test device needs Debian 12 or 13")
    uri = found[1]
    (apt / "debian.list").write_text(f"deb {uri} trixie main\ndeb {uri} sid main\n")
    settings = {"Etc::SourceList": apt / "debian.list", "Etc::SourceParts": lists, "State::Lists": lists, "Cache": apt}
    options = [f"-oDir::{name}={value}" for name, value in settings.items()]
    run("apt-get", *options, "-oAcquire::Languages=none", "update", "--error-on=any")
    run("apt-get", *options, "download", *PACKAGES, cwd=apt)
    for package in apt.glob("*.deb"):
        run("dpkg", "-x", package, root)


def relax_glibc(binary: Path) -> None:
    """Drop a binary's demand for symbol versions newer than OLDEST_GLIBC; compat.c supplies the rest."""
    data = bytearray(binary.read_bytes())
    symbols, needs = run("readelf", "-VW", binary).split("Version needs")
    needs_at = int(re.search(r"Offset: (0x\w+)", needs)[1], 16)
    newer = set()
    for offset, minor, index in re.findall(r"(0x\w+):\s+Name: GLIBC_2\.(\d+).*Version: (\d+)", needs):
        if int(minor) > OLDEST_GLIBC:
            data[needs_at + int(offset, 16) + 4] |= 2  # VER_FLG_WEAK
            newer.add(int(index))
    count, start = re.search(r"contains (\d+) entries:\s+Addr: \w+\s+Offset: (0x\w+)", symbols).groups()
    for at in range(int(start, 16), int(start, 16) + 2 * int(count), 2):
        if struct.unpack_from("<H", data, at)[0] in newer:
            struct.pack_into("<H", data, at, 1)  # any version
    binary.write_bytes(data)


def compile_libraries(root: Path) -> None:
    lib = root / "lib"
    includes = [f"-I{root}/usr/include/{name}" for name in ("", "wsl/stubs", "directx", "vkd3d")]
    cxx = ["g++", "-std=c++20", "-O1", "-g", "-shared", "-fPIC", "-Wl,--no-as-needed", f"-L{lib}", *includes]
    (root / "exports").write_text("VER_1 { global: D3D12*; softgpu_*; local: *; };")
    run("gcc", "-std=c11", "-shared", "-fPIC", HERE / "compat.c", "-o", lib / "libcompat.so")
    run(*cxx, HERE / "dxcore.cpp", "-Wl,-soname,libdxcore.so", "-o", lib / "libdxcore.so")
    run(
        *cxx,
        HERE / "d3d12.cpp",
        HERE / "dxil.cpp",
        "-lcompat",
        "-l:libvulkan.so.1",
        "-l:libvkd3d.so.1",
        "-l:libvkd3d-shader.so.1",
        f"-Wl,-soname,libd3d12.so,--version-script={root}/exports",
        "-o",
        lib / "libd3d12.so",
    )


def fetch(root: Path) -> None:
    lib = root / "lib"
    lib.mkdir(parents=True, exist_ok=True)
    unpack_debian(root)
    run("micromamba", "create", "-y", "-p", root / "vulkan", "-c", "conda-forge", *VULKAN)
    libraries = list((root / "usr/lib/x86_64-linux-gnu").glob("libvkd3d*.so.1"))
    for binary in [*libraries, *(root / "usr/bin").glob("vkd3d-*")]:
        relax_glibc(binary)
    for library in [*libraries, root / "vulkan/lib/libvulkan.so.1"]:
        (lib / library.name).unlink(missing_ok=True)
        (lib / library.name).symlink_to(library)
    for name, command in TOOLS.items():
        (root / name).write_text(
            f'#!/bin/sh\nLD_LIBRARY_PATH="{lib}" LD_PRELOAD=libcompat.so exec "{root}/usr/bin/"{command} "$@"\n'
        )
        (root / name).chmod(0o755)


def once(step: Callable[[Path], None], root: Path, sources: list[Path]) -> None:
    """Run a step unless it has run with these sources."""
    stamp, digest = root / f"{step.__name__}.done", sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        step(root)
        stamp.write_text(digest)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    target = Path(sys.argv[1]).resolve()
    script = Path(__file__)
    once(fetch, target, [script])
    once(compile_libraries, target, [script, *sorted(HERE.glob("*.[ch]*"))])
    print(f'export LD_LIBRARY_PATH="{target}/lib" SOFTGPU_HLSL="{target}/hlsl" VKD3D_DEBUG=err VKD3D_SHADER_DEBUG=err')
    print(f'export VK_DRIVER_FILES="{target}/vulkan/share/vulkan/icd.d/lvp_icd.x86_64.json"')

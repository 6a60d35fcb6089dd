"""Each struct that Python declares has the fields of the C++ one, by name, place and type."""

import ctypes
import os
import re
import subprocess
import uuid
from pathlib import Path

import pytest
from support import ROOT

from torch_dml_ops._cpu import core
from torch_dml_ops._directml.runtime import adapter, bridge, com, d3d12, descriptors, device, dispatch, layout

pytestmark = pytest.mark.toolchain
PRELUDE = """
#include <cstddef>
#include <type_traits>
template <class T> using Bare = std::remove_cvref_t<T>;
template <class Result, class Call> Call argument_of(Result (*)(const Call*));
"""


def layout_checks(cpp_type, declared):
    """C++ conditions that hold if `cpp_type` is the ctypes type `declared`."""
    yield f"sizeof({cpp_type}) == {ctypes.sizeof(declared)}"
    if issubclass(declared, ctypes.Array):
        yield from layout_checks(f"std::remove_extent_t<{cpp_type}>", declared._type_)
    elif issubclass(declared, ctypes.Structure):
        fields = dict(declared._fields_)
        for union in getattr(declared, "_anonymous_", ()):
            fields.update(fields.pop(union)._fields_)
        for field, kind in fields.items():
            yield f"offsetof({cpp_type}, {field}) == {getattr(declared, field).offset}"
            yield from layout_checks(f"Bare<decltype({cpp_type}::{field})>", kind)
    else:
        is_pointer = declared in (ctypes.c_void_p, ctypes.c_char_p) or issubclass(
            declared, (ctypes._Pointer, ctypes._CFuncPtr)
        )
        yield f"std::is_pointer_v<{cpp_type}> == {int(is_pointer)}"
        yield f"std::is_floating_point_v<{cpp_type}> == {int(declared in (ctypes.c_float, ctypes.c_double))}"


def compiler_errors(headers, checks):
    source = [PRELUDE, *(f'#include "{header}"' for header in headers)]
    source += [f'static_assert({check}, "{check}");' for check in checks]
    done = subprocess.run(
        ["g++", "-std=c++20", "-w", "-fsyntax-only", "-xc++", "-"],
        input="\n".join(source),
        capture_output=True,
        text=True,
    )
    return done.stderr


def call_errors(name, declared):
    (source,) = [path for path in (ROOT / "csrc/cpu").glob("*.cpp") if f"dml_{name}(" in path.read_text()]
    return compiler_errors([source], layout_checks(f"decltype(argument_of(dml_{name}))", declared))


@pytest.mark.parametrize("name", core.CALLS)
def test_cpu_call(name):
    assert not call_errors(name, core.CALLS[name])


def test_every_cpu_entry_point_is_declared():
    sources = "".join(path.read_text() for path in (ROOT / "csrc/cpu").glob("*.cpp"))
    assert set(re.findall(r"EXPORT \w+ dml_(\w+)", sources)) == set(core.CALLS)


def test_dtype_numbers():
    names = {str(dtype)[6:].title().replace("Bf", "BF"): number for dtype, number in core.DTYPES.items()}
    assert not compiler_errors([ROOT / "csrc/cpu/vector.h"], [f"k{name} == {n}" for name, n in names.items()])


def test_a_misspelt_field_raises():
    with pytest.raises(AttributeError, match="inptu"):
        core.CALLS["roi_pool"](inptu=0)


CARRIER = ROOT / "csrc/directml/carrier.cpp"


@pytest.mark.parametrize("declared", [bridge.Step, bridge.State], ids=lambda each: each.__name__)
def test_carrier(declared):
    sizes = f"kBuffers == {device.BUFFERS}", f"kConstants == {device.CONSTANTS}"
    sizes += (f"kMostArguments == {dispatch.MOST_ARGUMENTS}",)
    assert not compiler_errors([CARRIER], [*layout_checks(declared.__name__, declared), *sizes])


@pytest.mark.parametrize("declared", [layout.Torch, dispatch.Kernel, dispatch.Guard], ids=lambda each: each.__name__)
def test_guard(declared):
    assert not compiler_errors([ROOT / "csrc/directml/guard.cpp"], layout_checks(declared.__name__, declared))


@pytest.mark.parametrize(("file", "declared"), [("autocast", dispatch.Autocast), ("repeat", dispatch.Repeater)])
def test_other_native_kernels(file, declared):
    assert not compiler_errors([ROOT / f"csrc/directml/{file}.cpp"], layout_checks(declared.__name__, declared))


def test_against_microsofts_headers(counters, tmp_path):
    """Python's and the carrier's structs, constants, vtable slots and interface IDs."""
    carrier = "".join(CARRIER.with_name(name).read_text() for name in ("carrier.h", "carrier.cpp", "layout.h"))
    checks, slots = [], dict(com.SLOTS)
    for name, value in (vars(descriptors) | vars(d3d12)).items():
        if name.startswith(("DML_", "D3D")):
            checks.append(f"{name} == {value}")
        elif isinstance(value, type) and value.__name__.startswith(("DML_", "D3D")):
            checks += layout_checks(value.__name__, value)
            checks += [f"DML_OPERATOR_{value.name} == {value.operator_type}"] if hasattr(value, "name") else []
    for name, body in re.findall(r"struct (D\w+_\w+) {(.*?)};", carrier, re.DOTALL):
        checks.append(f"sizeof({name}) == sizeof(ours::{name})")
        checks += [f"offsetof({name}, {f}) == offsetof(ours::{name}, {f})" for f in re.findall(r"(\w+)[,;\[]", body)]
    checks += [f"{name} == {value}" for name, value in re.findall(r"\b(D\w+_\w+) = (\d+)", carrier)]
    for interface, body in re.findall(r"enum class (I\w+) {(.*?)}", carrier, re.DOTALL):
        slots |= {f"{interface}::{method}": slot for method, slot in re.findall(r"(\w+) = (\d+)", body)}
    slots.pop("IUnknown::QueryInterface")  # overloaded, and first in every vtable
    checks += [f"slot_of(&{method}) == {slot}" for method, slot in slots.items()]
    checks += [f"is_id<{name}>({{{', '.join(map(str, iid))}}})" for name, iid in com.IIDS.items()]
    assert len(checks) > 400

    headers = ["cstdio", "array", "wsl/winadapter.h", "directx/d3d12.h", "directx/DirectML.h", "dxguids/dxguids.h"]
    include = Path(os.environ["SOFTGPU_HLSL"]).parent / "usr/include"
    identifiers = re.findall(r'DML_DECLARE_INTERFACE\("(.*?)"\) (\w+)', (include / "directx/DirectML.h").read_text())
    lines = [PRELUDE, *(f"#include <{header}>" for header in headers), f'namespace ours {{\n#include "{CARRIER}"\n}}']
    lines += [
        "long slot_of(auto method) { return (*(long*)&method - 1) / 8; }",  # the Itanium ABI's pointer to a virtual
        "template <class T> bool is_id(std::array<int, 16> id) { auto real = uuidof<T>();",
        "  return std::equal(id.begin(), id.end(), (unsigned char*)&real); }",
        "int main() {",
        *(f'if (!({check})) puts("{check}");' for check in checks if not check.startswith("is_id<IDML")),
        "}",
    ]
    folders = [f"-I{include / each}" for each in ("", "wsl/stubs", "directx")]
    command = [
        "g++",
        "-std=c++20",
        "-w",
        "-xc++",
        "-",
        "-ffunction-sections",
        "-Wl,--gc-sections",
        "-o",
        tmp_path / "check",
        *folders,
    ]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    assert subprocess.check_output(tmp_path / "check", text=True) == ""
    in_header = {name: uuid.UUID(text).bytes_le for text, name in identifiers}
    assert all(in_header[name] == iid for name, iid in com.IIDS.items() if name.startswith("IDML"))


def test_the_shaders_constants():
    common = (ROOT / "csrc/shaders/common.hlsli").read_text()
    assert f"#define LANES {adapter.LANES}\n" in common
    assert f"({adapter._GROUPS_PER_ROW} * LANES)" in common

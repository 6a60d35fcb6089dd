"""Each struct that Python declares has the fields of the C++ one, by name, place and type."""

import ctypes
import re
import subprocess

import pytest
from support import ROOT

from torch_dml_ops._cpu import core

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
        for field, kind in declared._fields_:
            yield f"offsetof({cpp_type}, {field}) == {getattr(declared, field).offset}"
            yield from layout_checks(f"Bare<decltype({cpp_type}::{field})>", kind)
    else:
        is_pointer = declared in (ctypes.c_void_p, ctypes.c_char_p) or issubclass(declared, ctypes._Pointer)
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

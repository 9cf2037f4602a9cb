"""An instruction set goes with any system of its architecture."""

import pytest

import strop
from strop.simd import llvm
from strop.simd.targets import TARGETS

MAGIC = {"elf": (b"\x7fELF",), "coff": (b"\x64\x86", b"\x64\xaa"), "macho": (b"\xcf\xfa\xed\xfe",)}


@pytest.mark.parametrize(
    ("name", "triple", "system", "format"),
    [
        ("avx2", "x86_64-linux-gnu", "linux", "elf"),
        ("avx2", "x86_64-windows-msvc", "windows", "coff"),
        ("avx2", "x86_64-w64-mingw32", "windows", "coff"),
        ("avx2", "x86_64-pc-windows-msvc-elf", "windows", "elf"),
        ("sse41", "x86_64-macos", "macos", "macho"),
        ("neon", "aarch64-linux-android24", "android", "elf"),
        ("neon", "aarch64-none-elf", "none", "elf"),
        ("neondot", "arm64-apple-darwin23.1.0", "macos", "macho"),
        ("neondot", "arm64-apple-ios15.0", "ios", "macho"),
        ("neondot", "aarch64-pc-windows-msvc", "windows", "coff"),
    ],
)
def test_a_target_takes_the_format_of_its_system(name, triple, system, format):
    target = TARGETS[name].on(triple)
    assert (target.system, target.object_format) == (system, format)
    assert llvm.compile_object("define void @f() { ret void }", target).startswith(MAGIC[format])


def test_another_architecture_is_refused():
    with pytest.raises(strop.InputError, match="neon is for aarch64"):
        TARGETS["neon"].on("x86_64-linux-gnu")

"""Which instructions and which system an export is for, and the kinds of file that each system has."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from strop.errors import InputError
from strop.simd import llvm
from strop.simd.target import Target
from strop.simd.targets import find_target
from strop.simd.targets.cpus import cpu_target
from strop.simd.triple import architecture, system

OBJECTS, STATIC, SHARED = (".o", ".obj"), (".a", ".lib"), (".so", ".dll", ".dylib")
SUFFIXES = {
    "elf": (".o", ".a", ".so"),
    "coff": (".obj", ".lib", ".dll", ".o", ".a"),
    "macho": (".o", ".a", ".dylib"),
    "wasm": (".o", ".a", ".wasm"),
}
# The rest of a triple, for the systems that a host or a file's name can stand for.
USUAL = {"linux": "unknown-linux-gnu", "windows": "pc-windows-msvc", "macos": "apple-macos11.0"}
IMPLIED = {".so": "linux", ".obj": "windows", ".lib": "windows", ".dll": "windows", ".dylib": "macos"}
# llvmlite cannot list a CPU's features, but they show in the instructions that it gets for this function.
TRIAL = """
define void @f(ptr %p, <16 x i8> %a, <16 x i8> %b, <64 x i8> %bytes, <4 x float> %x) {
  %signed = sext <16 x i8> %a to <16 x i32>
  %unsigned = zext <16 x i8> %b to <16 x i32>
  %squares = mul <16 x i32> %signed, %signed
  %mixed = mul <16 x i32> %signed, %unsigned
  %first = call i32 @llvm.vector.reduce.add(<16 x i32> %squares)
  %second = call i32 @llvm.vector.reduce.add(<16 x i32> %mixed)
  %twice = add <64 x i8> %bytes, %bytes
  %floor = call <4 x float> @llvm.floor(<4 x float> %x)
  store volatile i32 %first, ptr %p
  store volatile i32 %second, ptr %p
  store volatile <64 x i8> %twice, ptr %p
  store volatile <4 x float> %floor, ptr %p
  ret void
}"""
SIGNS = {
    "x86_64": {
        "avx512vnni": r"(?s)(?=.*vpdpbusd).*vpaddb\s+%zmm",
        "avx512f": r"vpaddb\s+%zmm",
        "avxvnni": "vpdpbusd",
        "avx2": r"vpaddb\s+%ymm",
        "avx": "vroundps",
        "sse41": "roundps",
        "sse2": "paddb",
    },
    "aarch64": {"neoni8mm": "usdot", "neondot": "sdot", "neon": "frintm"},
}


def choose_target(path: Path, name: str | None, triple: str | None, cpu: str | None) -> Target:
    if cpu and not triple:
        raise InputError("a CPU needs a triple, as in --triple thumbv7em-none-eabi --cpu cortex-m4")
    usual = "wasmsimd" if path.suffix == ".wasm" else "host"
    target = _for_triple(name, triple, cpu or "") if triple else _for_file(find_target(name or usual), path)
    if path.suffix not in (allowed := SUFFIXES[target.object_format]):
        raise InputError(f"{path}: for {target.triple}, the output's name must end in {', '.join(allowed)}")
    return target


def _for_triple(name: str | None, triple: str, cpu: str) -> Target:
    own = cpu_target(triple, cpu, vectors=name != "scalar")
    if name is None or name == "scalar":
        return own if name or own.features or own.architecture not in SIGNS else _best_for(own)
    if "+" in cpu:
        raise InputError(f"the target {name} has features of its own, so the CPU {cpu!r} cannot add any")
    target = find_target(name).on(triple)
    return replace(target, tuning=cpu or target.tuning)


def _best_for(plain: Target) -> Target:
    assembly = llvm.compile_assembly(TRIAL, plain)
    best = next((name for name, sign in SIGNS[plain.architecture].items() if re.search(sign, assembly)), None)
    return replace(find_target(best).on(plain.triple), tuning=plain.cpu) if best else plain


def _for_file(target: Target, path: Path) -> Target:
    """The target on the system that the file's name implies; else on this one, or on Linux if the CPU differs."""
    if target.architecture not in SIGNS or target.needs_helpers:
        return target
    here = llvm.host_triple()
    chosen = IMPLIED.get(path.suffix, system(here) if architecture(here) == target.architecture else "linux")
    return target.on(f"{target.architecture}-{USUAL.get(chosen, USUAL['linux'])}")

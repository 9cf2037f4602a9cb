"""Which instructions and which system an export is for, and the kinds of file that each system has."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from strop.errors import InputError
from strop.simd import llvm
from strop.simd.target import Target
from strop.simd.targets import TARGETS, find_target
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
BASELINES = {"x86_64": "sse2", "aarch64": "neon"}  # what every CPU of an architecture has


def choose_target(path: Path, name: str | None, triple: str | None, cpu: str | None) -> Target:
    if cpu and not triple:
        raise InputError("a CPU needs a triple, as in --triple thumbv7em-none-eabi --cpu cortex-m4")
    target = _for_triple(name, triple, cpu or "") if triple else _for_file(find_target(name or "host"), path)
    if path.suffix not in (allowed := SUFFIXES[target.object_format]):
        raise InputError(f"{path}: for {target.triple}, the output's name must end in {', '.join(allowed)}")
    return target


def _for_triple(name: str | None, triple: str, cpu: str) -> Target:
    plain = find_target(f"{triple}:{cpu}")  # which also finds that LLVM knows them
    if name == "scalar":
        from strop.simd.targets.cpus import cpu_target

        return cpu_target(triple, cpu, vectors=False)
    if name is None and (plain.features or plain.architecture not in BASELINES):
        return plain
    if plain.features and "+" in cpu:
        raise InputError(f"the target {name} has features of its own, so the CPU {cpu!r} cannot add any")
    target = (find_target(name) if name else TARGETS[BASELINES[plain.architecture]]).on(triple)
    return replace(target, tuning=cpu or target.tuning)


def _for_file(target: Target, path: Path) -> Target:
    """The system that the file's name implies; else this one, for this architecture, and Linux for others."""
    if target.architecture not in BASELINES or target.needs_helpers:
        return target
    here = llvm.host_triple()
    chosen = IMPLIED.get(path.suffix, system(here) if architecture(here) == target.architecture else "linux")
    return target.on(f"{target.architecture}-{USUAL.get(chosen, USUAL['linux'])}")

"""This machine's CPU. Code for it is what Linux would run, on every system; only calls to and from C differ."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any

from strop import system
from strop.simd import cpuid, llvm, triple

# Tiles and bands gain nothing outside these sizes, and a virtual machine may report anything.
CACHE_RANGES = {1: (16 << 10, 128 << 10), 2: (256 << 10, 2 << 20)}
ARCHITECTURES = {"x86_64": "x86_64", "AMD64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64", "ARM64": "aarch64"}
SYSTEMS = {"linux": "unknown-linux-gnu", "darwin": "apple-darwin", "win32": "pc-windows-msvc"}


@functools.cache
def process_triple() -> str:
    """The triple of this Python. Only on a rare machine is LLVM asked, which a load from the cache must not need."""
    if sys.platform == "win32":  # the system names the machine, whose architecture may not be Python's
        machine = sys.version.rpartition("(")[2].partition(")")[0]
    else:
        machine = os.uname().machine
    if machine in ARCHITECTURES and sys.platform in SYSTEMS and sys.maxsize > 1 << 32:
        return f"{ARCHITECTURES[machine]}-{SYSTEMS[sys.platform]}"
    return llvm.host_triple()


def architecture() -> str:
    return triple.architecture(process_triple())


def code_triple() -> str:
    own = process_triple()
    return own if triple.system(own) == "linux" else f"{architecture()}-unknown-linux-gnu"


def c_convention() -> str:
    """LLVM's name for the way that C passes integers and pointers here."""
    return "win64cc" if (architecture(), triple.system(process_triple())) == ("x86_64", "windows") else "ccc"


@functools.cache
def features() -> frozenset[str]:
    """The CPU's extensions that targets ask for, in LLVM's names."""
    if architecture() == "aarch64":
        return frozenset({"neon", *system.arm_features()})
    if architecture() == "x86_64":
        with contextlib.suppress(OSError):  # a process that may make no executable memory can still export
            return frozenset(cpuid.features())
    return frozenset(llvm.host_features())


@functools.cache
def is_amd() -> bool:
    with contextlib.suppress(OSError):
        return architecture() == "x86_64" and cpuid.vendor() == "AuthenticAMD"
    return False


@functools.cache
def caches() -> dict[str, Any]:
    """A core's share of the first two levels, where the system tells, as fields of a `Target`."""
    sizes = system.cache_sizes()
    return {f"l{n}_bytes": min(max(sizes[n], low), high) for n, (low, high) in CACHE_RANGES.items() if n in sizes}


@functools.cache
def host_key() -> tuple[Any, ...]:
    """What tells this CPU's code from another's."""
    return code_triple(), is_amd(), repr(caches()), *sorted(features())

"""This machine's CPU. Code for it is what Linux would run, on every system; only calls to and from C differ."""

from __future__ import annotations

import functools
from typing import Any

from strop import system
from strop.simd import llvm, triple

# Tiles and bands gain nothing outside these sizes, and a virtual machine may report anything.
CACHE_RANGES = {1: (16 << 10, 128 << 10), 2: (256 << 10, 2 << 20)}


def architecture() -> str:
    return triple.architecture(llvm.host_triple())


def code_triple() -> str:
    own = llvm.host_triple()
    return own if triple.system(own) == "linux" else f"{architecture()}-unknown-linux-gnu"


def c_convention() -> str:
    """LLVM's name for the way that C passes integers and pointers here."""
    return "win64cc" if (architecture(), triple.system(llvm.host_triple())) == ("x86_64", "windows") else "ccc"


@functools.cache
def features() -> frozenset[str]:
    """In LLVM's names. On Arm, LLVM finds few of them or none."""
    return frozenset({"neon", *system.arm_features()} if architecture() == "aarch64" else llvm.host_features())


@functools.cache
def caches() -> dict[str, Any]:
    """A core's share of the first two levels, where the system tells, as fields of a `Target`."""
    sizes = system.cache_sizes()
    return {f"l{n}_bytes": min(max(sizes[n], low), high) for n, (low, high) in CACHE_RANGES.items() if n in sizes}


@functools.cache
def host_key() -> tuple[str, ...]:
    """What tells this CPU's code from another's."""
    return code_triple(), llvm.host_cpu(), repr(caches()), *sorted(features())

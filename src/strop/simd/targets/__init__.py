"""The instruction sets, by name, and the choice of one for this CPU."""

from __future__ import annotations

import functools
import itertools

from strop.errors import InputError
from strop.simd import llvm
from strop.simd.target import Target
from strop.simd.targets import arm, riscv, wasm, x86
from strop.simd.triple import architecture

# Within an architecture, the fastest comes first.
TARGETS: dict[str, Target] = {target.name: target for family in (x86, arm, riscv, wasm) for target in family.TARGETS}


@functools.cache
def find_target(name: str) -> Target:
    """The target called `name`; "host" is the best one that this CPU has, and "TRIPLE:CPU" is scalar code for any."""
    if ":" in name:
        from strop.simd.targets.scalar import scalar_target

        return scalar_target(*name.split(":", 1))
    if name == "scalar":
        return Target("scalar", llvm.host_triple(), "generic")
    if name == "host":
        portable = Target("portable", llvm.host_triple(), "generic", vector_bytes=16)
        name = next((target.name for target in TARGETS.values() if runs_here(target)), "")
        return x86.for_cpu(find_target(name), llvm.host_cpu()) if name else portable
    if name not in TARGETS:
        families = itertools.groupby(TARGETS, lambda each: TARGETS[each].architecture)
        known = "; ".join(f"{', '.join(names)} ({family})" for family, names in families)
        raise InputError(f"unknown target {name!r}; choose from host, scalar; {known}; or TRIPLE:CPU")
    return TARGETS[name].on(llvm.host_triple()) if runs_here(TARGETS[name]) else TARGETS[name]


def runs_here(target: Target) -> bool:
    if target.needs_helpers or target.architecture != architecture(llvm.host_triple()):
        return False
    return target.cpu_features <= llvm.host_features()

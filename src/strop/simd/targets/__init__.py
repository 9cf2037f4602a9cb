"""The instruction sets, by name, and the choice of one for this CPU."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import replace

from strop.errors import InputError
from strop.simd import llvm
from strop.simd.target import Target
from strop.simd.targets import arm, riscv, wasm, x86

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
        families = itertools.groupby(TARGETS, lambda each: architecture(TARGETS[each].triple))
        known = "; ".join(f"{', '.join(names)} ({family})" for family, names in families)
        raise InputError(f"unknown target {name!r}; choose from host, scalar; {known}; or TRIPLE:CPU")
    return replace(TARGETS[name], triple=llvm.host_triple()) if runs_here(TARGETS[name]) else TARGETS[name]


def runs_here(target: Target) -> bool:
    if ":" in target.name:
        return False
    needed = {feature[1:] for feature in target.features.split(",") if feature[:1] == "+"}
    return architecture(target.triple) == architecture(llvm.host_triple()) and needed <= llvm.host_features()


def architecture(triple: str) -> str:
    """The family of a triple, without its version."""
    return re.sub(r"^(arm|thumb)v.*", r"\1", triple.split("-")[0].replace("arm64", "aarch64"))

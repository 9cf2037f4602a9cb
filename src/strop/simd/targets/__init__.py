"""The instruction sets, by name, and the choice of one for this CPU."""

from __future__ import annotations

import functools
from dataclasses import replace

from strop.errors import InputError
from strop.simd import llvm
from strop.simd.target import Target
from strop.simd.targets import x86

# Within an architecture, the fastest comes first.
TARGETS: dict[str, Target] = {target.name: target for target in x86.TARGETS}


@functools.cache
def find_target(name: str) -> Target:
    """The target called `name`; "host" is the best one that this CPU has."""
    if name == "scalar":
        return Target("scalar", llvm.host_triple(), "generic")
    if name == "host":
        portable = Target("portable", llvm.host_triple(), "generic", vector_bytes=16)
        name = next((target.name for target in TARGETS.values() if runs_here(target)), "")
        return find_target(name) if name else portable
    if name not in TARGETS:
        raise InputError(f"unknown target {name!r}; choose from host, scalar, {', '.join(TARGETS)}")
    return replace(TARGETS[name], triple=llvm.host_triple()) if runs_here(TARGETS[name]) else TARGETS[name]


def runs_here(target: Target) -> bool:
    needed = {feature[1:] for feature in target.features.split(",") if feature[:1] == "+"}
    return _architecture(target.triple) == _architecture(llvm.host_triple()) and needed <= llvm.host_features()


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")

"""The instruction sets, by name, and the choice of one for this CPU."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from strop.errors import InputError
from strop.simd import host
from strop.simd.target import Target
from strop.simd.targets import arm, arm32, cortex_m, riscv, wasm, x86

# Within an architecture, the fastest comes first.
FAMILIES = (x86, arm, arm32, riscv, wasm)
TARGETS: dict[str, Target] = {target.name: target for family in FAMILIES for target in family.TARGETS}


@functools.cache
def find_target(name: str) -> Target:
    """The target called `name`; "host" is the best one that this CPU has, and "TRIPLE:CPU" is any that LLVM knows."""
    if ":" in name:
        from strop.simd.targets.cpus import cpu_target

        return cpu_target(*name.split(":", 1))
    if name == "scalar":
        return _plain("scalar")
    if name == "host":
        best = next((find_target(target.name) for target in TARGETS.values() if runs_here(target)), None)
        return replace(x86.for_cpu(best, host.is_amd()) if best else _plain("portable", 16), **host.caches())
    if name not in TARGETS:
        families = itertools.groupby(TARGETS, lambda each: TARGETS[each].architecture)
        known = "; ".join(f"{', '.join(names)} ({family})" for family, names in families)
        raise InputError(f"unknown target {name!r}; choose from host, scalar; {known}; or TRIPLE:CPU")
    return TARGETS[name]


def product_names() -> list[str]:
    """The names of all targets' multiply-accumulates, and of the plain ones that any target falls back on."""
    listed = [product.name for target in TARGETS.values() for product in target.products]
    listed.append(cortex_m.DOT.name)  # Cortex-M targets are made on demand, from their CPUs
    plain = ["float16", "float64", *[f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]]
    return sorted({*listed, *plain})


def runs_here(target: Target) -> bool:
    if target.needs_helpers or target.architecture != host.architecture():
        return False
    return target.cpu_features <= host.features()


def _plain(name: str, vector_bytes: int = 0) -> Target:
    """A target for this architecture, with nothing but the portable defaults."""
    features = "+reserve-x18" if host.architecture() == "aarch64" else ""
    return Target(name, host.code_triple(), "generic", features, vector_bytes, keeps_weights_small=not vector_bytes)

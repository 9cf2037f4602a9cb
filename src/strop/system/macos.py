"""macOS's account of the processor."""

from __future__ import annotations

import ctypes
import os

from strop.system.posix import libc

ARM_FEATURES = {"dotprod": "FEAT_DotProd", "fullfp16": "FEAT_FP16", "i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}


def usable_cores() -> int:
    """The number of cores. All are usable, since macOS has no affinity masks."""
    return os.cpu_count() or 1


def arm_features() -> set[str]:
    return {name for name, key in ARM_FEATURES.items() if _sysctl(f"hw.optional.arm.{key}")}


def cache_sizes() -> dict[int, int]:
    """A performance core's shares. Only Apple's own processors, and later systems, have levels of performance."""
    first = _sysctl("hw.perflevel0.l1dcachesize") or _sysctl("hw.l1dcachesize")
    second = _sysctl("hw.perflevel0.l2cachesize") // max(_sysctl("hw.perflevel0.cpusperl2"), 1)
    return {level: size for level, size in {1: first, 2: second or _sysctl("hw.l2cachesize")}.items() if size}


def boot_id() -> str:
    """Empty, since no name for this boot is read here."""
    return ""


def watch_writes(descriptor: int) -> bool:
    """False: a write through a mapping moves a file's times only when it reaches the disk."""
    return False


def _sysctl(name: str) -> int:
    """A number of four or eight bytes, or 0 if the system does not know the name."""
    value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    libc.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value

"""Linux's account of the processor, of the part of it that this process may use, and of changes to files."""

from __future__ import annotations

import ctypes
import errno
import functools
import math
import os
from pathlib import Path

from strop.system.posix import libc

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
CPUS = Path("/sys/devices/system/cpu")
HWCAP, HWCAP2 = 16, 26
ARM_FEATURES = {"dotprod": (HWCAP, 20), "fullfp16": (HWCAP, 10), "i8mm": (HWCAP2, 13), "bf16": (HWCAP2, 14)}
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
IN_MEMORY = (0x01021994, 0x858458F6, 0x958458F6)  # the magic numbers of tmpfs, ramfs and hugetlbfs


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under a cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(min([cores, *map(_quota, _cpu_groups())])), 1)


def arm_features() -> set[str]:
    """The extensions of AArch64 that the CPU has, in LLVM's names."""
    read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", libc))
    return {name for name, (word, bit) in ARM_FEATURES.items() if read(word) >> bit & 1}


def cache_sizes() -> dict[int, int]:
    """By level, the first core's share of each data cache that the system describes, in bytes."""
    sizes, threads_in_core = {}, _count(CPUS / "cpu0/topology/thread_siblings")
    for cache in CPUS.glob("cpu0/cache/index*"):
        level, kind, size = (_read(cache / name).strip() for name in ("level", "type", "size"))
        if kind != "Instruction" and level.isdigit() and size.removesuffix("K").isdigit():
            cores = max(_count(cache / "shared_cpu_map") // threads_in_core, 1)
            sizes[int(level)] = (int(size.removesuffix("K")) << 10) // cores
    return sizes


@functools.cache
def boot_id() -> str:
    """A text that changes when the system restarts, and so may have lost what it had not written to disk."""
    return _read(BOOT_ID)


def watch_writes(descriptor: int) -> bool:
    """Have every later write to an open file move its times. The result says whether that could be done.

    A write through a mapping moves them only if its page was clean. So the pages are written back, which a file system
    in memory never does.
    """
    description = (ctypes.c_ulong * 32)()
    if libc.fstatfs(descriptor, description) or description[0] & 0xFFFFFFFF in IN_MEMORY:
        return False
    try:
        os.fdatasync(descriptor)
    except OSError as error:
        return error.errno in (errno.EINVAL, errno.EROFS)  # a file system that cannot be written has no such call
    return True


def _count(mask: Path) -> int:
    return max(int("0" + _read(mask).strip().replace(",", ""), 16).bit_count(), 1)


def _cpu_groups() -> list[Path]:
    """This process's CPU control group and those above it, in either version of the hierarchy."""
    groups = []
    for _, controllers, path in (line.split(":", 2) for line in _read(MEMBERSHIP).splitlines()):
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups += [CGROUPS / controllers / each for each in (own, *own.parents)]
    return groups


def _quota(group: Path) -> float:
    text = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
    fields = text.split()
    return int(fields[0]) / int(fields[1]) if len(fields) == 2 and fields[0].isdigit() else math.inf


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""

"""All that is particular to Linux: the cores that this process may use, private files, guard pages and fork."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under a cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(min([cores, *map(_quota, _cpu_groups())])), 1)


def is_private(status: os.stat_result) -> bool:
    """Whether this user alone can have written the file or folder."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def user_tag() -> str:
    return str(os.geteuid()) if hasattr(os, "geteuid") else "user"


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def run_forked(function: Callable[[], object]) -> int | None:
    """Call `function` in a child that may crash, and give its exit status."""
    import multiprocessing

    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def forbid_access(address: int, size: int) -> None:
    """Make these pages fault when they are touched."""
    import ctypes

    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), 0):
        raise OSError("the system refused a guard page")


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

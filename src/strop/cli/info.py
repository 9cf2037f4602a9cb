"""`strop info`."""

from __future__ import annotations

import platform
import sys
import sysconfig
import textwrap
from typing import Any

from strop.cli import console
from strop.cli import options as o
from strop.errors import StropError


def info(as_json: o.Json = False) -> None:
    """Show versions, target, CPU and cache, for bug reports."""
    facts = _facts()
    if as_json:
        console.say_json(facts)
        return
    texts = facts | {
        "versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        "gil": "on" if facts["gil"] else "off",
        "features": " ".join(facts["features"]),
        "caches": ", ".join(f"{level} {size >> 10} KiB" for level, size in facts["caches"].items()) or "unknown",
    }
    for name, text in texts.items():
        lines = textwrap.wrap(text, 100) if name == "features" else [text]
        console.say(*(f"{name if i == 0 else '':14}{line}" for i, line in enumerate(lines)))


def _facts() -> dict[str, Any]:
    import numpy as np

    import strop
    from strop import system
    from strop.simd import host, llvm
    from strop.simd.targets import find_target
    from strop.storage import cache

    versions = {
        "strop": strop.__version__,
        "python": platform.python_version() + ("t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""),
        "numpy": np.__version__,
    }
    try:
        llvm_version, cpu = llvm.binding().llvm_version_info, llvm.host_cpu()
        versions |= {"llvmlite": sys.modules["llvmlite"].__version__, "llvm": ".".join(map(str, llvm_version))}
    except StropError:
        versions["llvmlite"], cpu = "not installed", "unknown"
    return {
        "versions": versions,
        "system": platform.platform(),
        "gil": getattr(sys, "_is_gil_enabled", lambda: True)(),
        "target": find_target("host").name,
        "calls": _calls(),
        "cpu": cpu,
        "features": sorted(host.features()),
        "cores": system.usable_cores(),
        "caches": {f"L{level}": size for level, size in sorted(system.cache_sizes().items())},
        "cache_folder": str(cache.root()),
        "cache_writes": _cache_writes(),
    }


def _cache_writes() -> str:
    from strop.storage import cache

    try:
        cache.writable_folder()
    except OSError as error:
        return f"no: {console.explain(error)}"
    return "yes"


def _calls() -> str:
    """How Python enters generated code here, or why it cannot."""
    from strop.devices.native import bridge, builtin

    try:
        bridge.bridge()
    except StropError as error:
        return f"none: {error}"
    return "builtin" if builtin.layouts_hold() else "ctypes"

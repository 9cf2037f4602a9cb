"""Whether custom devices take part in a load."""

from __future__ import annotations

import functools
import glob
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from strop.devices import ENTRY_POINTS
from strop.ir import Graph


def placement(devices: Iterable[Any] | None, pin: Mapping[str, str] | None) -> Callable[[Graph], Graph] | None:
    if devices is None and not pin and "strop.devices.registry" not in sys.modules and not _has_plugins():
        return None
    from strop.devices import registry

    found = registry.available(devices)
    return functools.partial(registry.place, devices=found, pins=pin) if found or pin else None


@functools.cache
def _has_plugins() -> bool:
    """Whether an installed package may offer a device. Asking `importlib.metadata` would double a cached load."""
    pattern = "*-info/entry_points.txt"  # unlike `Path.glob`, this passes over folders that the user may not read
    files = (Path(folder, name) for folder in sys.path for name in glob.glob(pattern, root_dir=folder))
    return any(f"[{ENTRY_POINTS}]".encode() in file.read_bytes() for file in files)

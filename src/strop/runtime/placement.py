"""Whether custom devices take part in a load."""

from __future__ import annotations

import functools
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
    files = (file for folder in sys.path for file in Path(folder).glob("*-info/entry_points.txt"))
    return any(f"[{ENTRY_POINTS}]".encode() in file.read_bytes() for file in files)

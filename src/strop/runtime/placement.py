"""Whether custom devices take part in a load."""

from __future__ import annotations

import functools
import glob
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.devices import ENTRY_POINTS
from strop.ir import Graph


@dataclass
class Placement:
    """Hands the regions of a graph to custom devices."""

    devices: list[Any]
    pins: dict[str, str]

    def __call__(self, graph: Graph) -> Graph:
        from strop.devices import registry

        return registry.place(graph, self.devices, self.pins)


def placement(devices: Iterable[Any] | None, pin: Mapping[str, str] | None) -> Placement | None:
    if devices is None and not pin and "strop.devices.registry" not in sys.modules and not _has_plugins():
        return None
    from strop.devices import registry

    found = registry.available(devices)
    return Placement(found, dict(pin or {})) if found or pin else None


@functools.cache
def _has_plugins() -> bool:
    """Whether an installed package may offer a device. Asking `importlib.metadata` would double a cached load."""
    pattern = "*-info/entry_points.txt"  # unlike `Path.glob`, this passes over folders that the user may not read
    files = (Path(folder, name) for folder in sys.path for name in glob.glob(pattern, root_dir=folder))
    return any(f"[{ENTRY_POINTS}]".encode() in file.read_bytes() for file in files)

"""What runs a region of a graph, behind one protocol."""

import importlib
from typing import Any

ENTRY_POINTS = "strop.devices"
OWN = ("native", "reference", "prepared")  # strop's own devices, whose priority is 0


def __getattr__(name: str) -> Any:
    """Import the registry only when it is used: it brings in the compiler, which a cached load does without."""
    if name not in ("CustomDevice", "register", "unregister"):
        raise AttributeError(f"module 'strop.devices' has no attribute {name!r}")
    return getattr(importlib.import_module("strop.devices.registry"), name)

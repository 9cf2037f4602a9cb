"""The methods for a product or a convolution. Each offers candidates to the chooser, and the cheapest wins."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from strop.codegen.select import conversions

# Each is a module here with a function `candidates(problem)`. If it gives its candidates names, it lists them all in
# `VARIANTS`. Of two that cost the same, the earlier wins.
METHODS = (
    "depthwise",
    "direct",
    "block-sparse",
    "along-depth",
    "widened",
    "squeeze-excite",
    "winograd",
    "paired",
    "dynamic-quantized",
)


def method_module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name.replace('-', '_')}")

"""Registering the format's operators, with the types that the documentation lists for each."""

from __future__ import annotations

from collections.abc import Callable

from strop.operators.registry import F, decomposition

TYPES: dict[str, str] = {}


def builtin(*names: str, types: str = "any") -> Callable[[F], F]:
    """Register `function(node, *inputs)`. A name is TFLite's, unless it starts with "circle."."""
    qualified = [name if name.startswith("circle.") else f"tflite.{name}" for name in names]
    TYPES.update(dict.fromkeys(qualified, types))
    return decomposition(*qualified)

"""How a node keeps the arguments of an ATen call: `args` and `kwargs` as given, with markers for graph values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ModelError

# By PyTorch's number in a file, the name that both it and NumPy or ml_dtypes give the type.
DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    34: "uint32",
    35: "uint64",
}


@dataclass(frozen=True)
class Operand:
    """The node's input at `index`. A `scalar` is a Python number in PyTorch, and a tensor of rank 0 here."""

    index: int
    scalar: bool = False

    def __repr__(self) -> str:
        return f"${self.index}"


@dataclass(frozen=True)
class Token:
    """An element type, a layout or a memory format, by its name in `torch`."""

    name: str

    def __repr__(self) -> str:
        return self.name


def dtype_named(name: str) -> np.dtype:
    if name not in DTYPES.values():
        raise ModelError(f"tensors of {name} are not supported")
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """Nested lists and dicts, with `function` applied to everything else in them."""
    if isinstance(item, list | tuple):
        return [map_leaves(function, each) for each in item]
    if isinstance(item, dict):
        return {name: map_leaves(function, each) for name, each in item.items()}
    return function(item)

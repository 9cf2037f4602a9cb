"""Graphs from Python functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from strop.ir import Graph, TensorType, Value
from strop.operators import primitives as p
from strop.operators.tape import recording


def trace(function: Callable[..., Any], *specs: Any) -> Graph:
    """Record `function` on graph values. Each spec has a `dtype` and a `shape`, in which a string names a symbol."""
    inputs = [
        Value(
            TensorType(spec.dtype, spec.shape, getattr(spec, "quantization", None)), getattr(spec, "name", f"input{i}")
        )
        for i, spec in enumerate(specs)
    ]
    with recording() as tape:
        results = function(*inputs)
        return tape.graph(
            inputs, [p.as_values(x)[0] for x in (results if isinstance(results, list | tuple) else [results])]
        )

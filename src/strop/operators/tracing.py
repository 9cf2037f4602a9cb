"""Graphs from Python functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from strop.errors import InputError, ModelError
from strop.ir import Graph, NeedsFacts, Node, TensorType, Value, check_graph
from strop.operators.numbers.promotion import as_operand
from strop.operators.tape import Context, current, is_recording, recording


def trace(function: Callable[..., Any], *specs: Any) -> Graph:
    """Record `function` on graph values, one for each spec.

    A spec is a `TensorType`, one of a model's `inputs`, an example array, or `(shape, dtype)` with an optional
    quantisation third. In a shape, a string names a size that may vary. Inputs are named after the function's
    parameters. It returns one value, a sequence of them, or a dict that names them.
    """
    inputs = [Value(_type_of(spec), name) for spec, name in zip(specs, _input_names(function, specs))]
    with recording(Context(tracing=True)) as tape:
        try:
            results = function(*inputs)
        except NeedsFacts as need:
            raise ModelError(f"the traced function {need}; give a fixed size in its specs") from need
        if not isinstance(results, Mapping):
            results = {f"output{i}": x for i, x in enumerate(as_list(results))}
        graph = tape.graph(inputs, [_named(as_operand(x, None), str(name)) for name, x in results.items()])
    graph.name = getattr(function, "__name__", "").strip("<>")
    check_graph(graph)
    return graph


def is_user_code() -> bool:
    """Whether a traced function itself is running, rather than the decomposition of a node."""
    return is_recording() and current().context.tracing and not current().context.path


def as_list(results: Any) -> list[Any]:
    """What a function returned, as a list."""
    return list(results) if isinstance(results, list | tuple) else [] if results is None else [results]


def _type_of(spec: Any) -> TensorType:
    try:
        if isinstance(spec, tuple | list):
            return TensorType(spec[1], spec[0], *spec[2:])
        return TensorType(spec.dtype, spec.shape, getattr(spec, "quantization", None))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"a spec must be (shape, dtype), a TensorType or an array, not {spec!r}") from error


def _input_names(function: Callable[..., Any], specs: tuple[Any, ...]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names + [getattr(specs[i], "name", "") or f"input{i}" for i in range(len(names), len(specs))]


def _named(x: Value, name: str) -> Value:
    """An output of its own, since inputs, constants and other outputs keep their names."""
    if x.producer and not x.name:
        x.name = name
        return x
    node = Node("annotate", [x], [Value(x.type, name)], {"quantization": x.quantization})
    current().append(node)
    return node.output

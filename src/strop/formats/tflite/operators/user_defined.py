"""Custom operators that users register, and the options that a custom operator carries."""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable
from typing import Any

from strop.errors import ModelError
from strop.formats.tflite.records import CUSTOM, FileTensor
from strop.ir import Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import F, decomposition
from strop.operators.replay import call
from strop.operators.tape import current, recording
from strop.operators.tracing import as_list

USERS: set[str] = set()  # operators whose meaning is a user's code, which the code cache cannot see change


def custom_operator(name: str, numpy: bool = False) -> Callable[[F], F]:
    """Give a custom operator of TFLite and Circle files its meaning: `function(*inputs, **options)`.

    The function gets graph values, so what it builds with `strop.ops` is compiled; or, with `numpy`, arrays on every
    run. It returns one result or a list. It is given those keys of the node's FlexBuffer options that it names, or
    the raw bytes if it names `custom_options`.
    """

    def register(function: F) -> F:
        def expand(node: Node, *inputs: Value) -> Any:
            named = _keywords(function, node)
            if not numpy:
                return _traced(lambda: function(*inputs, **named))
            resized = any(new.shape != old.shape for new, old in zip(inputs, node.inputs))
            types = [_result_type(value, resized) for value in node.outputs]
            return p.host(lambda *arrays: function(*arrays, **named), inputs, types)

        decomposition(CUSTOM + name)(expand)
        USERS.add(CUSTOM + name)
        return function

    return register


def _traced(function: Callable[[], Any]) -> list[Value]:
    """The function's results, with the `strop.ops` nodes that it records decomposed."""
    with recording(current().context, current().depth) as tape:
        graph = tape.graph([], [p.as_values(x)[0] for x in as_list(function())])
    return call(graph, [])


def _keywords(function: Callable[..., Any], node: Node) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if "custom_options" in parameters:
        return {"custom_options": node.attrs["custom_options"]}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return flex_options(node)
    names = [name for name in parameters if name not in list(parameters)[: len(node.inputs)]]
    return {name: value for name, value in flex_options(node).items() if name in names} if names else {}


def _result_type(declared: Value, resized: bool) -> TensorType:
    marks = (declared.table["shape_signature"] if isinstance(declared, FileTensor) else None) or ()
    open_axes = range(declared.rank) if resized else [axis for axis, mark in enumerate(marks) if mark == -1]
    return TensorType(declared.dtype, [p.unknown_size() if i in open_axes else n for i, n in enumerate(declared.shape)])


def flex_options(node: Node) -> dict[str, Any]:
    """A custom operator's options, which are a FlexBuffer map."""
    from flatbuffers import flexbuffers

    data = node.attrs["custom_options"]
    budget = 16 * len(data)  # items may be shared, so a few bytes could expand without bound

    def plain(item: Any) -> Any:
        nonlocal budget
        if not (item.IsMap or item.IsVector):
            value = item.Value
            budget -= len(value) if isinstance(value, str | bytes | list) else 1
        elif (budget := budget - len(item.AsVector)) < 0:
            raise ValueError("they expand too far")
        elif item.IsMap:
            value = {plain(key): plain(part) for key, part in zip(item.AsMap.Keys, item.AsMap.Values)}
        else:
            value = [plain(part) for part in item.AsVector]
        return value

    try:
        return dict(plain(flexbuffers.GetRoot(data))) if data else {}
    except (LookupError, RecursionError, TypeError, ValueError, struct.error) as error:
        raise ModelError(f"its options are not a FlexBuffer map: {error}") from error

"""Applying the nodes of a graph to new values, which decomposes every node that is not a primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError, StropError
from strop.ir import Graph, NeedsFacts, Node, TensorType, Value
from strop.ir.check import check_count
from strop.ir.dims import evaluate
from strop.operators import primitives as p
from strop.operators.primitives.effects import with_short_sizes
from strop.operators.registry import DECOMPOSITIONS, PRIMITIVES, apply, dims_value, record
from strop.operators.tape import Context, Rounding, current, recording

# A decomposition that meets operands or attributes it has no meaning for fails in one of these ways.
MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


def call(graph: Graph, inputs: Sequence[Value], branch: int = 0) -> list[Value]:
    """The graph's outputs for these inputs. `branch` tells apart several subgraphs of one node."""
    if len(inputs) != len(graph.inputs):
        raise ModelError(f"graph {graph.name!r} takes {len(graph.inputs)} inputs, not {len(inputs)}")
    context = current().context
    context.replayed += len(graph.nodes)
    check_count(context.replayed)
    values = {old: _marked(new, old) for old, new in zip(graph.inputs, inputs)}
    outer = context.layer, context.path, context.names
    try:
        for position, node in enumerate(graph.nodes):
            context.layer, context.path = node.name or outer[0], (*outer[1], outer[2], branch, position)
            context.names = 0
            results = _expand(node, [values.get(value, value) for value in node.inputs])
            for old, new in zip(node.outputs, results):
                if new is not None:
                    values[old] = _marked(with_short_sizes(new), old)
    finally:
        context.layer, context.path, context.names = outer[0], outer[1], outer[2] + 1
    return [values.get(value, value) for value in graph.outputs]


def compute(function: Callable[..., Sequence[Value]], *arrays: np.ndarray, rounding: Rounding = "fast") -> list[Any]:
    """The results of a function of values on arrays, found by constant folding."""
    with recording(Context(rounding, folds_all=True)):
        return [p.static(value) for value in function(*map(p.constant, arrays))]


def unknown_operators(graph: Graph) -> list[str]:
    plain = {*PRIMITIVES, *DECOMPOSITIONS, "dims", "read_state", "write_state", "check", "bind", "host", "if", "loop"}
    return sorted({node.op for node in graph.walk()} - plain)


def substitute(attr: Any, sizes: Any) -> Any:
    """An attribute or a type with values in place of its symbols."""
    if isinstance(attr, TensorType):
        return TensorType(attr.dtype, substitute(attr.shape, sizes), attr.quantization, attr.ranked)
    return tuple(substitute(item, sizes) for item in attr) if type(attr) is tuple else evaluate(attr, sizes)


def _marked(new: Value, old: Value) -> Value:
    return new if old.quantization is None else p.annotate(new, old.quantization)


def _expand(node: Node, inputs: list[Any]) -> Sequence[Value | None]:
    try:
        results = DECOMPOSITIONS[node.op](node, *inputs) if node.op in DECOMPOSITIONS else _reapply(node, inputs)
    except NeedsFacts as need:
        need.node = need.node or current().context.layer or node.op
        raise
    except StropError as error:
        kind = InputError if isinstance(error, InputError) else ModelError
        raise kind(f"{node}: {error}") from error
    except MALFORMED as error:
        operands = ", ".join("none" if value is None else str(value.type) for value in inputs)
        raise ModelError(f"{node}: its attributes or operands ({operands}) are not valid: {error}") from error
    results = [results] if isinstance(results, Value) else [] if results is None else list(results)
    if len(results) < len(node.outputs):
        raise ModelError(f"{node}: has {len(node.outputs)} outputs, but the operator gives {len(results)}")
    return results


def _reapply(node: Node, inputs: list[Value]) -> Value | Sequence[Value]:
    """A node that is already primitive, under the current facts."""
    facts = current().context.facts
    sizes = facts.sizes
    attrs = {name: substitute(attr, sizes) for name, attr in node.attrs.items()}
    if node.op in PRIMITIVES:
        return apply(node.op, *inputs, **attrs)
    types = [substitute(value.type, sizes) for value in node.outputs]
    if node.op == "dims":
        return dims_value(np.array(attrs["dims"], object).reshape(types[0].shape), types[0].dtype)
    if node.op == "bind" and attrs["name"] in facts:
        return []
    for name, subgraph in node.attrs.items():
        if isinstance(subgraph, Graph):
            with recording(current().context, current().depth + 1) as tape:
                parameters = [Value(substitute(value.type, sizes)) for value in subgraph.inputs]
                attrs[name] = tape.graph(parameters, call(subgraph, parameters))
    return record(node.op, inputs, types, attrs)

"""Recording builtins, and applying the rules that turn primitives into them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.lowering.generic import GENERIC
from strop.formats.lowering.rules import Rules
from strop.formats.tflite.schema import dialect
from strop.ir import Dim, Expr, Graph, NeedsFacts, Node, Quantization, TensorType, Value
from strop.ir.dims import evaluate, is_static
from strop.operators import primitives as p
from strop.operators.registry import record
from strop.operators.tape import current, live_nodes, recording
from strop.operators.tracing import as_list

# A rule may use builtins, and primitives that are simpler than its own. `None` leaves the node to the next rule.
RULES = Rules()
rule = RULES.rule
ASSIGN = "tflite.ASSIGN_VARIABLE"


def emit_all(op: str, inputs: Sequence[Any], types: Sequence[TensorType], **options: Any) -> list[Value]:
    """A list among the inputs becomes an int32 tensor."""
    circle, name = dialect("circle"), f"tflite.{op}"
    defaults = circle.schema.defaults(circle.options[name][1]) if name in circle.options else {}
    attrs = {key: value for key, value in defaults.items() if "subgraph" not in key} | options
    return record(name, [integers(x) if isinstance(x, list) else x for x in inputs], types, attrs)


def emit(op: str, inputs: Sequence[Any], type: TensorType, **options: Any) -> Value:
    return emit_all(op, inputs, [type], **options)[0]


def integers(dims: Iterable[Any]) -> Value:
    return p.constant(list(dims), np.int32)


def marked(x: Value, quantization: Quantization | None) -> Value:
    """The same bytes with another quantisation."""
    if x.data is not None:
        return p.constant(x.data, quantization=quantization)
    return x if x.quantization == quantization else reshaped(x, TensorType(x.dtype, x.shape, quantization))


def copy(x: Value) -> Value:
    shape = emit("SHAPE", [x], TensorType(np.int32, [x.rank]), out_type="INT32") if not is_static(x.shape) else None
    return emit("RESHAPE", [x, shape if shape is not None else list(x.shape)], x.type)


def reshaped(x: Value, type: TensorType) -> Value:
    open_axes = sum(isinstance(dim, Expr) for dim in type.shape)
    shape = [-1 if isinstance(dim, Expr) and open_axes == 1 and 0 not in type.shape else dim for dim in type.shape]
    return emit("RESHAPE", [x, shape], type)


def size_value(dim: Dim) -> Value:
    """A dimension as an int32 scalar that the model computes."""
    sizes = _scope().sizes
    if isinstance(dim, Expr) and (unknown := dim.symbols - sizes.keys()):
        raise ModelError(f"no tensor tells the size {', '.join(sorted(unknown))}")
    functions = {"floor": _floor_divide, "min": p.minimum, "max": p.maximum}
    return p.as_values(np.int32(0), evaluate(dim, sizes, functions))[1]


def _floor_divide(a: Any, b: Any) -> Value:
    return emit("FLOOR_DIV", p.as_values(a, b), TensorType(np.int32, ()))


@dataclass
class _Scope:
    """The graph being rewritten: who uses each value, what stands for it now, and the scalar for each symbol."""

    users: dict[Value, list[Node]]
    sizes: dict[str, Value]
    values: dict[Value, Value] = field(default_factory=dict)


def _scope() -> _Scope:
    return current().context.shared["scopes"][-1]


def bind_size(name: str, count: Value) -> None:
    _scope().sizes[name] = count


def rewritten(x: Value) -> Value:
    return _scope().values.get(x, x)


def as_builtins(graph: Graph) -> Graph:
    outer, users = current(), graph.users()
    users.update({value: [] for value in graph.outputs})  # an output is never fused away
    scopes = outer.context.shared.setdefault("scopes", [])
    with recording(outer.context, outer.depth + 1) as tape:
        scopes.append(_Scope(users, _input_sizes(graph)))
        outputs = _rewrite(graph.nodes, graph.outputs)
        scopes.pop()
    return Graph(graph.inputs, outputs, _needed(tape.nodes, outputs))


def _needed(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """As `live_nodes`, which does not know that a builtin can have an effect."""
    assigning = [node for node in nodes if any(inner.op == ASSIGN for inner in Graph([], [], [node]).walk())]
    roots = [value for node in assigning for value in (*node.inputs, *node.outputs)]
    kept = {*live_nodes(nodes, [*outputs, *roots]), *assigning}
    return [node for node in nodes if node in kept]


def _input_sizes(graph: Graph) -> dict[str, Value]:
    sizes = {}
    for x in graph.inputs:
        for axis, dim in enumerate(x.shape):
            if isinstance(dim, Expr) and dim.name and dim.name not in sizes:
                shape = emit("SHAPE", [x], TensorType(np.int32, [x.rank]), out_type="INT32")
                sizes[dim.name] = emit("GATHER", [shape, p.constant(axis, np.int32)], TensorType(np.int32, ()))
    return sizes


def _rewrite(nodes: Sequence[Node], outputs: Sequence[Value], nested: bool = False) -> list[Value]:
    """A rule may return a dict, to say what stands for the results of later nodes that it has taken in."""
    tape, values = current(), _scope().values
    for node in nodes:
        if node.outputs and node.output in values:
            continue
        inputs = [values.get(x, x) for x in node.inputs]
        if node.op.startswith(("tflite.", "circle.")):
            node.inputs = inputs
            tape.append(node)
            continue
        tape.context.layer = node.name
        try:
            with recording(tape.context, tape.depth) as scratch:
                found = _first_rule(node, inputs)
            values.update(zip(found, _rewrite(scratch.nodes, list(found.values()), nested=True)))
        except (ModelError, NeedsFacts) as error:
            if nested:
                raise
            raise ModelError(f"TFLite cannot express {node}: {error}") from error
    return [values.get(x, x) for x in outputs]


def _first_rule(node: Node, inputs: list[Value]) -> dict[Value, Value]:
    for each in (*RULES.get(node.op, ()), *GENERIC.get(node.op, ())):
        if (found := each(node, *inputs)) is not None:
            return found if isinstance(found, dict) else dict(zip(node.outputs, as_list(found)))
    raise ModelError(f"no builtin computes {node.op} of {', '.join(str(x.type) for x in inputs)}")


def only_user(x: Value) -> Node | None:
    """In the graph being rewritten."""
    users = _scope().users.get(x, [])
    return users[0] if len(users) == 1 else None

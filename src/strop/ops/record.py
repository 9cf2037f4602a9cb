"""Operators on graph values: each call adds one node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir import Graph, Node, Value
from strop.operators.numbers.promotion import as_operand, peer_type
from strop.operators.registry import DECOMPOSITIONS
from strop.operators.replay import MALFORMED
from strop.operators.tape import Context, current, recording
from strop.ops.meaning import Operator

SEQUENCES = (list, tuple, range, np.ndarray)


def add_node(operator: Operator, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    tape, data = current(), operator.data(operands)
    peer = peer_type(sorted((operands[i] for i in data), key=lambda x: not isinstance(x, Value)))
    parameters = operator.signature.parameters.items()
    for name, x in zip(operator.signature.parameters, operands):
        if x is None and not operator.is_optional(name):
            raise ModelError(f"ops.{operator.name}: `{name}` must be a tensor, not None")
    defaults = {name: each.default for name, each in parameters if name not in operator.tensors}
    attrs = {name: frozen(attr) for name, attr in (defaults | attrs).items()}
    name = attrs.pop("name", "")
    if operator.stateful:
        if attrs["state"] is not None:
            raise InputError(f"ops.{operator.name}: `state` is for calls on arrays; a model keeps its own")
        attrs["state"] = unique_name(operator.name)
    with explained(operator.name):
        inputs = [x if x is None else as_operand(x, peer if i in data else None) for i, x in enumerate(operands)]
        node = Node(f"ops.{operator.name}", inputs, [], attrs, name)
        types = [x.type for x in rehearse(node).outputs]
    node = Node(node.op, inputs, [Value(type) for type in types], attrs, name)
    tape.append(node)
    return operator.pack(node.outputs)


def rehearse(node: Node) -> Graph:
    """The node decomposed on a tape of its own, to learn its results' types. Loading finds its guards again."""
    with recording(Context(path=(0,))) as tape:
        return tape.graph([], DECOMPOSITIONS[node.op](node, *node.inputs))


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Failures for want of sound arguments, as errors that name the operator."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"ops.{name}: {error}") from error
    except MALFORMED as error:
        raise ModelError(f"ops.{name}: its arguments are not valid: {error}") from error


def unique_name(prefix: str) -> str:
    """A name that nothing else in this trace has."""
    return f"{prefix}_{current().context.fresh_name().lstrip('#:')}"


def frozen(attr: Any) -> Any:
    """An attribute with tuples for its sequences, so that it can be a key."""
    if isinstance(attr, SEQUENCES):
        return frozen(attr.tolist()) if isinstance(attr, np.ndarray) else tuple(map(frozen, attr))
    return attr

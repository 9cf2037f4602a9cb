"""TFLite's images are channels-last, so the transposes around a channels-first model's layers mostly cancel."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.registry import PRIMITIVES, apply, record
from strop.operators.tape import recording


def sink_transposes(graph: Graph) -> Graph:
    """Move each transpose past the elementwise nodes after it, and merge it with the next that it meets."""
    values: dict[Value, Value] = {}
    with recording() as tape:
        for node in graph.nodes:
            tape.context.layer = node.name
            values.update(zip(node.outputs, _sunk(node, [values.get(x, x) for x in node.inputs])))
        return tape.graph(graph.inputs, [values.get(x, x) for x in graph.outputs])


def _sunk(node: Node, inputs: list[Any]) -> list[Value]:
    if node.op not in PRIMITIVES:
        return record(node.op, inputs, [x.type for x in node.outputs], node.attrs)
    orders = {x.producer.attrs["order"] if x.op == "transpose" else None for x in inputs if x.data is None}
    if len(orders) == 1 and (order := orders.pop()) and node.output.rank == len(order):
        back, quantization = np.argsort(order), node.output.quantization
        if node.op == "transpose":
            return [p.transpose(inputs[0].producer.inputs[0], [order[axis] for axis in node.attrs["order"]])]
        if PRIMITIVES[node.op].family == "elementwise" or (quantization and quantization.per_tensor):
            sources = [_before(x, back) for x in inputs]
            return [p.transpose(apply(node.op, *sources, **node.attrs), order)]
    return [apply(node.op, *inputs, **node.attrs)]


def _before(x: Any, back: np.ndarray) -> Value:
    if x.data is None:
        return x.producer.inputs[0]
    return x if x.rank == 0 else p.transpose(p.reshape(x, (1,) * (len(back) - x.rank) + x.shape), back)

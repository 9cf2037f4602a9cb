"""A graph taken apart, so that each layer can be fed a reference's tensors and judged on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.ir import Graph, Node, TensorType, Value
from strop.operators.registry import QUANTIZED_OPERATORS
from strop.runtime.model import Model, load
from strop.tools.inputs import is_quantized_type
from strop.tools.verify.noise import is_random

# Operators whose result, and those whose first input, is a sequence or an optional.
MAKERS = ("SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceMap", "SplitToSequence", "Optional", "unbox")
TAKERS = (
    "SequenceAt",
    "SequenceLength",
    "SequenceInsert",
    "SequenceErase",
    "SequenceMap",
    "FromSequence",
    "Element",
    ".box",
)


def activations(graph: Graph) -> list[Value]:
    """The results that vary from run to run, in order. A dequantise-operate-quantise group counts as one layer."""
    users, varying, found = graph.users(), set(graph.inputs), []
    for node in graph.nodes:
        if varying.isdisjoint(node.inputs) and not is_random(node):
            continue
        varying.update(node.outputs)
        for value in node.outputs:
            grouped = node.op.endswith("DequantizeLinear") or _only_quantized(value, users)
            if value in graph.outputs or (users[value] and not grouped and not _is_container(value, users)):
                found.append(value)
    return found


def arithmetic(graph: Graph) -> str:
    """The kind of a graph's arithmetic: "float", "integer" or "mixed"."""
    nodes = list(graph.walk())
    edges = [*graph.inputs, *(value for node in nodes for value in node.outputs)]
    if all(value.dtype.kind in "iub" for value in edges):
        return "integer"
    operands = [value for node in nodes for value in node.inputs if value is not None]
    quantized = any(value.quantization for value in edges + operands)
    return "mixed" if quantized or any(node.op in QUANTIZED_OPERATORS for node in nodes) else "float"


def taken_apart(graph: Graph, fed: Mapping[Value, np.ndarray], outputs: Sequence[Value]) -> Graph:
    """A graph whose inputs are the keys of `fed`: nodes read those in place of what came before them."""
    inputs = {
        value: Value(TensorType(array.dtype, array.shape, value.quantization), f"fed{i}")
        for i, (value, array) in enumerate(fed.items())
    }
    made: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        operands = [inputs.get(value, made.get(value, value)) for value in node.inputs]
        made.update({value: Value(value.type, value.name, index=value.index) for value in node.outputs})
        nodes.append(replace(node, inputs=operands, outputs=[made[value] for value in node.outputs]))
    return Graph(list(inputs.values()), [made[value] for value in outputs], nodes, metadata=graph.metadata)


class Apart:
    """Runs a graph taken apart, with a model for each set of shapes that it is fed, since they may depend on data."""

    def __init__(self, graph: Graph, options: Mapping[str, Any]) -> None:
        self.graph, self.options = graph, {name: option for name, option in options.items() if name != "shapes"}
        self.models: dict[Any, Model] = {}

    def run(self, fed: Mapping[Value, np.ndarray], outputs: Sequence[Value]) -> dict[Value, np.ndarray]:
        shapes = tuple(array.shape for array in fed.values())
        if shapes not in self.models:
            self.models[shapes] = load(taken_apart(self.graph, fed, outputs), **self.options)
        return dict(zip(outputs, self.models[shapes].run(*fed.values())))


def is_feedable(array: np.ndarray) -> bool:
    """Whether a layer may be fed this tensor. Wide integers are exact and often shapes, so they stay connected."""
    return array.dtype.kind in "fc" or is_quantized_type(array.dtype)


def _is_container(value: Value, users: Mapping[Value, list[Node]]) -> bool:
    is_taken = any(node.op.endswith(TAKERS) and node.inputs[0] is value for node in users[value])
    return is_taken or (value.op or "").endswith(MAKERS)


def _only_quantized(value: Value, users: Mapping[Value, list[Node]]) -> bool:
    while len(users[value]) == 1 and users[value][0].op in ("onnx.Relu", "onnx.Clip"):
        value = users[value][0].output
    return len(users[value]) == 1 and users[value][0].op.endswith(".QuantizeLinear")

"""A graph of TOSA operators as a `.tosa` flatbuffer."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.formats.flatbuffer import Table
from strop.formats.tosa.schema import OPERATORS_1_1, SCHEMA, attributes_of, variables_of
from strop.formats.tosa.types import element_of, pack
from strop.ir import Graph, Node, TensorType, Value


def write_binary(graph: Graph) -> bytes:
    writer = _Writer(graph)
    writer.region(graph, "main")
    draft = writer.uses_i64 or any(node.op.removeprefix("tosa.") in OPERATORS_1_1.split() for node in graph.walk())
    version = {"major": 1, "minor": int(draft), "patch": 0, "draft": draft}
    return SCHEMA.write({"version": version, "regions": writer.regions}, "File")


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.regions: list[Table] = []
        self.taken: set[str] = set()
        self.variables = {variable: self.unique(variable.name) for variable in variables_of(graph)}
        self.uses_i64 = False

    def unique(self, name: str) -> str:
        while not name or name in self.taken:
            name = f"{name or 't'}_{len(self.taken)}"
        self.taken.add(name)
        return name

    def region(self, graph: Graph, name: str) -> str:
        block: Table = {"name": name, "operators": [], "tensors": [], "shapes": []}
        self.regions.append({"name": name, "blocks": [block]})
        for variable, tensor in self.variables.items():
            block["tensors"].append(
                _tensor(tensor, variable.type, variable.initial) | {"variable": True, "variable_name": variable.name}
            )
        # Each output is a tensor of its own.
        outputs: dict[Value, None] = {}
        nodes = list(graph.nodes)
        for value in graph.outputs:
            if value in graph.inputs or value in outputs:
                nodes.append(Node("tosa.identity", [value], [Value(value.type, value.name)]))
                value = nodes[-1].output
            outputs[value] = None
        values = [*graph.inputs, *outputs, *Graph([], [], nodes).values()]
        names = {value: self.declare(block, value) for value in dict.fromkeys(values)}
        block["operators"] += [self.operator(node, names) for node in nodes]
        block.update(inputs=[names[value] for value in graph.inputs], outputs=[names[value] for value in outputs])
        return name

    def declare(self, block: Table, value: Value) -> str:
        name, element = self.unique(value.name), element_of(value.type)
        self.uses_i64 |= element == "i64"
        tensor = _tensor(name, value.type, value.data)
        if element == "shape":
            block["shapes"].append({"name": name, "rank": value.size, "data": tensor["data"]})
        else:
            block["tensors"].append(tensor)
        if value.data is not None:
            block["operators"].append(_operator("const_shape" if element == "shape" else "const", {}, [], [name]))
        return name

    def operator(self, node: Node, names: dict[Value, str]) -> Table:
        inputs, outputs = ([names[value] for value in side] for side in (node.inputs, node.outputs))
        if "variable" in node.attrs:
            tensor = [self.variables[node.attrs["variable"]]]
            return _operator("identity", {}, inputs or tensor, outputs or tensor)
        given = {"nan_mode": "PROPAGATE"} | node.attrs
        attrs = {key: self.attribute(node, key, given[key]) for key in attributes_of(node.op) if key in given}
        return _operator(node.op.removeprefix("tosa."), attrs, inputs, outputs)

    def attribute(self, node: Node, key: str, attr: Any) -> Any:
        if isinstance(attr, Graph):
            return self.region(attr, self.unique(key))
        if key in ("min_val", "max_val"):
            return _padded(np.array([attr]).astype(node.output.dtype), node.output.type)
        return attr.encode(errors="surrogateescape") if key == "implementation_attrs" else attr


def _operator(op: str, attrs: Table, inputs: list[str], outputs: list[str]) -> Table:
    return {"op": op, "attribute": (op, attrs), "inputs": inputs, "outputs": outputs}


def _tensor(name: str, type: TensorType, data: np.ndarray | None) -> Table:
    return {
        "name": name,
        "shape": [dim if isinstance(dim, int) else -1 for dim in type.shape],
        "type": element_of(type),
        "data": b"" if data is None else _padded(data, type),
        "unranked": not type.ranked,
    }


def _padded(data: np.ndarray, type: TensorType) -> bytes:
    raw = pack(data, element_of(type), nibbles=True)
    return raw + bytes(-len(raw) % 8)

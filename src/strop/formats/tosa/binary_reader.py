"""A `.tosa` flatbuffer to a graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop import limits
from strop.errors import ModelError
from strop.formats.flatbuffer import Table, refuse_newer
from strop.formats.tosa.schema import KNOWN_FEATURES, REGIONS, SCHEMA
from strop.formats.tosa.types import TosaType, element_of, unpack
from strop.ir import Graph, Node, Value, Variable, symbol
from strop.operators.registry import DECOMPOSITIONS


def read_binary(data: bytes) -> Graph:
    version = SCHEMA.read(data, "Header")["version"] or SCHEMA.defaults("Version")
    if version["major"] != 1:
        raise ModelError(f"this is a flatbuffer of TOSA {version['major']}.{version['minor']}; strop reads 1.x")
    file = SCHEMA.read(data, "File")
    if file["compatibility"] and (features := file["compatibility"]["features"] & ~KNOWN_FEATURES):
        raise ModelError(f"the file needs compatibility features ({features:#x}) that are newer than this strop")
    regions = [region for region in file["regions"] or () if region["blocks"]]
    if not regions:
        raise ModelError("the file has no program")
    main = next((region for region in regions if region["name"] == "main"), regions[0])
    # An operator names either a region or one of its blocks.
    blocks = {block["name"]: block for region in regions for block in region["blocks"]}
    blocks |= {region["name"]: region["blocks"][0] for region in regions}
    return _Reader(data, blocks).graph(main["name"], 0)


class _Reader:
    def __init__(self, data: bytes, blocks: dict[str, Table]) -> None:
        self.data, self.blocks = memoryview(data), blocks
        self.graphs: dict[str, Graph] = {}
        self.variables: dict[str, Variable] = {}

    def graph(self, name: str, depth: int) -> Graph:
        if depth > limits.max_nesting:
            raise ModelError(f"regions nest deeper than strop.limits.max_nesting ({limits.max_nesting})")
        if name not in self.blocks:
            raise ModelError(f"the file has no region {name!r}")
        if name not in self.graphs:
            self.graphs[name] = _Block(self, self.blocks[name], depth).graph()
        return self.graphs[name]

    def contents(self, record: Table, type: TosaType) -> np.ndarray:
        raw = self.data[record["offset"] :][: record["size"]] if record.get("size") else record["data"] or b""
        if not isinstance(type.size, int):
            raise ModelError(f"constant {record['name']!r} has no fixed shape")
        return unpack(raw, type.element, type.size, nibbles=True).reshape(type.shape)

    def variable(self, record: Table, type: TosaType) -> Variable:
        name = record["variable_name"] or record["name"] or ""
        if name not in self.variables:
            if not isinstance(type.size, int):
                raise ModelError(f"variable {name!r} has no fixed shape")
            given = record["data"] or record["size"]
            initial = self.contents(record, type).copy() if given else np.zeros(type.shape, type.dtype)
            self.variables[name] = Variable(name, initial)
        return self.variables[name]


class _Block:
    """Reads one basic block.

    A variable is a tensor that any operator may read or write; in the graph those become nodes of their own.
    """

    def __init__(self, reader: _Reader, block: Table, depth: int) -> None:
        self.reader, self.block, self.depth = reader, block, depth
        self.records = {record["name"]: record for record in (*(block["tensors"] or ()), *(block["shapes"] or ()))}
        self.values = {
            name: Value(_type(record, i), name or "", index=i) for i, (name, record) in enumerate(self.records.items())
        }
        self.nodes: list[Node] = []

    def graph(self) -> Graph:
        inputs = [self.find(name) for name in self.block["inputs"] or ()]
        operators = self.block["operators"] or ()
        for operator in operators:
            for name in operator["outputs"] or () if operator["op"] in ("const", "const_shape") else ():
                value = self.find(name)
                value.data = self.reader.contents(self.records[name], value.type)  # type: ignore[arg-type]
        for operator in operators:
            if operator["op"] not in ("const", "const_shape", "variable"):
                self.add(operator)
        return Graph(inputs, [self.read(name) for name in self.block["outputs"] or ()], self.nodes)

    def find(self, name: str) -> Value:
        if name not in self.values:
            raise ModelError(f"block {self.block['name']!r} has no tensor {name!r}")
        return self.values[name]

    def state(self, name: str) -> dict[str, Any]:
        """The attributes of a node that reads or writes this tensor, if it is a variable."""
        type: Any = self.find(name).type
        return (
            {"variable": self.reader.variable(self.records[name], type)} if self.records[name].get("variable") else {}
        )

    def read(self, name: str) -> Value:
        if state := self.state(name):
            self.nodes.append(Node("tosa.variable_read", [], [Value(self.values[name].type)], state))
        return self.nodes[-1].output if state else self.values[name]

    def add(self, operator: Table) -> None:
        name, written = operator["op"], operator["outputs"] or ()
        inputs = [self.read(each) for each in operator["inputs"] or ()]
        outputs = [Value(self.values[each].type) if self.state(each) else self.values[each] for each in written]
        op = "tosa.identity" if name in ("variable_read", "variable_write") else f"tosa.{name}"
        attrs = self.attributes(op, operator["attribute"], outputs)
        self.nodes.append(Node(op, inputs, outputs, attrs, written[0] if written else ""))
        for each, value in zip(written, outputs):
            if state := self.state(each):
                self.nodes.append(Node("tosa.variable_write", [value], [], state))

    def attributes(self, op: str, union: Any, outputs: list[Value]) -> dict[str, Any]:
        if union and op in DECOMPOSITIONS:
            refuse_newer(union[1], f"the attributes of {op}")
        attrs: Table = {key: list(x) if isinstance(x, tuple) else x for key, x in (union[1] if union else {}).items()}
        for key, attr in attrs.items():
            if key in REGIONS.get(op, ()):
                attrs[key] = self.reader.graph(attr, self.depth + 1)
            elif key in ("min_val", "max_val") and outputs:
                attrs[key] = unpack(attr or b"", element_of(outputs[0].type), 1).item()
            elif key == "implementation_attrs":
                attrs[key] = str(attr or b"", errors="surrogateescape")
        return {key: attr for key, attr in attrs.items() if attr is not None and attr != "UNKNOWN"}


def _type(record: Table, index: int) -> TosaType:
    if "rank" in record:
        return TosaType("shape", [record["rank"]])
    if record["scale_type"] != "UNKNOWN":
        raise ModelError(f"tensor {record['name']!r} is block-scaled, which is not supported")
    shape = [symbol(f"d{index}_{axis}") if dim < 0 else dim for axis, dim in enumerate(record["shape"] or ())]
    return TosaType(record["type"], shape, ranked=not record["unranked"])

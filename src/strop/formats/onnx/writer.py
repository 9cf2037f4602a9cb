"""A graph of ONNX's own operators, all at the opsets that its metadata gives, as a file."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.files import whole_file
from strop.formats.onnx.protobuf import DELIMITED, FIELDS, WIRE_TYPES
from strop.formats.onnx.reader import ATTRIBUTE_FIELDS
from strop.formats.onnx.tensors import EXTERNAL, PACKED_BITS, TYPES
from strop.formats.packed import pack_bits
from strop.ir import Graph, Node, Value

Fields = dict[str, Any]
TYPE_NUMBERS = {numpy_name: number for number, (_, numpy_name) in TYPES.items()}
ELEMENT_NUMBERS = {name: number for number, (name, _) in TYPES.items()}
ATTRIBUTE_TYPES = {field: number for number, field in ATTRIBUTE_FIELDS.items()}
MAX_INLINE_BYTES = 7 << 28  # a message cannot reach 2 GB, so larger weights go in a file of their own
LEAST_EXTERNAL_BYTES = 1 << 12
UNNAMED = ("onnx.QuantizeLinear", "onnx.DequantizeLinear")  # they are many, and their layer has the name
SMALL = 1 << 10  # bytes
LEAST_IR_VERSION = 7


def save(graph: Graph, path: Path) -> int:
    """Weights that the file cannot hold go beside it, in one whose name has `.data` added.

    Gives the number of bytes written.
    """
    is_large = sum(x.data.nbytes for x in graph.values() if x.data is not None) > MAX_INLINE_BYTES
    writer = _Writer(f"{path.name}.data" if is_large else None)
    pieces = _encode(writer.model(graph), "Model")
    with whole_file(path) as file:
        file.writelines(pieces)
        if is_large:
            with whole_file(f"{path}.data") as data:
                data.writelines(writer.external)
    return sum(map(len, [*pieces, *writer.external]))


class _Writer:
    def __init__(self, data_file: str | None) -> None:
        self.data_file = data_file
        self.external: list[Any] = []
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()
        self.node_names: set[str] = set()

    def model(self, graph: Graph) -> Fields:
        about = graph.metadata
        for value, declared in zip([*graph.inputs, *graph.outputs], [*about["inputs"], *about["outputs"]]):
            self.names.setdefault(value, declared["name"])
            self.taken.add(declared["name"])
        signature = {
            "input": list(map(_value_info, graph.inputs, about["inputs"])),
            "output": list(map(_value_info, graph.outputs, about["outputs"])),
        }
        body = self.body(graph, [declared["name"] for declared in about["outputs"]])
        return {
            "ir_version": max(about["ir_version"], LEAST_IR_VERSION),
            "producer_name": "strop",
            "domain": about["domain"],
            "model_version": about["version"],
            "doc_string": about["description"],
            "graph": body | signature,
            "opset_import": [{"domain": domain, "version": version} for domain, version in about["opsets"].items()],
            "metadata_props": [{"key": key, "value": text} for key, text in about["custom_metadata_map"].items()],
        }

    def body(self, graph: Graph, output_names: list[str]) -> Fields:
        constants = self.constants(graph)
        nodes = [self.node(node) for node in graph.nodes]
        for value, name in zip(graph.outputs, output_names):
            if self.name(value) != name:
                nodes.append({"op_type": "Identity", "input": [self.name(value)], "output": [name]})
        return {"node": nodes, "name": graph.name or "graph", "initializer": constants}

    def constants(self, graph: Graph) -> list[Fields]:
        """Small ones that are equal are stored once: an export may have thousands."""
        tensors: dict[Any, Fields] = {}
        for x in graph.values():
            if x.data is None:
                continue
            # ONNX Runtime's `session.x64quantprecision` fails on int8 weights and zero points that layers share.
            is_shared = x.data.nbytes <= SMALL and x.dtype not in (np.int8, object) and x not in self.names
            key = (x.dtype, x.data.shape, x.data.tobytes()) if is_shared else x
            if key not in tensors:
                tensors[key] = self.tensor(x.data, self.name(x))
            self.names[x] = tensors[key]["name"]
        return list(tensors.values())

    def subgraph(self, graph: Graph, captured: list[Value]) -> Fields:
        """The graph's last inputs stand for the `captured` values, which in a file it reads by their names."""
        own = len(graph.inputs) - len(captured)
        outer = self.names
        # A constant that it shares with other graphs gets a name, and a copy, of its own.
        self.names = {inner: self.name(value) for inner, value in zip(graph.inputs[own:], captured)}
        inputs, outputs = (
            list(map(self.name, graph.inputs[:own])),
            [_unique("result", self.taken) for _ in graph.outputs],
        )
        body = self.body(graph, outputs)
        self.names = outer
        return body | {"input": [{"name": name} for name in inputs], "output": [{"name": name} for name in outputs]}

    def name(self, value: Value | None) -> str:
        if value is not None and value not in self.names:
            self.names[value] = _unique(value.name or "t", self.taken)
        return "" if value is None else self.names[value]

    def node(self, node: Node) -> Fields:
        if not node.op.startswith("onnx."):
            raise ModelError(f"ONNX cannot express {node}")
        domain, _, op_type = node.op.removeprefix("onnx.").rpartition(".")
        attrs = {key: attr for key, attr in node.attrs.items() if key not in ("opset", "captured")}
        if domain == "ai.onnx.ml":  # the reader keeps their long lists as arrays
            attrs |= {key: attr.tolist() for key, attr in attrs.items() if _is_list(key, attr)}
        # Names are much of a small file. An exporter's results begin with their node's, which then needs none.
        is_named = node.op not in UNNAMED and not any(x.name.startswith(node.name) for x in node.outputs)
        own = len(node.inputs) - node.attrs.get("captured", 0)
        return {
            "input": list(map(self.name, node.inputs[:own])),
            "output": list(map(self.name, node.outputs)),
            "op_type": op_type,
            "attribute": [{"name": key, **self.attribute(attr, node.inputs[own:])} for key, attr in attrs.items()],
            "domain": domain,
            "name": _unique(node.name, self.node_names) if is_named else None,
        }

    def attribute(self, attr: Any, captured: list[Value]) -> Fields:
        if isinstance(attr, Graph):
            field, attr = "g", self.subgraph(attr, captured)
        elif isinstance(attr, np.ndarray):
            field, attr = "t", self.tensor(attr, "")
        elif isinstance(attr, tuple | list):
            field = {float: "floats", str: "strings"}.get(type(attr[0]), "ints") if attr else "ints"
        else:
            field = {float: "f", str: "s"}.get(type(attr), "i")
        return {field: attr, "type": ATTRIBUTE_TYPES[field]}

    def tensor(self, data: np.ndarray, name: str) -> Fields:
        number = TYPE_NUMBERS[data.dtype.name]
        fields = {"dims": data.shape, "data_type": number, "name": name}
        if data.dtype.hasobject:
            return fields | {"string_data": list(data.flat)}
        bits = PACKED_BITS.get(number)
        content = pack_bits(data, bits) if bits else np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        if self.data_file is None or len(content) < LEAST_EXTERNAL_BYTES:
            return fields | {"raw_data": content}
        place = {"location": self.data_file, "offset": sum(map(len, self.external)), "length": len(content)}
        self.external += [content, bytes(-len(content) % LEAST_EXTERNAL_BYTES)]
        entries = [{"key": key, "value": str(entry)} for key, entry in place.items()]
        return fields | {"external_data": entries, "data_location": EXTERNAL}


def _unique(wanted: str, taken: set[str]) -> str:
    name = wanted
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name


def _is_list(name: str, attr: Any) -> bool:
    return isinstance(attr, np.ndarray) and not name.endswith("_tensor")


def _value_info(value: Value, declared: Fields) -> Fields:
    """From the reader's description of an input or an output. An empty shape may be one that was left open."""
    kind, _, element = declared["type"].removesuffix(")").partition("(")
    if kind not in ("tensor", "unknown"):
        raise ModelError(f"cannot write {declared['name']!r}, whose type is {declared['type']}")
    dims = [{"dim_value" if isinstance(dim, int) else "dim_param": dim} for dim in declared["shape"]]
    tensor = {"elem_type": ELEMENT_NUMBERS.get(element), "shape": {"dim": dims} if dims or value.type.ranked else None}
    return {"name": declared["name"], "type": {"tensor_type": tensor} if element else None}


def _encode(fields: Fields, message: str) -> list[Any]:
    """The pieces of a message, which are joined only by writing them, so that weights are not copied."""
    pieces: list[Any] = []
    for number, (name, spelling) in FIELDS[message].items():
        if (given := fields.get(name)) is None:
            continue
        kind = spelling.lstrip("*?")
        for item in given if spelling[0] == "*" else [given]:
            pieces += [_varint(number << 3 | WIRE_TYPES.get(kind, DELIMITED)), *_payload(item, kind)]
    return pieces


def _payload(item: Any, kind: str) -> list[Any]:
    if kind == "int":
        return [_varint(int(item) % 2**64)]
    if kind == "float32":
        return [struct.pack("<f", item)]
    pieces = [item.encode()] if kind == "str" else [item] if kind == "bytes" else _encode(item, kind)
    return [_varint(sum(map(len, pieces))), *pieces]


def _varint(number: int) -> bytes:
    octets = bytearray()
    while number >= 128:
        octets.append(number & 127 | 128)
        number >>= 7
    return bytes(octets) + bytes([number])

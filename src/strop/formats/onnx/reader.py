"""ONNX's graphs as strop's: names resolved, functions inlined, nodes sorted and subgraphs closed."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strop import limits
from strop.errors import ModelError
from strop.formats.onnx import refusals
from strop.formats.onnx.protobuf import Message, parse
from strop.formats.onnx.signature import Symbols, cache_lengths, describe, type_name
from strop.formats.onnx.tensors import Storage
from strop.ir import UNKNOWN, Graph, Node, TensorType, Value
from strop.operators.primitives.control import close
from strop.operators.registry import DECOMPOSITIONS
from strop.storage.external import Folder

NEWEST_OPSET = 29
ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings"}
ATTRIBUTE_FIELDS |= {11: "sparse_tensor", 13: "tp"}
CONSTANT_TYPES: dict[str, Any] = {
    "f": "float32",
    "floats": "float32",
    "i": "int64",
    "ints": "int64",
    "s": object,
    "strings": object,
    "t": None,
    "sparse_tensor": None,
}


def read_model(data: bytes, folder: Folder | None = None) -> Graph:
    """The graph of a model. An input or output that is a sequence or an optional has the type `UNKNOWN`."""
    model = parse(memoryview(data), "Model")
    if model.graph is None:
        raise ModelError("the ONNX file holds no graph")
    reader, scope = _Reader(model, Storage(folder)), _Scope(_opsets(model.opset_import))
    if reader.size(model.graph, scope) > limits.max_nodes:
        raise ModelError(f"the model has more nodes than strop.limits.max_nodes ({limits.max_nodes})")
    graph = reader.graph(model.graph, scope)
    declared = {info.name: info for info in model.graph.input}
    inputs = [declared[value.name] for value in graph.inputs]
    symbols = Symbols(cache_lengths(graph, inputs))
    for value, info in zip(graph.inputs, inputs):
        value.type = symbols.type(info)
    # Declared inner types are often stale, so they count only for operators that a custom device must supply.
    foreign = {value.name: value for node in graph.nodes if node.op not in DECOMPOSITIONS for value in node.outputs}
    hinted = [(foreign[info.name], info) for info in model.graph.value_info if info.name in foreign]
    for value, info in [*hinted, *zip(graph.outputs, model.graph.output)]:
        if value.producer:
            value.type = symbols.type(info)
    graph.metadata = {
        "format": "onnx",
        **reader.storage.folder.metadata(),
        "remedies": refusals.remedies([node.op for node in graph.walk()]),
        "calls": reader.calls,
        "ir_version": model.ir_version,
        "opsets": scope.opsets,
        "producer_name": model.producer_name,
        "producer_version": model.producer_version,
        "domain": model.domain,
        "version": model.model_version,
        "description": model.doc_string,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
        "inputs": [describe(info) for info in inputs],
        "overridable": [describe(info) for info in model.graph.input if info not in inputs and model.ir_version >= 4],
        "outputs": [describe(info) for info in model.graph.output],
    }
    return graph


@dataclass
class _Scope:
    """What a node can refer to. Inside a function, `attributes` are the caller's and `prefix` is its name."""

    opsets: dict[str, int]
    names: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: dict[str, Message] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0

    def inner(self, **changes: Any) -> _Scope:
        if self.depth >= limits.max_nesting:
            raise ModelError(f"functions or subgraphs nest deeper than strop.limits.max_nesting ({limits.max_nesting})")
        return replace(self, depth=self.depth + 1, **changes)

    def define(self, name: str, data: np.ndarray | None = None) -> Value:
        if name in self.names.maps[0]:
            raise ModelError(f"tensor {name!r} is written twice")
        value = Value(UNKNOWN if data is None else TensorType(data.dtype, data.shape), self.prefix + name, data)
        if name:
            self.names[name] = value
        return value

    def find(self, name: str, user: str) -> Any:
        if name and name not in self.names:
            raise ModelError(f"{user}: nothing writes the tensor {name!r}")
        return self.names.get(name)

    def attributes_of(self, node: Message) -> dict[str, Message]:
        given = {a.name: self.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        return {name: attribute for name, attribute in given.items() if attribute}


class _Reader:
    def __init__(self, model: Message, storage: Storage) -> None:
        self.storage = storage
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.sizes: dict[Message, int] = {}
        self.calls: list[str] = []  # for each function that is inlined, the prefix of its tensors' names

    def graph(self, graph: Message, scope: _Scope) -> Graph:
        stored = [(tensor.name, self.storage.dense(tensor)) for tensor in graph.initializer]
        stored += [(t.values and t.values.name, self.storage.sparse(t)) for t in graph.sparse_initializer]
        for name, data in dict(stored).items():
            scope.define(name, data)
        constants = set(scope.names.maps[0])
        inputs = [scope.define(info.name) for info in graph.input if info.name not in constants]
        nodes = self.nodes(graph.node, scope)
        outputs = [scope.find(info.name, "graph output") for info in graph.output]
        if None in outputs:
            raise ModelError(f"an output of graph {graph.name!r} is missing")
        return Graph(inputs, outputs, _sorted(nodes), graph.name)

    def size(self, body: Message, scope: _Scope) -> int:
        """How many nodes a graph or function has once its calls are inlined."""
        if body not in self.sizes:
            parts = [self.function(node) for node in body.node] + [a.g for node in body.node for a in node.attribute]
            self.sizes[body] = len(body.node) + sum(self.size(part, scope.inner()) for part in parts if part)
        return self.sizes[body]

    def function(self, node: Message) -> Message | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def nodes(self, protos: Sequence[Message], scope: _Scope) -> list[Node]:
        # Every result is named before any node is built, since the file need not be in order.
        pending = []
        for proto in protos:
            if proto.op_type == "Constant" and not _domain(proto.domain) and len(proto.output) == 1:
                scope.define(proto.output[0], self.constant(proto, scope))
            else:
                pending.append((proto, [scope.define(name) for name in _trimmed(proto.output)]))
        nodes = []
        for proto, outputs in pending:
            name = scope.prefix + (proto.name or next(filter(None, proto.output), ""))
            inputs = [scope.find(each, f"{proto.op_type} {name!r}") for each in proto.input]
            if function := self.function(proto):
                nodes += self.inline(function, scope.attributes_of(proto), inputs, outputs, name, scope)
            else:
                nodes.append(self.node(proto, _trimmed(inputs), outputs, name, scope))
        return nodes

    def node(self, proto: Message, inputs: list[Any], outputs: list[Value], name: str, scope: _Scope) -> Node:
        domain = _domain(proto.domain)
        op = ".".join(filter(None, ["onnx", domain, proto.op_type]))
        if domain not in scope.opsets:
            raise ModelError(f"{op} {name!r}: the model does not import the operator set {domain or 'ai.onnx'!r}")
        attrs = {key: self.attribute(attribute, scope, domain) for key, attribute in scope.attributes_of(proto).items()}
        node = Node(op, inputs, outputs, {"opset": scope.opsets[domain]} | attrs, name)
        if node.subgraphs:
            captured = close(node.subgraphs)
            node.inputs, node.attrs["captured"] = inputs + captured, len(captured)
        return node

    def inline(
        self,
        function: Message,
        attributes: dict[str, Message],
        inputs: list[Value | None],
        outputs: list[Value],
        name: str,
        caller: _Scope,
    ) -> list[Node]:
        what = f"function {function.name!r}"
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ModelError(f"{name!r} has more inputs or outputs than {what}")
        attributes = {default.name: default for default in function.attribute_proto} | attributes
        if any(attribute.g for attribute in attributes.values()):
            raise ModelError(f"{what} takes a graph as an attribute, which is not supported")
        scope = caller.inner(
            opsets=caller.opsets | _opsets(function.opset_import),
            names=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs))),
            attributes=attributes,
            prefix=f"{name}/",
        )
        self.calls.append(scope.prefix)
        nodes = self.nodes(function.node, scope)
        results = [scope.find(each, what) for each in function.output]
        return nodes + [Node("onnx.Identity", [x], [y], {"opset": 1}, name) for x, y in zip(results, outputs)]

    def constant(self, proto: Message, scope: _Scope) -> np.ndarray:
        for attribute in scope.attributes_of(proto).values():
            if (kind := ATTRIBUTE_FIELDS.get(attribute.type, "")) in CONSTANT_TYPES:
                return np.asarray(self.attribute(attribute, scope), CONSTANT_TYPES[kind])
        raise ModelError(f"onnx.Constant {proto.output[0]!r} has no value")

    def attribute(self, attribute: Message, scope: _Scope, domain: str = "") -> Any:
        kind = ATTRIBUTE_FIELDS.get(attribute.type)
        if kind is None or (content := getattr(attribute, kind)) is None:
            raise ModelError(f"attribute {attribute.name!r} is empty, or its type ({attribute.type}) is not supported")
        match kind:
            case "t":
                return self.storage.dense(content)
            case "sparse_tensor":
                return self.storage.sparse(content)
            case "g":
                return self.graph(content, scope.inner(names=scope.names.new_child()))
            case "tp":
                return type_name(content)
            case "floats" | "ints":
                numbers = np.asarray(content, CONSTANT_TYPES[kind])
                return numbers if domain == "ai.onnx.ml" else tuple(numbers.tolist())
            case "strings":
                return tuple(content)
        return content


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Sequence[Message]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    if not 1 <= opsets.get("", 1) <= NEWEST_OPSET:
        raise ModelError(f"ONNX opset {opsets['']} is not supported; the newest that strop knows is {NEWEST_OPSET}")
    return opsets


def _trimmed(items: Sequence[Any]) -> list[Any]:
    """A node's inputs or outputs, without the optional ones that are left out at the end."""
    return list(items[: max((i + 1 for i, item in enumerate(items) if item not in (None, "")), default=0)])


def _sorted(nodes: list[Node]) -> list[Node]:
    """The nodes in an order in which they can run, and otherwise in the file's."""
    positions = {node: i for i, node in enumerate(nodes)}
    waiting = [
        {positions[x.producer] for x in node.inputs if x is not None and x.producer in positions} for node in nodes
    ]
    readers: list[list[int]] = [[] for _ in nodes]
    for i, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(i)
    ready, order = [i for i, sources in enumerate(waiting) if not sources], []
    while ready:
        done = heapq.heappop(ready)
        order.append(nodes[done])
        for i in readers[done]:
            waiting[i].remove(done)
            if not waiting[i]:
                heapq.heappush(ready, i)
    if len(order) < len(nodes):
        raise ModelError(f"the graph has a cycle, before {next(n for n, left in zip(nodes, waiting) if left)}")
    return order

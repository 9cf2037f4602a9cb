"""A TFLite or Circle file as a graph of its own operators."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from strop import limits
from strop.errors import ModelError
from strop.formats.flatbuffer import Table, refuse_newer
from strop.formats.tflite import metadata, storage
from strop.formats.tflite.assumptions import RECURRENT, honoring_quantization
from strop.formats.tflite.batches import has_fixed_batch
from strop.formats.tflite.buffers import Buffers
from strop.formats.tflite.operators.user_defined import USERS
from strop.formats.tflite.records import CUSTOM, VARIABLE, FileGraph, FileNode, FileTensor, pick, variable_name
from strop.formats.tflite.schema import dialect
from strop.ir import Graph, Node, Quantization, TensorType, Value, Variable, symbol
from strop.ir.check import check_type
from strop.operators.registry import DECOMPOSITIONS
from strop.storage.external import Folder

REMEDIES = {
    f"{CUSTOM}Flex": "Flex operators need TensorFlow; convert the model with builtin operators only",
    f"{CUSTOM}edgetpu-custom-op": "the model is compiled for the Edge TPU; use the file from before that step",
    "tflite.HASHTABLE": "strop has no hash tables or strings",
    CUSTOM: "add a custom operator with strop.custom_operator",
}


def read(data: bytes, folder: Folder | None = None) -> Graph:
    return _File(data, folder).graph()


class _File:
    def __init__(self, data: bytes, folder: Folder | None) -> None:
        self.data, self.folder = data, folder or Folder()
        self.dialect = dialect("circle" if data[4:8] == b"CIR0" else "tflite")
        self.model = self.dialect.schema.read(data, "Model")
        self.buffers = Buffers(data, self.model, self.folder)
        self.subgraphs: tuple[Table, ...] = self.model["subgraphs"] or ()
        self.operators = [self.operator_name(code) for code in self.model["operator_codes"] or ()]
        self.graphs: dict[int, FileGraph] = {}
        self.open: list[int] = []
        # Old files never set has_rank, so there an empty shape is a scalar's.
        self.marks_ranks = any(tensor["has_rank"] for graph in self.subgraphs for tensor in graph["tensors"] or ())

    def graph(self) -> Graph:
        if not self.subgraphs:
            raise ModelError("the file has no graph")
        remedies = self.check_support()
        signatures = {
            table["signature_key"] or "": self.signature(table) for table in self.model["signature_defs"] or ()
        }
        self.roots = {0, *[signature["subgraph"] for signature in signatures.values()]}
        main = self.subgraph(0)
        entered = {key: self.subgraph(signature["subgraph"]) for key, signature in signatures.items()}
        attachments = {m["name"] or "": self.buffers.numbered(m["buffer"]) for m in self.model["metadata"] or ()}
        archive = metadata.find_archive(self.data)
        described = {
            "format": self.dialect.name,
            "description": self.model["description"] or "",
            "signatures": signatures,
            "remedies": remedies,
            "fixed_batch": has_fixed_batch(main),
            "subgraphs": [self.describe(subgraph) for subgraph in self.subgraphs],
            **self.folder.metadata(),
            **metadata.describe_use(attachments.get("TFLITE_METADATA"), archive, [x.name for x in main.inputs]),
        }
        nodes = [node for graph in self.graphs.values() for node in graph.nodes]
        if any(node.op in USERS or _is_unseeded(node) for node in nodes):
            described["cacheable"] = False  # the file's bytes do not settle the code
        entries: dict[str, Graph] = {key: replace(graph, metadata=described) for key, graph in entered.items()}
        return replace(main, metadata=described, entries=entries, attachments=attachments, archive=archive)

    def operator_name(self, code: Table) -> str:
        numbers = code["deprecated_builtin_code"], code["builtin_code"]
        number = min(numbers) if min(numbers) < 0 else max(numbers)
        name = self.dialect.operators.get(number, f"tflite.builtin_{number}")
        return f"{CUSTOM}{code['custom_code']}" if name == "tflite.CUSTOM" else name

    def check_support(self) -> list[str]:
        """The remedies for the file's unsupported operators. An unsupported type raises, naming those operators too."""
        used = {self.name_of(operator) for graph in self.subgraphs for operator in graph["operators"] or ()}
        missing = sorted(used - DECOMPOSITIONS.keys())
        remedies = {next((text for start, text in REMEDIES.items() if op.startswith(start)), "") for op in missing}
        tensors = [tensor for graph in self.subgraphs for tensor in graph["tensors"] or ()]
        if odd := [f"{t['name']!r} ({t['type']})" for t in tensors if t["type"] in storage.UNSUPPORTED]:
            problems = [f"unsupported operators: {', '.join(missing)}"] if missing else []
            shown = [*odd[:4], "..."] if len(odd) > 4 else odd
            problems.append(f"tensors of unsupported types: {', '.join(shown)}")
            raise ModelError("; ".join(problems + sorted(remedies - {""})))
        return sorted(remedies - {""})

    def name_of(self, operator: Table) -> str:
        return pick(self.operators, operator["opcode_index"], "operator code")

    def signature(self, table: Table) -> dict[str, Any]:
        subgraph = pick(self.subgraphs, table["subgraph_index"], "subgraph")
        signature = {"subgraph": table["subgraph_index"]}
        for side in ("inputs", "outputs"):
            signature[side] = {item["name"] or "": item["tensor_index"] for item in table[side] or ()}
            if not set(signature[side].values()) <= set(subgraph[side] or ()):
                raise ModelError(f"signature {table['signature_key']!r} names {side} that its graph does not have")
        return signature

    def describe(self, subgraph: Table) -> dict[str, Any]:
        return {
            "inputs": subgraph["inputs"] or (),
            "outputs": subgraph["outputs"] or (),
            "tensors": [metadata.describe_tensor(tensor) for tensor in subgraph["tensors"] or ()],
            "operators": [
                (self.name_of(op), op["inputs"] or (), op["outputs"] or ()) for op in subgraph["operators"] or ()
            ],
        }

    def subgraph(self, index: int) -> FileGraph:
        if index in self.open:
            raise ModelError(f"subgraph {index} calls itself")
        if len(self.open) > limits.max_nesting:
            raise ModelError(f"subgraphs nest deeper than strop.limits.max_nesting ({limits.max_nesting})")
        if index not in self.graphs:
            self.open.append(index)
            self.graphs[index] = _Subgraph(self, index).graph()
            self.open.pop()
        return self.graphs[index]


class _Subgraph:
    def __init__(self, file: _File, index: int) -> None:
        self.file, self.index = file, index
        self.table = pick(file.subgraphs, index, "subgraph")
        self.variables: dict[int, Variable] = {}
        self.read_variables: set[int] = set()
        self.nodes: list[Node] = []
        self.tensors = [self.tensor(i, tensor) for i, tensor in enumerate(self.table["tensors"] or ())]

    def graph(self) -> FileGraph:
        inputs = [self.define(i) for i in self.table["inputs"] or ()]
        usual = self.declare_inputs(inputs) if self.index in self.file.roots else {}
        for position, operator in enumerate(self.table["operators"] or ()):
            try:
                node = self.node(operator)
                self.nodes += honoring_quantization(node, self.file.dialect.name == "circle")
            except ModelError as error:
                raise ModelError(f"{self.file.name_of(operator)} (operator {position}): {error}") from error
        outputs = [self.use(i) for i in self.table["outputs"] or ()]
        return FileGraph(list(inputs), outputs, self.nodes, self.table["name"] or "", usual, tensors=self.tensors)

    def tensor(self, index: int, table: Table) -> FileTensor:
        try:
            dtype, shape = storage.dtype_of(table["type"]), table["shape"] or ()
            check_type(type := TensorType(dtype, shape), "it")
            if dtype.kind in "iu" and table["quantization"]:
                type = TensorType(dtype, shape, self.quantization(table["quantization"], shape))
            if not table["is_variable"]:
                return FileTensor(type, index, table, *self.file.buffers.constant(table, type))
            self.file.buffers.allocate(type)
        except ModelError as error:
            raise ModelError(f"tensor {index} {table['name']!r}: {error}") from error
        zero = type.quantization.zero_point.flat[0] if type.quantization and dtype == np.int8 else 0
        initial = np.broadcast_to(np.asarray(zero).astype(dtype), shape)
        self.variables[index] = Variable(variable_name(self.index, index), initial)
        return FileTensor(type, index, table, initial)

    def quantization(self, table: Table, shape: tuple[int, ...]) -> Quantization | None:
        refuse_newer(table, "its quantisation parameters")
        scale, zero_point, axis = table["scale"], table["zero_point"], table["quantized_dimension"]
        if table["details"] and table["details"][0] != "CustomQuantization":
            return self.blockwise(table["details"][0], table["details"][1], shape)
        if scale is None or not scale.size:
            return None
        zero_point = np.zeros(1, np.int64) if zero_point is None or not zero_point.size else zero_point
        axis = axis if len(shape) > 1 else 0  # old converters gave a bias its weights' axis
        if zero_point.size not in (1, scale.size):
            raise ModelError(f"it has {scale.size} scales but {zero_point.size} zero points")
        if scale.size > 1 and not (0 <= axis < len(shape) and shape[axis] == scale.size):
            raise ModelError(f"it has {scale.size} scales for axis {axis} of {list(shape)}")
        if not np.isfinite(scale).all() or (zero_point != zero_point.astype(np.int32)).any():
            raise ModelError("a scale is not finite, or a zero point is out of range")
        return Quantization(scale, zero_point, axis)

    def blockwise(self, kind: str, details: Table, shape: tuple[int, ...]) -> Quantization:
        if kind != "BlockwiseQuantization" or not shape:
            raise ModelError(f"quantisation of kind {kind} is not supported")
        refuse_newer(details, "its quantisation parameters")
        block = details.get("block_shape") or (*[1] * (len(shape) - 1), details["block_size"])
        if len(block) != len(shape) or min(block) < 1:
            raise ModelError(f"blocks of {list(block)} do not suit {list(shape)}")
        counts = [-(-size // step) for size, step in zip(shape, block)]
        axis = max(range(len(shape)), key=lambda i: (block[i], i))

        def per_block(index: int) -> np.ndarray:
            table = pick(self.table["tensors"], index, "tensor")
            check_type(type := TensorType(storage.dtype_of(table["type"]), table["shape"] or ()), f"tensor {index}")
            data = self.file.buffers.constant(table, type)[0]
            if data is None or data.size != math.prod(counts) or data.dtype.kind == "c":
                raise ModelError(f"tensor {index} is not a constant with one number for each of its {counts} blocks")
            self.file.buffers.allocate(TensorType(np.int64, (*shape[:axis], counts[axis], *shape[axis + 1 :])))
            places = [np.arange(n) if i == axis else np.arange(shape[i]) // block[i] for i, n in enumerate(counts)]
            return data.reshape(counts)[np.ix_(*places)]

        zero_point = per_block(details["zero_points"]) if details["zero_points"] >= 0 else 0
        return Quantization(per_block(details["scales"]), zero_point, axis, block[axis])

    def declare_inputs(self, inputs: list[FileTensor]) -> dict[str, int]:
        """Make a symbol of each size that may vary, and return the sizes declared for them."""
        usual: dict[str, int] = {}
        names = Counter(value.name for value in inputs)
        for position, value in enumerate(inputs):
            if not value.name or names[value.name] > 1:  # inputs are passed and resized by name
                value.name = f"{value.name or 'input'}{position}"
            shape: list[Any] = list(value.shape)
            for axis, (size, mark) in enumerate(zip(shape, value.table["shape_signature"] or ())):
                if mark == -1:
                    shared = axis == 0 and usual.get("batch", max(size, 1)) == max(size, 1)
                    name = "batch" if shared else f"input{position}_dim{axis}"
                    shape[axis], usual[name] = symbol(name), max(size, 1)
            ranked = bool(shape) or value.table["has_rank"] or not self.file.marks_ranks
            value.type = TensorType(value.dtype, shape, value.quantization, ranked)
        return usual

    def define(self, index: int) -> FileTensor:
        """A new value for a tensor that is being written."""
        old = pick(self.tensors, index, "tensor")
        if index in self.read_variables:
            raise ModelError(f"it overwrites the variable tensor {old.name!r}, which is not supported")
        self.variables.pop(index, None)
        self.tensors[index] = FileTensor(old.type, index, old.table)
        return self.tensors[index]

    def use(self, index: int, owned: bool = False) -> Value:
        value = pick(self.tensors, index, "tensor")
        if index not in self.variables:
            return value
        self.read_variables.add(index)
        # It has no name or index, so that a request for the tensor is not answered with its first value.
        first = FileTensor(value.type, None, value.table, value.data)
        first.name = ""
        if owned:
            return first
        current = FileTensor(value.type, index, value.table)
        self.nodes.append(Node(VARIABLE, [first], [current], {"variables": {0: self.variables[index]}}, value.name))
        return current

    def node(self, operator: Table) -> Node:
        op, indices = self.file.name_of(operator), operator["inputs"] or ()
        attrs = self.options(op, operator)
        stateful = op.endswith(RECURRENT) and not op.startswith(CUSTOM)
        inputs = [None if i == -1 else self.use(i, stateful) for i in indices]
        if stateful:
            attrs["variables"] = {
                position: self.variables[i] for position, i in enumerate(indices) if i in self.variables
            }
        if intermediates := operator["intermediates"] or ():
            attrs["intermediates"] = tuple(self.intermediate(i) for i in intermediates)
        outputs: list[Value] = [self.define(i) for i in operator["outputs"] or ()]
        version = self.file.model["operator_codes"][operator["opcode_index"]]["version"]
        return FileNode(op, inputs, outputs, attrs, outputs[0].name if outputs else "", version, intermediates)

    def intermediate(self, index: int) -> TensorType:
        """The type of an intermediate tensor. Its quantisation counts even where it is declared as float."""
        value = pick(self.tensors, index, "tensor")
        table = value.table["quantization"]
        return TensorType(value.dtype, value.shape, table and self.quantization(table, value.table["shape"] or ()))

    def options(self, op: str, operator: Table) -> dict[str, Any]:
        if op.startswith(CUSTOM):
            offset, size = operator["large_custom_options_offset"], operator["large_custom_options_size"]
            return {"custom_options": bytes(self.file.buffers.inline_or_past(operator["custom_options"], offset, size))}
        for field in ("builtin_options", "builtin_options_2"):
            if op in DECOMPOSITIONS and operator[field]:
                refuse_newer(operator[field][1], "its options")
        if op not in self.file.dialect.options:
            return {}
        field, table = self.file.dialect.options[op]
        kind, given = operator[field] or (None, {})
        attrs: dict[str, Any] = {}
        for name, value in (given if kind == table else self.file.dialect.schema.defaults(table)).items():
            if name.endswith("subgraph_index"):
                attrs[name.removesuffix("_index")] = self.file.subgraph(value)
            elif name == "branch_subgraph_indices":
                attrs.update({f"branch_{i}": self.file.subgraph(index) for i, index in enumerate(value or ())})
            elif name != "quant_spec" or value:  # Circle lacks the field, and a node reads the same in both
                attrs[name] = bytes(value) if isinstance(value, memoryview) else value
        return attrs


def _is_unseeded(node: Node) -> bool:
    return node.attrs.get("seed") == node.attrs.get("seed2") == 0

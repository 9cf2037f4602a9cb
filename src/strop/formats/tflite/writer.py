"""A graph as a TFLite or Circle file."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.flatbuffer import Table
from strop.formats.packed import pack_bits
from strop.formats.tflite import storage
from strop.formats.tflite.records import CUSTOM, VARIABLE, FileGraph, FileTensor, stored_type
from strop.formats.tflite.schema import dialect
from strop.ir import Expr, Graph, Node, Quantization, TensorType, Value
from strop.ir.dims import evaluate, symbols_of
from strop.operators.tape import Rounding

MAX_INLINE_BYTES = 1 << 30  # a flatbuffer cannot reach 2 GB, so more than this goes after it
ALIGNMENT = 16
LEAST_VERSIONS = {"tflite.BROADCAST_TO": 2}


def write(graph: Graph, circle: bool = False, rounding: Rounding = "reference") -> bytes:
    """The graph as a TFLite or Circle file.

    `rounding` says which integer results quantised layers are to give where they become other operators.
    """
    return _File("circle" if circle else "tflite").write(as_builtins(graph, circle, rounding))


def as_builtins(graph: Graph, circle: bool = False, rounding: Rounding = "reference") -> Graph:
    """The graph itself if the format has all its operators, else a translation."""
    own = set(dialect("circle" if circle else "tflite").operators.values())
    nodes = [node for entry in (graph, *graph.entries.values()) for node in entry.walk()]
    if all(node.op in own or node.op.startswith(CUSTOM) or node.op == VARIABLE for node in nodes):
        return graph
    from strop.formats.tflite.writing import translate

    entries = {key: translate(entry, own, rounding) for key, entry in graph.entries.items()}
    main = next((entries[key] for key, entry in graph.entries.items() if entry.nodes is graph.nodes), None)
    return replace(main or translate(graph, own, rounding), entries=entries)


class _File:
    def __init__(self, name: str) -> None:
        self.dialect = dialect(name)
        self.numbers = {op: number for number, op in self.dialect.operators.items()}
        self.codes: dict[tuple[str, int], int] = {}
        self.buffers: dict[bytes, int] = {b"": 0}
        self.subgraphs: list[_Subgraph] = []
        self.places: dict[Any, int] = {}

    def write(self, graph: Graph) -> bytes:
        self.subgraph(graph)
        attachments = graph.attachments if isinstance(graph, FileGraph) else {}
        model = {
            "version": 3 if self.dialect.name == "tflite" else 0,
            "description": graph.metadata.get("description", "Written by strop"),
            "signature_defs": [self.signature(graph, key, entry) for key, entry in graph.entries.items()],
            "metadata": [{"name": name, "buffer": self.buffer(data)} for name, data in attachments.items()],
            "subgraphs": [subgraph.table for subgraph in self.subgraphs],
            "operator_codes": [self.operator_code(op, version) for op, version in self.codes],
        }
        return b"".join([*self.with_buffers(model), graph.archive if isinstance(graph, FileGraph) else b""])

    def with_buffers(self, model: Table) -> list[bytes]:
        def flatbuffer(buffers: list[Table]) -> bytes:
            return self.dialect.schema.write(model | {"buffers": [{}, *buffers]}, "Model")

        contents = list(self.buffers)[1:]
        if sum(map(len, contents)) <= MAX_INLINE_BYTES:
            return [flatbuffer([{"data": data} for data in contents])]
        # Offsets have a fixed width, so a draft tells how long the flatbuffer will be.
        end, parts, buffers = len(flatbuffer([{"offset": 1, "size": 1}] * len(contents))), [], []
        for data in contents:
            parts += [bytes(-end % ALIGNMENT), data]
            buffers.append({"offset": end + len(parts[-2]), "size": len(data)})
            end += len(parts[-2]) + len(data)
        return [flatbuffer(buffers), *parts]

    def subgraph(self, graph: Graph) -> int:
        # An entry point may be a copy of another graph that differs only in its metadata.
        key = (*graph.inputs, None, *graph.nodes, None, *graph.outputs)
        if key not in self.places:
            self.places[key] = len(self.subgraphs)
            self.subgraphs.append(subgraph := _Subgraph(self, graph))
            subgraph.fill()
        return self.places[key]

    def signature(self, graph: Graph, key: str, entry: Graph) -> Table:
        index = self.subgraph(entry)
        known = graph.metadata.get("signatures", {}).get(key)
        table: Table = {"signature_key": key, "subgraph_index": index}
        for side, values in (("inputs", entry.inputs), ("outputs", entry.outputs)):
            places = self.subgraphs[index].table[side]
            named = known[side] if known else {x.name or f"{side[:-1]}{i}": places[i] for i, x in enumerate(values)}
            # A signature that was read has the tensors' numbers, and one that was made has the tensors.
            numbers = {name: places[values.index(x)] if isinstance(x, Value) else x for name, x in named.items()}
            table[side] = [{"name": name, "tensor_index": number} for name, number in numbers.items()]
        return table

    def buffer(self, data: Any) -> int:
        return self.buffers.setdefault(bytes(data), len(self.buffers))

    def operator_code(self, op: str, version: int) -> Table:
        custom = op.startswith(CUSTOM)
        number = self.numbers["tflite.CUSTOM" if custom else op]
        return {
            "deprecated_builtin_code": min(number, 127),
            "builtin_code": number,
            "version": version,
            "custom_code": op.removeprefix(CUSTOM) if custom else None,
        }


class _Subgraph:
    def __init__(self, file: _File, graph: Graph) -> None:
        self.file, self.graph = file, graph
        self.own = graph.tensors if isinstance(graph, FileGraph) else []
        self.tensors: list[Table] = [{} for _ in self.own]
        self.own_places = {id(value.table): index for index, value in enumerate(self.own)}
        self.places: dict[Value, int] = {}
        self.table: Table = {"name": graph.name or None, "tensors": self.tensors}

    def fill(self) -> None:
        graph = self.graph
        for value in self.own:
            self.tensor(value)
        self.table["inputs"] = [self.tensor(value) for value in graph.inputs]
        self.table["operators"] = []
        for node in graph.nodes:
            try:
                self.operator(node)
            except ModelError as error:
                raise ModelError(f"cannot write {node} as {self.file.dialect.name}: {error}") from error
        self.table["outputs"] = [self.tensor(value) for value in graph.outputs]

    def operator(self, node: Node) -> None:
        if node.op == VARIABLE:
            self.places[node.output] = self.tensor(node.inputs[0], variable=True)
            return
        attrs = dict(node.attrs)
        variables, intermediates = attrs.pop("variables", ()), attrs.pop("intermediates", ())
        code = node.op, getattr(node, "version", LEAST_VERSIONS.get(node.op, 1))
        kept = getattr(node, "intermediates", ()) if self.own else ()
        self.table["operators"].append(
            {
                "opcode_index": self.file.codes.setdefault(code, len(self.file.codes)),
                "inputs": [-1 if x is None else self.tensor(x, i in variables) for i, x in enumerate(node.inputs)],
                "outputs": [self.tensor(value) for value in node.outputs],
                "intermediates": kept or [self.tensor(Value(type)) for type in intermediates] or None,
                **self.options(node.op, attrs),
            }
        )

    def options(self, op: str, attrs: dict[str, Any]) -> Table:
        if op not in self.file.dialect.options:
            if unknown := attrs.keys() - {"custom_options"}:
                raise ModelError(f"it has no attribute {', '.join(sorted(unknown))}")
            return attrs
        fields: Table = {}
        for name, attr in attrs.items():
            if not isinstance(attr, Graph):
                fields[name] = attr
            elif name.startswith("branch_"):
                fields.setdefault("branch_subgraph_indices", []).append(self.file.subgraph(attr))
            else:
                fields[f"{name}_index"] = self.file.subgraph(attr)
        field, table = self.file.dialect.options[op]
        return {field: (table, fields)}

    def tensor(self, value: Value, variable: bool = False) -> int:
        if value in self.places:
            return self.places[value]
        if isinstance(value, FileTensor) and id(value.table) in self.own_places:
            index = self.places[value] = self.own_places[id(value.table)]
            self.tensors[index] = self.redeclare(value)
        else:
            index = self.places[value] = len(self.tensors)
            self.tensors.append({})  # before any tensors that hold its scales
            self.tensors[index] = self.declare(value, variable)
        return index

    def redeclare(self, value: FileTensor) -> Table:
        """The file's own record, brought up to date with any change to the value."""
        old, original = value.table, value.data is value.original
        kept = {key: old[key] for key in ("shape_signature", "has_rank")} | {"name": value.name or old["name"]}
        if value.dtype.kind not in "iu" or (value.quantization and value.quantization.block_size):
            kept["quantization"] = old["quantization"]
        elif old["quantization"]:
            ranges = {key: old["quantization"][key] for key in ("min", "max")}
            kept["quantization"] = ranges | (self.quantization(value.quantization) or {})
        if original and not old["is_variable"]:
            kept |= {"type": old["type"], "sparsity": old["sparsity"], "buffer": self.file.buffer(value.stored)}
        return self.declare(value, old["is_variable"], kept)

    def declare(self, value: Value, variable: bool, kept: Table | None = None) -> Table:
        kept = kept or {}
        sizes = dict.fromkeys(symbols_of(value.shape), 1) | self.graph.usual
        signature = [-1 if isinstance(dim, Expr) else dim for dim in value.shape]
        table: Table = {
            "name": value.name or f"tensor{len(self.tensors) - 1}",
            "type": self.type_name(value),
            "shape": [max(evaluate(dim, sizes), 0) for dim in value.shape],
            "shape_signature": signature if -1 in signature else None,
            "has_rank": value.type.ranked,
            "is_variable": variable,
        }
        if "quantization" not in kept:
            table["quantization"] = self.quantization(value.quantization)
        if "buffer" not in kept and value.data is not None and not variable:
            bits = storage.PACKED.get(str(table["type"]))
            table["buffer"] = self.file.buffer(pack_bits(value.data, bits) if bits else value.data.tobytes())
        return table | kept

    def type_name(self, value: Value) -> str:
        name = stored_type(value)
        if name in storage.GGML or (isinstance(value, FileTensor) and storage.dtype_of(name) != value.dtype):
            name = value.dtype.name.upper()
        if name not in self.file.dialect.schema.enums["TensorType"].values():
            raise ModelError(f"the format has no type {name} for tensor {value.name!r}")
        return name

    def quantization(self, quantization: Quantization | None) -> Table | None:
        if quantization is None:
            return None
        scale, zero_point, axis = quantization.scale, quantization.zero_point, quantization.axis
        if not quantization.block_size:
            return {"scale": scale, "zero_point": zero_point, "quantized_dimension": axis}
        if axis % scale.ndim != scale.ndim - 1:
            raise ModelError("the format has quantisation blocks along the last axis only")
        half = scale.astype(np.float16)
        details = {
            "scales": self.constant(half if np.array_equal(half, scale) else scale),
            "zero_points": self.constant(zero_point.astype(np.int32)) if zero_point.any() else -1,
            "block_size": quantization.block_size,
        }
        return {"details": ("BlockwiseQuantization", details)}

    def constant(self, data: np.ndarray) -> int:
        return self.tensor(Value(TensorType(data.dtype, data.shape), data=data))

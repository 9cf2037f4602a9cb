"""Quantising only the weights of matrix products and look-up tables, which is what transformers mostly are."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from strop.errors import ModelError
from strop.formats.packed import pack_bits
from strop.ir import Graph, Node, Quantization, Value
from strop.operators.registry import constant
from strop.quantizer.blocks import BLOCK, Blocks, quantize_blocks
from strop.quantizer.network import LEAST_TABLE, is_look_up, is_matrix
from strop.quantizer.onnx.nodes import DENSE, make
from strop.runtime.model import load
from strop.terminal import track, working

FULLY_CONNECTED = "tflite.FULLY_CONNECTED"
DEEPEST = 4096  # inputs whose correlations are kept together
VOCABULARY = 8  # a layer with this many times more outputs than inputs scores a vocabulary, and keeps 8 bits
TABLE_BLOCK = 64  # at 8 bits, larger blocks lose next to nothing
INT8_PRODUCTS = 4  # MatMulNBits' `accuracy_level` that lets a runtime round its input to 8 bits, in blocks


def quantize_weights(graph: Graph, bits: int, samples: Iterable[list[np.ndarray]] | None, **options: Any) -> Graph:
    """`graph` is one that a dialect has prepared."""
    layers = [node for node in graph.nodes if _has_matrix(node)]
    if not layers:
        raise ModelError("no matrix product has float weights; for convolutions, give --data and leave out --weights")
    moments = {} if samples is None else _input_moments(graph, layers, samples, options)
    tables = [node.inputs[0].data for node in graph.nodes if _is_look_up(node)]
    writer = _OnnxBlocks(tables)
    nodes: list[Node] = []
    for node in track("Rounding weights", graph.nodes, len(graph.nodes)):
        if not _has_matrix(node):
            nodes += writer.look_up(node) if _is_look_up(node) else [node]
            continue
        weights, parts = node.inputs[1].data, moments.get(node.inputs[0])
        own_bits = 8 if len(weights) >= VOCABULARY * weights.shape[1] and len(weights) > LEAST_TABLE else bits
        nodes += (writer.product if node.op == DENSE else _tflite_product)(node, own_bits, parts)
    opsets = {"opsets": graph.metadata["opsets"] | {"com.microsoft": 1}} if "opsets" in graph.metadata else {}
    return replace(graph, nodes=nodes, metadata=graph.metadata | opsets)


def _has_matrix(node: Node) -> bool:
    return node.op in (DENSE, FULLY_CONNECTED) and is_matrix(node.inputs[1])


def _is_look_up(node: Node) -> bool:
    return node.op == "onnx.Gather" and is_look_up(node) and node.inputs[0].shape[1] % TABLE_BLOCK == 0


def _input_moments(graph: Graph, layers: list[Node], samples: Iterable[Any], options: Any) -> dict[Value, list[Any]]:
    """For each layer's input, the sums of outer products of its parts."""
    depths = {node.inputs[0]: node.inputs[1].shape[1] for node in layers}
    sums = {
        x: [np.zeros((min(DEEPEST, n - i),) * 2, np.float32) for i in range(0, n, DEEPEST)] for x, n in depths.items()
    }
    with working("Compiling the float model"):
        model = load(graph.with_outputs(list(sums)), **options)
    for sample in samples:
        model.reset()
        for (x, parts), array in zip(sums.items(), model.run(*sample)):
            rows = np.nan_to_num(array.reshape(-1, depths[x]), posinf=0, neginf=0)
            for i, total in enumerate(parts):
                part = rows[:, i * DEEPEST : (i + 1) * DEEPEST]
                total += part.T @ part
    return sums


def _blocks(weights: np.ndarray, bits: int, parts: list[np.ndarray] | None, **layout: Any) -> Blocks:
    if parts is None:
        return quantize_blocks(weights, bits, **layout)
    columns = np.split(weights, range(DEEPEST, weights.shape[1], DEEPEST), 1)
    codes, scales, blocks = zip(*[quantize_blocks(w, bits, moments=part, **layout) for w, part in zip(columns, parts)])
    return Blocks(np.hstack(codes), np.hstack(scales), blocks[0])


def _tflite_product(node: Node, bits: int, parts: list[np.ndarray] | None) -> list[Node]:
    """LiteRT has blocks only at 4 bits, whole, and with positive scales. Otherwise a row is one block of 8 bits."""
    weights = node.inputs[1].data
    if bits == 4 and weights.shape[1] % BLOCK == 0:
        blocks = _blocks(weights, bits, parts, positive=True)
        scales = np.maximum(blocks.scales, np.finfo(np.float16).smallest_subnormal)
        stored = constant(blocks.codes, ml_dtypes.int4, Quantization(scales, 0, 1, BLOCK))
    else:
        blocks = quantize_blocks(weights, 8, weights.shape[1], parts[0] if parts and len(parts) == 1 else None)
        stored = constant(blocks.codes, quantization=Quantization(np.where(blocks.scales, blocks.scales, 1).ravel()))
    attrs = node.attrs | {"asymmetric_quantize_inputs": True}
    return [replace(node, inputs=[node.inputs[0], stored, *node.inputs[2:]], attrs=attrs)]


class _OnnxBlocks:
    """Writes ONNX Runtime's operators. A table that is also a layer's weights is stored once."""

    def __init__(self, tables: list[np.ndarray]) -> None:
        self.tables = tables
        self.stored: dict[int, tuple[Value, Value]] = {}

    def product(self, node: Node, bits: int, parts: list[np.ndarray] | None) -> list[Node]:
        x, weights, bias = node.inputs
        outputs, depth = weights.shape
        nodes: list[Node] = []
        if (table := next((each for each in self.tables if np.array_equal(each, weights.data)), None)) is None:
            block, (codes, scales) = BLOCK, _stored(nodes, _blocks(weights.data, bits, parts), bits)
        else:
            bits, block, (codes, scales) = 8, TABLE_BLOCK, self._table(nodes, table)
        attrs = {"K": depth, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": INT8_PRODUCTS}
        # With its optimiser off, ONNX Runtime packs constant codes wrongly if their scales are not constants too.
        codes = make(nodes, "Reshape", codes, np.array([outputs, -1, block * bits // 8]))
        product = make(nodes, "com.microsoft.MatMulNBits", x, codes, scales, **attrs, opset=1)
        if bias.data.any():
            make(nodes, "Add", product, bias)
        return _in_place_of(node, nodes)

    def look_up(self, node: Node) -> list[Node]:
        table, indices = node.inputs
        nodes: list[Node] = []
        codes, scales = self._table(nodes, table.data)
        attrs = {"bits": 8, "block_size": TABLE_BLOCK, "gather_axis": 0, "quantize_axis": 1}
        make(nodes, "com.microsoft.GatherBlockQuantized", codes, indices, scales, **attrs, opset=1)
        return _in_place_of(node, nodes)

    def _table(self, nodes: list[Node], table: np.ndarray) -> tuple[Value, Value]:
        if id(table) not in self.stored:
            self.stored[id(table)] = _stored(nodes, quantize_blocks(table, 8, TABLE_BLOCK), 8)
        return self.stored[id(table)]


def _stored(nodes: list[Node], blocks: Blocks, bits: int) -> tuple[Value, Value]:
    """Unsigned codes, packed in rows, and the scales, which the file has in 16 bits."""
    codes = np.pad(blocks.codes, ((0, 0), (0, -blocks.codes.shape[1] % BLOCK))).view(np.uint8) + np.uint8(
        2 ** (bits - 1)
    )
    packed = np.frombuffer(pack_bits(codes, bits), np.uint8).reshape(len(codes), -1)
    return constant(packed), make(nodes, "Cast", blocks.scales, to=1)


def _in_place_of(node: Node, nodes: list[Node]) -> list[Node]:
    return [*nodes[:-1], replace(nodes[-1], outputs=node.outputs, name=node.name)]

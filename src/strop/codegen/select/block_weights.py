"""Products and gathers that read block-quantised weights as they are stored. Any other use expands them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from strop.ir import Graph, Node, Value
from strop.kernels.matrix.block_quantized import BlockMatrix, linked_steps
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized as blocks
from strop.passes.dequantize import expand_blocks
from strop.passes.exactness import delicate_values
from strop.passes.rewrite import Rule, has_operator, made_by, rewrite
from strop.settings import Settings
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32, I32

LONGEST_BLOCK = 512  # whose integer sum float32 holds exactly


def read_blocks(graph: Graph, target: Target, settings: Settings) -> Graph:
    if not has_operator(graph, "dequantize"):
        return graph
    graph = rewrite(graph, _rounding_sources) if settings.precision == 8 else graph
    return expand_blocks(rewrite(graph, lambda each: _Reader(each, target)))


def _rounding_sources(graph: Graph) -> Rule:
    """What `accuracy_level=4` asks for, in every product."""
    delicate = delicate_values(graph)

    def rule(node: Node, inputs: list[Value]) -> Value | None:
        weights = _constant_blocks(inputs[1], transposed=True) if node.op == "contract" else None
        if not weights or node.output in delicate or _source_blocks(inputs[0]) or _block(weights) > LONGEST_BLOCK:
            return None
        return p.contract(blocks.rounded(inputs[0], _block(weights)), inputs[1])

    return rule


@dataclass
class _Matrix:
    """The constant operands of a `dequantize`, and the kernel that multiplies by them."""

    operands: list[np.ndarray]
    kernel: BlockMatrix

    @cached_property
    def tables(self) -> list[Value]:
        return self.kernel.pack(*self.operands)


class _Reader:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.matrices: dict[Node, _Matrix] = {}  # by product
        shared: dict[tuple[Node, BlockMatrix], _Matrix] = {}
        for node in graph.nodes:
            weights = _constant_blocks(node.inputs[1], transposed=True) if node.op == "contract" else None
            if weights and (kernel := _choose(target, _source_blocks(node.inputs[0]), weights)):
                operands = [each.data for each in weights.inputs]
                self.matrices[node] = shared.setdefault((weights, kernel), _Matrix(operands, kernel))

    def __call__(self, node: Node, inputs: list[Value]) -> Value | None:
        if node in self.matrices:
            return _multiply(inputs[0], self.matrices[node], node)
        if node.op == "gather" and node.attrs["axis"] == 0 and (table := _constant_blocks(inputs[0], transposed=False)):
            return self._rows(table, inputs[1])[..., : inputs[0].shape[1]]
        return None

    def _rows(self, table: Node, indices: Value) -> Value:
        """If a product has the same codes, as tied embeddings do, its copy serves."""
        (codes, *rest), bits = table.inputs, table.attrs["bits"]
        parameters = [p.take(each, indices) if each.rank else each for each in rest]
        for matrix in self.matrices.values():
            if matrix.kernel.bits == bits and np.array_equal(matrix.operands[0], codes.data):
                return blocks.expanded(_packed_rows(matrix, indices), *parameters, bits=8)
        return blocks.expanded(p.take(codes, indices), *parameters, bits=bits)


def _packed_rows(matrix: _Matrix, indices: Value) -> Value:
    """A byte for each code."""
    kernel, table = matrix.kernel, matrix.tables[0]
    row = p.cast(p.clamp(p.cast(indices, np.int64), 0, len(matrix.operands[0]) - 1), np.int32)[..., None]
    lane, count = p.rem(row, kernel.width), matrix.operands[0].shape[1] // 4
    places = (row - lane) * count + lane + p.iota(count) * kernel.width
    codes = p.take(table, places)[..., None] >> kernel.shifts & (1 << kernel.bits) - 1
    return p.reshape(p.cast(codes, np.uint8), (*indices.shape, count * len(kernel.shifts)))


def _multiply(x: Value, matrix: _Matrix, node: Node) -> Value:
    if node.output.size == 0:
        return p.full(node.output.shape, 0, F32)
    kernel, attrs = matrix.kernel, {"channels": node.output.shape[-1], "macs": node.output.size * x.shape[-1]}
    if not (kernel.is_integer and (source := _source_blocks(x))):
        return kernel(blocks.padded(x, matrix.operands[1].shape[1] * kernel.block), *matrix.tables, **attrs)
    codes, scales = source.inputs[:2]
    sums = p.reduce(p.cast(p.reshape(codes, (*scales.shape, kernel.block)), I32), "sum", [-1], keepdims=False)
    starts = sums if kernel.zero is None else sums * (kernel.lowered_by - kernel.zero)
    return kernel(p.cast(codes, kernel.product.b), *matrix.tables, scales, starts, **attrs)


def _choose(target: Target, source: Node | None, weights: Node) -> BlockMatrix | None:
    """An integer product if the source is in blocks of the same size and the target has one; else float."""
    (_, scales, zeros, offsets), bits = (each.data for each in weights.inputs), weights.attrs["bits"]
    block = _block(weights)
    if block * bits % 32:
        return None
    has_offsets = bool(offsets.any())
    traits: Any = bits, block, _scale_type(target, scales), None if zeros.ndim else int(zeros), has_offsets
    kinds = [target.plain_product(F32, F32)]
    if source and _block(source) == block <= LONGEST_BLOCK and not has_offsets:
        kinds += [each for each in target.products_into(I32) if _takes_codes(target, each, bits)]
    kernels = [BlockMatrix(kind, target.lanes(kind.total), *_tile(target, kind, bits), *traits) for kind in kinds]
    return min(kernels, key=lambda kernel: kernel.total_cycles(kernel.rows, 1 << 10, 1) / kernel.rows)


def _takes_codes(target: Target, kind: Product, bits: int) -> bool:
    fills_lanes = kind.rows == 1 and kind.depth * kind.a.itemsize == 4 and target.lanes(I32) > 1
    stands_alone = kind.is_plain or kind.limit > 0
    return fills_lanes and stands_alone and kind.b.kind == "i" and linked_steps(kind, bits) > 0


def _tile(target: Target, kind: Product, bits: int) -> tuple[int, int]:
    """(vectors, rows). Beside the sums, registers hold each vector's words and the codes of the steps in hand."""
    links = linked_steps(kind, bits)
    vectors = 1 if links > 2 else 2
    free = target.registers - vectors * (links + 1) - 2 - kind.spare // 2
    return vectors, min(free // vectors, 12 if kind.total == F32 else 6)


def _scale_type(target: Target, scales: np.ndarray) -> str:
    """The smallest that holds them exactly, and that the target widens cheaply."""
    if not (scales.view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    with np.errstate(all="ignore"):
        return "float16" if target.has_half and np.array_equal(scales.astype(np.float16), scales) else "float32"


def _block(node: Node) -> int:
    return node.output.shape[-1] // node.inputs[1].shape[-1]


def _constant_blocks(x: Value, transposed: bool) -> Node | None:
    """The `dequantize` of a constant matrix of unsigned codes, if `x` is that or its transpose, as asked."""
    while x.rank == 2 and (node := made_by(x, "transpose", "annotate")):
        x, transposed = node.inputs[0], transposed != (node.op == "transpose")
    node = None if transposed or x.rank != 2 else _whole_blocks(x)
    return node if node and node.inputs[0].dtype == np.uint8 and all(v.data is not None for v in node.inputs) else None


def _source_blocks(x: Value) -> Node | None:
    """The `dequantize` that `blocks.rounded` gives."""
    return node if (node := _whole_blocks(x)) and node.inputs[0].dtype == np.int8 else None


def _whole_blocks(x: Value) -> Node | None:
    """The `dequantize` of which `x` lacks at most part of the last block."""
    if not (cut := made_by(x, "slice")):
        return made_by(x, "dequantize")
    node, whole = made_by(cut.inputs[0], "dequantize"), cut.inputs[0].shape
    from_start = cut.attrs["starts"] == (0,) * x.rank and cut.attrs["steps"] == (1,) * x.rank
    if not node or not from_start or whole[:-1] != x.shape[:-1] or not isinstance(lack := whole[-1] - x.shape[-1], int):
        return None
    return node if lack < _block(node) else None

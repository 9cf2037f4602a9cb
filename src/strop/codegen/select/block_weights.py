"""The family of products with block-quantised weights, which read them as they are stored, as gathers do.

Any other use expands the weights to floats, and so does a product that gets no offer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from strop.codegen.select.chooser import Candidate, Chooser, Site
from strop.ir import Graph, Node, Value
from strop.ir.dims import product
from strop.kernels.matrix.block_layout import WORD, BlockLayout
from strop.kernels.matrix.block_quantized import BlockMatrix, linked_steps
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized as blocks
from strop.passes.dequantize import expand_blocks
from strop.passes.rewrite import has_operator, made_by, rewrite
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32, I32

NAMES = ["block-quantized/PRODUCT"]
SURVEYED_CHANNELS = 64  # in which an input that is read at all is sure to have a weight
VECTORS = 2  # of channels in a tile
LONGEST_BLOCK = 512  # whose integer sum float32 holds exactly


@dataclass(frozen=True)
class _Packed:
    """The codes of a `dequantize`, and the table from which a kernel reads those weights."""

    codes: np.ndarray
    layout: BlockLayout
    table: Value


_Packings = dict[tuple[Node, BlockLayout], _Packed]  # so that weights that are used twice are packed once


def select(graph: Graph, chooser: Chooser) -> Graph:
    if not has_operator(graph, "dequantize"):
        return graph
    packings: _Packings = {}
    graph = chooser.replace(graph, partial(_offers, packings))
    if has_operator(graph, "gather"):
        graph = rewrite(graph, lambda _: partial(_gather_rows, list(packings.values())))
    return expand_blocks(graph)


def _offers(packings: _Packings, site: Site) -> Iterator[Candidate]:
    """A float product, and the target's integer ones if the source is in blocks of the same size, or may be."""
    weights = _constant_blocks(site.inputs[1], transposed=True) if site.node.op == "contract" else None
    if not weights or any(_block(weights) * bits % 32 for bits in blocks.PLANES[weights.attrs["bits"]]):
        return
    target, arrays = site.target, blocks.BlockArrays(*[each.data for each in weights.inputs])
    layout = BlockLayout.of(target, arrays, weights.attrs["bits"])
    kinds = [target.plain_product(F32, F32)]
    if _may_round_source(site, weights):
        kinds += [each for each in target.products_into(I32) if _takes_codes(target, each, layout.bits)]
    *outer, channels = site.node.output.shape
    for kind in kinds:
        lanes = target.lanes(kind.total)
        kernel = BlockMatrix(kind, lanes, _rows(target, kind), replace(layout, depth=kind.depth, width=VECTORS * lanes))
        cycles = kernel.total_cycles(site.estimate(product(outer)), int(channels), arrays.scales.shape[1])
        yield Candidate(f"block-quantized/{kind.name}", cycles, partial(_build, packings, site, weights, kernel))


def _may_round_source(site: Site, weights: Node) -> bool:
    """Whether the model rounds it to bytes in such blocks, as with `accuracy_level=4`, or `precision=8` allows that."""
    if (block := _block(weights)) > LONGEST_BLOCK:
        return False
    if source := _source_blocks(site.inputs[0]):
        return _block(source) == block
    return site.settings.precision == 8 and not site.needs_exact_sum and _reads_every_input(site, weights)


def _reads_every_input(site: Site, weights: Node) -> bool:
    """Whether each input has a weight that is not zero. One that had none might be huge, and set its block's scale."""
    first = [each[:SURVEYED_CHANNELS] if each.rank else each for each in weights.inputs]
    values = p.static(blocks.expanded(*first, **weights.attrs))
    return bool(values[:, : site.inputs[0].shape[-1]].any(0).all())


def _build(packings: _Packings, site: Site, weights: Node, kernel: BlockMatrix) -> Value:
    x, result = site.inputs[0], site.node.output
    if result.size == 0:
        return p.full(result.shape, 0, F32)
    if (key := (weights, kernel.layout)) not in packings:
        arrays = blocks.BlockArrays(*[each.data for each in weights.inputs])
        packings[key] = _Packed(arrays.codes, kernel.layout, p.constant(kernel.layout.pack(arrays).ravel()))
    source, *by_block = _integers(x, kernel) if kernel.is_integer else [blocks.padded(x, weights.output.shape[-1])]
    return kernel(source, packings[key].table, *by_block, channels=result.shape[-1], macs=result.size * x.shape[-1])


def _integers(x: Value, kernel: BlockMatrix) -> list[Value]:
    """The source's codes, and what the kernel reads for each of its blocks."""
    layout = kernel.layout
    source = _source_blocks(x) or _source_blocks(blocks.rounded(x, layout.block))
    assert source
    codes, scales = source.inputs[:2]
    operands = [p.cast(codes, kernel.product.b), scales]
    if layout.zero != kernel.lowered_by or layout.has("offsets"):
        sums = p.reduce(p.cast(p.reshape(codes, (*scales.shape, layout.block)), I32), "sum", [-1], keepdims=False)
        operands.append(sums if layout.zero in (None, kernel.lowered_by) else sums * (kernel.lowered_by - layout.zero))
        operands += [p.cast(sums, F32) * scales] if layout.has("offsets") else []
    return operands


def _gather_rows(packings: list[_Packed], node: Node, inputs: list[Value]) -> Value | None:
    """Expand only the rows that are looked up. If a product has the same codes, as with tied embeddings, its copy
    serves."""
    if node.op != "gather" or node.attrs["axis"] != 0 or not (table := _constant_blocks(inputs[0], transposed=False)):
        return None
    (codes, *rest), bits, indices = table.inputs, table.attrs["bits"], inputs[1]
    parameters = [p.take(each, indices) if each.rank else each for each in rest]
    tied = (each for each in packings if each.layout.bits == bits and np.array_equal(each.codes, codes.data))
    if packed := next(tied, None):
        rows = blocks.expanded(_packed_rows(packed, indices), *parameters, bits=8)
    else:
        rows = blocks.expanded(p.take(codes, indices), *parameters, bits=bits)
    return rows[..., : inputs[0].shape[1]]


def _packed_rows(packed: _Packed, indices: Value) -> Value:
    """The codes of those rows, a byte for each, from a product's packed table."""
    layout, depth = packed.layout, packed.codes.shape[1] * 8 // packed.layout.bits
    count = depth // layout.block
    row = p.clamp(p.cast(indices, np.int64), 0, len(packed.codes) - 1)[..., None]
    first, planes = p.div(row, layout.width) * (layout.panel_bytes(count) // WORD) + p.rem(row, layout.width), []
    for i, bits in enumerate(blocks.PLANES[layout.bits]):
        places = first + layout.word_places(i, count)
        fields = p.take(packed.table, places)[..., None] >> layout.shifts(bits) & (1 << bits) - 1
        planes.append(p.reshape(p.cast(fields, np.uint8), (*indices.shape, depth)))
    return planes[0] if len(planes) == 1 else planes[0] | planes[1] << 4


def _takes_codes(target: Target, kind: Product, bits: int) -> bool:
    fills_lanes = kind.rows == 1 and kind.depth * kind.a.itemsize == 4 and target.lanes(I32) > 1
    stands_alone = kind.is_plain or kind.limit > 0
    return fills_lanes and stands_alone and kind.b.kind == "i" and linked_steps(kind, bits) > 0


def _rows(target: Target, kind: Product) -> int:
    """The rows of a tile. Beside the sums, registers hold each vector's word and codes, an input and a product."""
    return min((target.registers - 2 * VECTORS - 2) // VECTORS, 12 if kind.total == F32 else 6)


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

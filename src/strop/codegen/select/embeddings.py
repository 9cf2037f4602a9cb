"""Large float tables whose rows are looked up, kept in as few bytes as will do. The rows are the same bits as before.

A language model's last product usually has the weights of its embedding. Then the rows are read from the product's
packed table, so the model holds those weights once. With blocks of 4 channels and groups of 1, row 6 is

    packed[block 1, :, channel 2]    of a table [blocks, depth, 4]

Any other table takes 16 bits for each number, if that loses nothing.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from strop.ir import Graph, Node, TensorType, Value
from strop.kernels.matrix.encodings import PLAIN, smallest_encoding
from strop.kernels.matrix.tiled import Matrix
from strop.operators import primitives as p
from strop.operators.registry import record
from strop.passes.rewrite import rewrite
from strop.simd.target import Target

LARGE = 4 << 20  # bytes of a table that is worth the slower look-up
COMPARED = 1 << 18  # numbers at a time


def shrink_embeddings(graph: Graph, target: Target) -> Graph:
    """For a graph whose products have their kernels."""
    if not any(_looks_up_rows(node) for node in graph.walk()):
        return graph
    rule = partial(_rows, [node for node in graph.walk() if _has_plain_table(node)], target, {})
    return rewrite(graph, lambda _: rule)


def _looks_up_rows(node: Node) -> bool:
    if node.op != "gather" or node.attrs["axis"] != 0 or (table := node.inputs[0].data) is None:
        return False
    return table.ndim == 2 and table.dtype == np.float32 and table.nbytes >= LARGE


def _has_plain_table(node: Node) -> bool:
    """Whether it multiplies by one constant float matrix, which is packed as `Matrix` packs."""
    kernel = node.attrs.get("kernel")
    if not isinstance(kernel, Matrix) or type(kernel).pack is not Matrix.pack or kernel.product.b != np.float32:
        return False
    table = node.inputs[1]
    return table.data is not None and table.rank == 5 and table.shape[1] == 1


def _rows(
    products: list[Node], target: Target, narrowed: dict[Value, Value], node: Node, inputs: list[Value]
) -> Value | None:
    if not _looks_up_rows(node):
        return None
    table, indices = inputs
    data = p.static(table)
    if tied := next((product for product in products if _has_weights(product, data)), None):
        return _packed_rows(tied, indices, *data.shape)
    if (encoding := smallest_encoding(target, data)) is PLAIN:
        return None
    if table not in narrowed:
        narrowed[table] = encoding.encode(table)
    return encoding.decoded(p.take(narrowed[table], indices))


def _has_weights(product: Node, table: np.ndarray) -> bool:
    """Whether the product's channels are the table's rows. Part by part, since others fail at once."""
    kernel, packed, (rows, depth) = product.attrs["kernel"], p.static(product.inputs[1]), table.shape
    if product.attrs["channels"] != rows or product.inputs[0].shape[-1] != depth:
        return False
    step = max(COMPARED // (kernel.block * depth), 1)
    for first in range(0, len(packed), step):
        wanted = table[first * kernel.block : (first + step) * kernel.block]
        found = kernel.unpack(depth, packed[first : first + step])[: len(wanted), 0].astype(np.float32, copy=False)
        if not np.array_equal(found.view(np.uint32), wanted.view(np.uint32)):
            return False
    return True


def _packed_rows(product: Node, indices: Value, rows: int, depth: int) -> Value:
    kernel, packed = product.attrs["kernel"], product.inputs[1]
    _, _, steps, block, group = p.static(packed).shape
    # Recorded and not folded, which would make a second constant of it.
    (flat,) = record("reshape", [packed], [TensorType(packed.dtype, [packed.size])], {"shape": (packed.size,)})
    row, columns = p.clamp(p.cast(indices, np.int64), 0, rows - 1)[..., None], np.arange(depth, dtype=np.int64)
    start = p.div(row, block) * (steps * block * group) + p.rem(row, block) * group
    return kernel.encoding.decoded(p.take(flat, start + (columns // group * block * group + columns % group)))

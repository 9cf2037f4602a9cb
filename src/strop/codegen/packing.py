"""The choice of a matrix kernel for some weights, and those weights in the order in which it reads them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from strop.codegen.operands import Operands, listed_operands, matrix_operands
from strop.ir import Dim, Value
from strop.ir.dims import estimate
from strop.kernels.block_sparse import BlockSparse
from strop.kernels.encodings import smallest_encoding
from strop.kernels.matrix import Matrix
from strop.kernels.matrix_costs import Size, planned_pixels
from strop.operators import primitives as p
from strop.operators.registry import record
from strop.simd.target import Target

FEW_PIXELS = 8  # up to here a product waits for its weights, so they are stored as narrow as they can be
SAMPLE = 12  # lists from which their length is judged
LIST_CYCLES = 12  # what a list's unknown length costs a tile


@dataclass
class Packing:
    kernel: Matrix
    operands: Operands
    tables: list[Value]  # the packed weights, and the lists if the kernel has them


def pack(target: Target, total: np.dtype, x: Value, weights: Value, pixels: Dim, offsets: bool = True) -> Packing:
    """`weights` is [..., channels, taps, depth]. `offsets` allows them to keep a zero point for the tail to undo."""
    operands = matrix_operands(target, total, x, weights, offsets)
    size = Size(pixels, weights.shape[-3], int(weights.shape[-2]), weights.shape[-1])
    kernel = Matrix.choose(target, operands.product, size, folds=weights.data is not None)
    if weights.data is not None and target.vector_bytes:
        plain = Matrix.choose(target, operands.product, size, folds=False)
        linked = listed_operands(target, total, x, weights)
        options = [Packing(BlockSparse(plain.product, plain.lanes, plain.vectors), operands, [])]
        if linked and plain.lanes == target.lanes(total):
            vectors = 1 if planned_pixels(pixels) >= 4 else 4
            options.append(Packing(BlockSparse(linked.product, plain.lanes, vectors), linked, []))
        costs = [_listed_cycles(target, option, size) * size.taps for option in options]
        if min(costs) < 0.95 * kernel.total_cycles(target, size):
            return _listed(options[costs.index(min(costs))])
    data = operands.weights.data
    if data is not None and estimate(pixels) <= FEW_PIXELS and data.nbytes >= target.l1_bytes:
        kernel = replace(kernel, encoding=smallest_encoding(target, data))
    (table,) = kernel.pack(operands.weights)
    return Packing(kernel, operands, record("store", [table], [table.type], {}) if table.data is None else [table])


def _listed_cycles(target: Target, packing: Packing, size: Size) -> float:
    """As `depth_cycles`, times the entries in a list, judged from a few blocks of channels."""
    kernel, data = packing.kernel, packing.operands.weights.data
    assert isinstance(kernel, BlockSparse) and data is not None
    channels = data.shape[-3]
    starts = np.unique(np.linspace(0, (channels - 1) // kernel.block, SAMPLE, dtype=int)) * kernel.block
    picks = np.add.outer(starts, np.arange(kernel.block)).ravel()
    steps = kernel.steps(p.constant(data[(0,) * (data.ndim - 3)][picks[picks < channels]]))
    entries = kernel.list_length(kernel.lists(steps.reshape(-1, *steps.shape[-3:]))[1])
    each = kernel.depth_cycles(target, size)
    return each * entries + LIST_CYCLES * -(-channels // kernel.block) * -(-planned_pixels(size.pixels) // 8)


def _listed(packing: Packing) -> Packing:
    kernel = packing.kernel
    assert isinstance(kernel, BlockSparse)
    return replace(packing, tables=kernel.pack(packing.operands.weights))

"""The choice of a matrix kernel for some weights, and those weights in the order in which it reads them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from strop.codegen.operands import Operands, listed_operands, matrix_operands
from strop.ir import Dim, Value
from strop.ir.dims import ceil_div, estimate, round_up
from strop.kernels.depthwise import Depthwise
from strop.kernels.listed import ListedMatrix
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
        options = [Packing(ListedMatrix(plain.product, plain.lanes, plain.vectors), operands, [])]
        if linked and plain.lanes == target.lanes(total):
            vectors = 1 if planned_pixels(pixels) >= 4 else 4
            options.append(Packing(ListedMatrix(linked.product, plain.lanes, vectors), linked, []))
        costs = [_listed_cycles(target, option, size) * size.taps for option in options]
        if min(costs) < 0.95 * kernel.total_cycles(target, size):
            return _listed(options[costs.index(min(costs))])
    table = blocked(kernel, _narrowed(target, operands.weights, pixels))
    return Packing(kernel, operands, record("store", [table], [table.type], {}) if table.data is None else [table])


def pack_depthwise(kernel: Depthwise, weights: Value) -> Value:
    """`weights` is [channels, height, width, parts]."""
    (channels, height, width, parts), group = map(int, weights.shape), kernel.product.group
    if (order := kernel.channel_order(channels)) != sorted(order):
        weights = p.take(weights, p.constant(np.array(order)))
    padded = p.pad(weights, ((0, -channels % kernel.lanes), (0, -height % group), (0, 0), (0, 0)))
    split = p.reshape(padded, (-1, kernel.lanes, ceil_div(height, group), group, width, parts))
    return p.transpose(split, (0, 2, 4, 5, 1, 3))


def blocked(kernel: Matrix, weights: Value) -> Value:
    """[..., channels, taps, depth] to [..., blocks, taps, depth / group, channel in block, group]."""
    *batch, channels, taps, depth = weights.shape
    block, group, first = kernel.block, kernel.group, len(batch)
    spare = [(0, round_up(channels, block) - channels), (0, 0), (0, round_up(depth, group) - depth)]
    padded = p.pad(weights, [(0, 0)] * first + spare)
    split = p.reshape(padded, (*batch, ceil_div(channels, block), block, taps, ceil_div(depth, group), group))
    return p.transpose(split, (*range(first + 1), first + 2, first + 3, first + 1, first + 4))


def _narrowed(target: Target, weights: Value, pixels: Dim) -> Value:
    """Constant weights in a narrower type that holds them exactly, if loading them is what takes the time."""
    data = weights.data
    if data is None or estimate(pixels) > FEW_PIXELS or data.nbytes < target.l1_bytes:
        return weights
    narrow = {"int16": np.int8, "float32": np.float16 if target.has_half else None}.get(data.dtype.name)
    with np.errstate(all="ignore"):
        exact = narrow and all(np.array_equal(part.astype(narrow), part) for part in (data.flat[:64], data))
    return p.cast(weights, narrow) if narrow and exact else weights


def _listed_cycles(target: Target, packing: Packing, size: Size) -> float:
    """As `depth_cycles`, times the entries in a list, judged from a few blocks of channels."""
    kernel, data = packing.kernel, packing.operands.weights.data
    assert isinstance(kernel, ListedMatrix) and data is not None
    channels = data.shape[-3]
    starts = np.unique(np.linspace(0, (channels - 1) // kernel.block, SAMPLE, dtype=int)) * kernel.block
    picks = np.add.outer(starts, np.arange(kernel.block)).ravel()
    steps = p.static(blocked(kernel, p.constant(data[(0,) * (data.ndim - 3)][picks[picks < channels]])))
    entries = kernel.list_length(kernel.pack(steps.reshape(-1, *steps.shape[-3:]))[1])
    each = kernel.depth_cycles(target, size)
    return each * entries + LIST_CYCLES * -(-channels // kernel.block) * -(-planned_pixels(size.pixels) // 8)


def _listed(packing: Packing) -> Packing:
    kernel = packing.kernel
    assert isinstance(kernel, ListedMatrix)
    steps = p.static(blocked(kernel, packing.operands.weights))
    weights, lists = kernel.pack(steps.reshape(-1, *steps.shape[-3:]))
    # A view strides by channels, so what belongs to a block must be a multiple of it.
    lists = np.pad(lists, ((0, 0), (0, -lists.shape[1] % kernel.block)))
    leading = steps.shape[:-3]
    tables = [weights.reshape(*leading, -1, *steps.shape[-2:]), lists.reshape(*leading, -1, 1, 1)]
    return replace(packing, tables=[p.constant(table) for table in tables])

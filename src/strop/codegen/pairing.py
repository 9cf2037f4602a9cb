"""When a float product takes the paired kernel, and the scaling that keeps it precise.

That kernel adds inputs to weights, so both must be of a size. Each input channel, output channel and row of inputs
is scaled by a power of two, which is exact. A result's error is then relative to the others in its row, where the
usual one is relative to its own terms; so weights with many near zero, such as a filter bank's, are left alone.
"""

from __future__ import annotations

import numpy as np

from strop.ir import Node, TensorType, Value
from strop.ir.dims import estimate, product
from strop.kernels.matrix import Matrix
from strop.kernels.matrix_costs import Size
from strop.kernels.paired import Balance, PairedMatrix, depth_order, pair_count
from strop.operators import primitives as p
from strop.operators.primitives.contraction import NO_PADS
from strop.passes.rewrite import made_by
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32

FEWEST_PIXELS = 16  # with fewer, a product waits for its weights
DEEPEST = 8192  # the error of a row with one large input grows with the depth
WEIGHT_SIZE = 0.25  # the root mean square that rounds least, beside rows whose largest element is 1 to 2
SMALL, MOST_SMALL = 1 / 64, 0.1  # of that size, and the share of weights that may be so small
LARGEST = 2.0**60  # of weights' sizes and their inverses; the scales of larger ones might overflow


def rewritten(target: Target, node: Node, x: Value, weights: Value) -> Value | None:
    """A product or a 1x1 convolution on the paired kernel, if that is faster and the weights suit it."""
    type, steps = node.output.type, (1,) * x.rank
    if not target.products[-1].paired or type.dtype != F32:
        return None
    # A scale for each input channel costs nothing on the inputs here, so it leaves the weights again.
    scaled = made_by(weights, "mul") if node.op == "contract" and x.rank == 4 else None
    if scaled and scaled.inputs[1].shape == (x.shape[0], 1, x.shape[-1], 1):
        x, weights = x * p.transpose(scaled.inputs[1], (0, 1, 3, 2)), scaled.inputs[0]
    if (matrix := weights.data) is None:
        return None
    if node.op == "convolve" and (*matrix.shape[1:3], node.attrs["groups"], node.attrs["pads"]) == (1, 1, 1, NO_PADS):
        matrix, steps = matrix[:, 0, 0].T, (1, *node.attrs["strides"], 1)
    if matrix.ndim != 2:
        return None
    depth, channels = matrix.shape
    kernel = _choose(target, Size(product(type.shape[:-1]), channels, 1, depth))
    if not kernel or not (factors := _scaled(matrix)):
        return None
    return _product(kernel, type, p.take_slice(x, (0,) * x.rank, (*type.shape[:-1], depth), steps), *factors)


def _choose(target: Target, size: Size) -> PairedMatrix | None:
    """The kernel, if it repays the pass over its inputs and the longer tail."""
    lanes, depth = target.lanes(F32), int(size.depth)
    if estimate(size.pixels) < FEWEST_PIXELS or not lanes <= depth <= DEEPEST:
        return None
    kernel = min(
        (PairedMatrix(target.products[-1], lanes, n) for n in (2, 3)), key=lambda each: each.total_cycles(target, size)
    )
    extra = estimate(size.pixels) * ((5 * depth + 2 * int(size.channels)) / lanes + 10)
    usual = Matrix.choose(target, Product(F32, F32, F32), size).total_cycles(target, size)
    return kernel if kernel.total_cycles(target, size) + extra < usual else None


def _product(
    kernel: PairedMatrix, type: TensorType, x: Value, inwards: np.ndarray, weights: np.ndarray, outwards: np.ndarray
) -> Value:
    depth, pairs = len(weights), pair_count(len(weights))
    crossed = np.einsum("kn,kn->n", weights[:pairs], weights[pairs : 2 * pairs], dtype=float).astype(F32)
    rows = Balance()(x * inwards, lanes=kernel.lanes)
    (table,) = kernel.pack(p.constant(weights[depth_order(depth)].T[:, None]))
    total = kernel(rows[..., :depth], table, channels=type.shape[-1], macs=type.size * depth)
    return (total - crossed - rows[..., depth : depth + 1]) * (rows[..., depth + 1 : depth + 2] * outwards)


def _scaled(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """A factor for each input channel, weights of one size, and a factor for each output channel."""
    if not 1 / LARGEST < np.abs(weights).max() < LARGEST:
        return None
    inwards = _sizes((weights / _divisor(_sizes(weights))).T)
    inwards /= inwards.max()
    # Inputs are often all positive; with these signs the products of their pairs cancel as they are summed.
    inwards[1 : pair_count(len(weights)) : 2] *= -1
    weights = weights / _divisor(inwards)[:, None]
    outwards = _sizes(weights) / WEIGHT_SIZE
    weights /= _divisor(outwards)
    live = np.count_nonzero(inwards) * np.count_nonzero(outwards)
    large = np.count_nonzero(np.abs(weights) >= SMALL * WEIGHT_SIZE)
    return (inwards, weights, outwards) if large >= (1 - MOST_SMALL) * live else None


def _sizes(weights: np.ndarray) -> np.ndarray:
    """For each column, the power of two nearest to its root mean square, or zero."""
    squares = np.einsum("kn,kn->n", weights, weights, dtype=float) / len(weights)
    with np.errstate(divide="ignore"):
        return np.exp2(np.round(np.log2(squares) / 2)).astype(F32)


def _divisor(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes == 0, 1, sizes)

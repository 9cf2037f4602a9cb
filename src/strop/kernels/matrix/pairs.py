"""Winograd's inner product, for cores whose adders stand idle beside their multipliers.

`(x0 + w1) * (x1 + w0)` is `x0 * w0 + x1 * w1` and two terms that each depend on one operand alone. The first third of
the depth is paired so with the second, and the last is multiplied as usual, which keeps all the units busy.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.tiled import Matrix
from strop.simd import Index, Var, Vec


def pair_count(depth: int) -> int:
    """How many elements are paired: about a third of the depth. A multiple of four needs no masks."""
    return depth // 12 * 4


def pair_order(depth: int, pairs: int, group: int = 1) -> np.ndarray:
    """The order in which a channel's weights are packed: a step's `group` from each third in turn, then the rest."""
    thirds = np.arange(3 * pairs).reshape(3, -1, group)
    return np.concatenate([thirds.swapaxes(0, 1).ravel(), np.arange(3 * pairs, depth)])


def crossed(x: np.ndarray, pairs: int, dtype: type) -> np.ndarray:
    """The term that depends on this operand alone, along its last axis."""
    return np.einsum("...k,...k", x[..., :pairs], x[..., pairs : 2 * pairs], dtype=dtype)


def sum_pairs(
    kernel: Matrix,
    rows: Sequence[Cursor],
    totals: list[list[Var]],
    prefetch: Prefetch,
    steps: int,
    pairs: int,
    paired: bool,
) -> None:
    """Accumulate so many steps of weights that are packed for `pairs` elements. Unless `paired`, they are multiplied
    plainly."""
    fn, kind, size = rows[0].fn, kernel.product, kernel.step_weights
    starts = range(0, len(totals[0]) * kernel.lanes, kernel.block)
    blocks = [rows[0].moved(len(rows[0].step.space) - 1, start).places[WEIGHTS] for start in starts]
    third = pairs // kind.depth

    def take(source: Index, packed: Index, skip: int = 0) -> None:
        sources = [[row.places[SOURCE] + source * kind.depth + skip * pairs] for row in rows]
        kernel.accumulate(totals, sources, [block + packed * size + skip * size for block in blocks])

    def plus(x: Vec, weights: Vec) -> Vec:
        return (x.bits(kind.a) + weights.bits(kind.b)).bits(kind.total)

    for k in fn.loop(third):
        prefetch.advance(3 * size)
        if not paired:
            for part in fn.loop(3):
                take(k + part * third, k * 3 + part)
            continue
        vectors = range(0, size, kernel.lanes * kind.depth)
        places = [block + k * 3 * size + start for block in blocks for start in vectors][: len(totals[0])]
        weights = [[kernel.encoding.load(place + skip, kind, kernel.lanes) for skip in (0, size)] for place in places]
        for row, sums in zip(rows, totals):
            x0, x1 = (kind.load_a(row.places[SOURCE] + k * kind.depth + skip, kernel.lanes) for skip in (0, pairs))
            for total, (w0, w1) in zip(sums, weights):
                total.set(fn.target.dot(kind, total.get(), plus(x0, w1), plus(x1, w0)))
        take(k, k * 3, 2)
    for k in fn.loop(steps, 3 * third):
        take(k, k)

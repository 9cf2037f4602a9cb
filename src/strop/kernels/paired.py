"""Float matrix products by Winograd's inner product, for cores whose adders stand idle beside their multipliers.

`(x0 + w1) * (x1 + w0)` is `x0 * w0 + x1 * w1` and two terms that each depend on one operand alone. The first third of
the depth is paired so with the second, and the last is multiplied as usual, which keeps all the units busy.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from strop.ir import Node, TensorType
from strop.ir.dims import estimate, product, round_up
from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.instructions import cost
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.matrix import Matrix
from strop.kernels.prefetch import Prefetch
from strop.kernels.step import Step
from strop.kernels.tiling import sweep
from strop.simd import Var, Vec, portable, select
from strop.simd.function import index_min
from strop.simd.target import Target
from strop.simd.vector import F32, I32

EXPONENT, HIGHEST = 255 << 23, 253 << 23  # as bits of float32: all of the exponent, and the highest that has an inverse


def pair_count(depth: int) -> int:
    """About a third of the depth; a multiple of four needs no masks."""
    return depth // 12 * 4


def depth_order(depth: int) -> np.ndarray:
    """The order in which weights are packed."""
    third = pair_count(depth)
    return np.concatenate([np.arange(3 * third).reshape(3, third).T.ravel(), np.arange(3 * third, depth)])


@dataclass(frozen=True)
class PairedMatrix(Matrix):
    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_paired"

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch) -> None:
        fn, step = rows[0].fn, rows[0].step
        depth, third = int(step.inner[-1]), pair_count(int(step.inner[-1]))
        starts = range(0, len(totals[0]) * self.lanes, self.block)
        blocks = [rows[0].moved(len(step.space) - 1, start).places[WEIGHTS] for start in starts]
        for k in fn.loop(third):
            prefetch.advance(3 * self.block)
            packed = [block + k * (3 * self.block) for block in blocks]
            places = [place + start for place in packed for start in range(0, self.block, self.lanes)][: len(totals[0])]
            weights = [(place.load(self.lanes), (place + self.block).load(self.lanes)) for place in places]
            for row, sums in zip(rows, totals):
                x0, x1 = ((row.places[SOURCE] + k + skip).load() for skip in (0, third))
                for total, (w0, w1) in zip(sums, weights):
                    total.set((x0 + w1).mul_add(x1 + w0, total.get()))
            sources = [[row.places[SOURCE] + k + 2 * third] for row in rows]
            self.accumulate(totals, sources, [place + 2 * self.block for place in packed])
        for k in fn.loop(depth, 3 * third):
            sources = [[row.places[SOURCE] + k] for row in rows]
            self.accumulate(totals, sources, [block + k * self.block for block in blocks])


@dataclass(frozen=True)
class Balance(Kernel):
    """Scales each row of the summand by a power of two, so that its largest element lies between 1 and 2.

    After the row it stores the sum of the products of its pairs, and the inverse of the scale.
    """

    fixed_axes = 1
    overlaps = False
    fuses_operand = True

    def result_type(self, x: TensorType, lanes: int) -> TensorType:
        return TensorType(F32, (*x.shape[:-1], round_up(x.shape[-1] + 2, lanes)))

    def lay_out(self, step: Builder, node: Node) -> Strides:
        step.start(self, node.inputs[0].shape)
        step.summand(node.inputs[0], tuple)
        return tuple

    def cycles(self, step: Step, target: Target) -> float:
        assert step.summand
        vectors = estimate(step.space[-1]) / target.lanes(F32)
        return estimate(product(step.space[:-1])) * (vectors * (3 + cost(step.summand) / 3) + 20)

    def granule(self, step: Step, axis: int) -> int:
        return int(step.space[-1]) if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        """Some rows at a time, so that the long wait for each row's scale passes during other rows."""
        fn, depth, axis = at.fn, int(at.step.space[-1]), len(at.step.space) - 2
        rows, size = fn.size(at.step.space[axis]) if axis >= 0 else 1, max(fn.target.l1_bytes // 16 // depth, 2)
        for outer in at.nest(range(axis)):
            for first in fn.loop(rows, step=size, runs=True):
                for work in (self._measure, self._finish):
                    for i in fn.loop(index_min(first + size, rows), first, runs=True):
                        work(outer.moved(axis if axis >= 0 else None, i), depth)

    def _measure(self, row: Cursor, depth: int) -> None:
        exponent = self._copy(row)
        (row.places[0] + depth + 1).store(select(exponent < EXPONENT, exponent.min(HIGHEST), exponent).bits(F32))

    def _finish(self, row: Cursor, depth: int) -> None:
        """A row with an infinity is scaled twice, so that all else is zero and its pair has the usual product."""
        fn, exponent = row.fn, (row.places[0] + depth + 1).load().bits(I32)
        for _ in fn.loop(select(exponent < EXPONENT, 1, 2), runs=True):
            crossed = self._scale(row, (HIGHEST + (1 << 23) - exponent.min(HIGHEST)).bits(F32))
            (row.places[0] + depth).store(select(exponent < EXPONENT, crossed, 0.0))

    def _copy(self, at: Cursor) -> Vec:
        """Store the row, and give the exponent bits of its largest element."""
        fn, axis, width = at.fn, len(at.step.space) - 1, at.fn.target.lanes(F32)
        assert at.step.summand
        known, largest = at.hoist(at.step.summand, at.varying(axis)), fn.var(fn.constant(0, I32, width))
        for start, lanes in sweep(fn, at.step.space[axis], axis, width, 4 * width, True):
            value = at.moved(axis, start).evaluate(at.step.summand, lanes, dict(known)).splat(lanes.width)
            at.moved(axis, start).store(value, lanes)
            sizes = [part.bits(I32) & EXPONENT for part in _whole_vectors(value, lanes, width)]
            largest.set(largest.get().max(reduce(Vec.max, sizes)))
        return fn.target.fold(largest.get(), "max", Vec.max)

    def _scale(self, at: Cursor, scale: Vec) -> Vec:
        """Scale the row where it lies, and give the sum of the products of its pairs."""
        fn, axis, width = at.fn, len(at.step.space) - 1, at.fn.target.lanes(F32)
        depth, third = int(at.step.space[axis]), pair_count(int(at.step.space[axis]))
        crossed = fn.var(fn.constant(0, F32, width))

        def scaled(here: Cursor, lanes: Lanes) -> list[Vec]:
            here.store(value := here.load(0, lanes) * scale, lanes)
            return _whole_vectors(value, lanes, width)

        for start, lanes in sweep(fn, third, axis, width, 2 * width, True):
            pairs = zip(*[scaled(at.moved(axis, start).moved(axis, skip), lanes) for skip in (0, third)])
            crossed.set(crossed.get() + reduce(operator.add, [a * b for a, b in pairs]))
        for start, lanes in sweep(fn, depth - 2 * third, axis, width, 2 * width, True):
            scaled(at.moved(axis, start).moved(axis, 2 * third), lanes)
        return fn.target.fold(crossed.get(), "sum", operator.add)


def _whole_vectors(value: Vec, lanes: Lanes, width: int) -> list[Vec]:
    """With zeros in the lanes that do not exist."""
    if lanes.width >= width and lanes.count is None:
        return value.split(width)
    return [select(portable.first_lanes(value, width, lanes.count or lanes.width), value.part(0, width), 0.0)]

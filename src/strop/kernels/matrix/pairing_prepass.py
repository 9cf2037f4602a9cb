"""The pass over a paired product's inputs: it scales each row, sums its pairs, and decides whether it may be paired."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from strop.ir import Node, TensorType
from strop.ir.dims import product, round_up
from strop.kernels.cursor import Cursor, Lanes
from strop.kernels.instructions import cost
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.matrix.pairs import pair_count
from strop.kernels.step import Step
from strop.kernels.tiling import pass_over_rows, sweep, whole_vectors
from strop.simd import Var, Vec, select
from strop.simd.target import Target
from strop.simd.vector import F32, I32

CAP = 4.0  # on what one element counts for, in judging how evenly a row is spread
EXTRA = 2  # elements after a row that take part in its product
EXPONENT = 255 << 23  # of float32's bits
SCALES = (2.0**-60, 2.0**60)  # those that neither overflow nor lose a row's small elements
PEAKS = 3  # partial sums of random signs reach so many times the root of their terms' squares


@dataclass(frozen=True)
class PairingPrepass(Kernel):
    """Each row over a power of two near its mean size. After it come 1, the sum of its pairs' products, and that power;
    or 0, 0 and the power, if `gain` and `floor` (see `contractions.paired`) say that it needs the plain sum."""

    gain: float
    lanes: int
    fixed_axes = 1
    overlaps = False
    takes_tail = False
    fuses_operand = True

    def result_type(self, x: TensorType, floor: TensorType) -> TensorType:
        return TensorType(F32, (*x.shape[:-1], round_up(x.shape[-1] + EXTRA + 1, self.lanes)))

    def reference(self, x: np.ndarray, floor: np.ndarray) -> np.ndarray:
        depth, third = x.shape[-1], pair_count(x.shape[-1])
        total = np.abs(x).sum(-1, float, keepdims=True)
        scale = np.exp2(np.floor(np.log2(np.nan_to_num(total * 2**0.5 / depth).clip(*SCALES))))
        rows = x / scale
        pairs = rows[..., :third] * rows[..., third : 2 * third]
        crossed, even = pairs.sum(-1, keepdims=True), np.minimum(np.abs(rows), CAP).sum(-1, keepdims=True)
        peak = PEAKS * np.linalg.norm(pairs, axis=-1, keepdims=True) + np.abs(crossed)
        paired = (peak <= self.gain * even - floor) | (total == 0)
        spare = np.zeros((*x.shape[:-1], -(depth + EXTRA + 1) % self.lanes))
        trailer = [paired, np.where(paired, crossed, 0), np.where(total != 0, scale, 0)]
        return np.concatenate([rows, *trailer, spare], -1)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        step.start(self, node.inputs[0].shape)
        step.summand(node.inputs[0], tuple)
        step.add(step.dense(node.inputs[1]), [0] * node.output.rank)  # an operand, so that layers share their code
        return tuple

    def describe(self, step: Step, target: Target) -> str:
        return "float32_pairing_prepass"

    def cycles(self, step: Step, target: Target) -> float:
        assert step.summand
        vectors = step.estimate(step.space[-1]) / self.lanes
        return step.estimate(product(step.space[:-1])) * (vectors * (3 + cost(step.summand) / 3) + 20)

    def granule(self, step: Step, axis: int) -> int:
        return int(step.space[-1]) if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        pass_over_rows(at, int(at.step.space[-1]), [self._copy, self._scale])

    def _copy(self, at: Cursor) -> None:
        """Store the row, and its scale."""
        fn, axis, width, depth = at.fn, len(at.step.space) - 1, self.lanes, int(at.step.space[-1])
        assert at.step.summand
        known, sizes = at.hoist(at.step.summand, at.varying(axis)), fn.var(fn.constant(0, F32, width))
        for start, lanes in sweep(fn, depth, axis, width, 4 * width, True):
            value = at.moved(axis, start).evaluate(at.step.summand, lanes, dict(known)).splat(lanes.width)
            at.moved(axis, start).store(value, lanes)
            _add(sizes, [abs(part) for part in whole_vectors(value, lanes, width)])
        total = _total(sizes)
        low, high = (int(np.float32(each).view(I32)) for each in SCALES)
        scale = ((total * (2**0.5 / depth)).bits(I32) & EXPONENT).max(low).min(high).bits(F32)
        (at.places[0] + depth + EXTRA).store(select(total.equals(0), 0.0, scale))

    def _scale(self, at: Cursor) -> None:
        depth = int(at.step.space[-1])
        fn, axis, width, third = at.fn, len(at.step.space) - 1, self.lanes, pair_count(depth)
        scale = (at.places[0] + depth + EXTRA).load()
        inverse = ((254 << 23) - scale.bits(I32)).bits(F32)
        crossed, squares, even = (fn.var(fn.constant(0, F32, width)) for _ in range(3))

        def scaled(here: Cursor, lanes: Lanes) -> list[Vec]:
            here.store(value := here.load(0, lanes) * inverse, lanes)
            vectors = whole_vectors(value, lanes, width)
            _add(even, [abs(each).min(CAP) for each in vectors])
            return vectors

        for start, lanes in sweep(fn, third, axis, width, 2 * width, True):
            halves = [scaled(at.moved(axis, start).moved(axis, skip), lanes) for skip in (0, third)]
            _add(crossed, pairs := [a * b for a, b in zip(*halves)])
            _add(squares, [each * each for each in pairs])
        for start, lanes in sweep(fn, depth - 2 * third, axis, width, 2 * width, True):
            scaled(at.moved(axis, start).moved(axis, 2 * third), lanes)
        total = _total(crossed)
        room = _total(even) * self.gain - at.places[-1].load() - abs(total)
        paired = (_total(squares) * PEAKS**2 <= room * abs(room)) | scale.equals(0)
        (at.places[0] + depth).store(paired.to(F32))
        (at.places[0] + depth + 1).store(select(paired, total, 0.0))


def _add(total: Var, vectors: list[Vec]) -> None:
    total.set(total.get() + reduce(operator.add, vectors))


def _total(sums: Var) -> Vec:
    vector = sums.get()
    return vector.fn.target.fold(vector, "sum", operator.add)

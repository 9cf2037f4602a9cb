"""Attention for many queries in 16-bit integers, two to a lane.

Queries and keys come from `QuantizeRows`, each with its scale. A value is a whole number up to `VALUE_PEAK`, beside
that of the next key. A block's weights are scaled so that their sum, times that peak, cannot overflow.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.kernels.attention.many import BLOCK, Tile
from strop.kernels.attention.softmax import KEYS, QUERIES, weight
from strop.kernels.cursor import Cursor
from strop.simd import Index, Vec
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32, I32

WHOLE = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
VALUE_PEAK = WEIGHT_PEAK = 32_700
WEIGHT_SUM = 2**31 // VALUE_PEAK - BLOCK  # with room for each weight to be rounded up


def int16_product(target: Target) -> Product | None:
    fitting = [each for each in target.products_into(I32) if each.a == each.b == np.int16 and each.is_plain]
    return next((each for each in fitting if (each.depth, each.rows) == (2, 1)), None)


class Int16Tile(Tile):
    dtype, pack = I32, 2

    def multiply_add(self, total: Vec, vector: Vec, number: Vec) -> Vec:
        product = int16_product(self.fn.target)
        assert product
        return self.fn.target.dot(product, total, number, vector)

    def scale_of(self, at: Cursor, view: int) -> Vec:
        return (at.places[view].to(F32) + (self.steps + 1)).load()

    def load_queries(self) -> None:
        super().load_queries()
        scales = self.fn.stack(F32, self.width)
        for i in self.fn.loop(self.width):
            (scales + i).store(self.scale_of(self.query(self.at, i), QUERIES))
        self.scales = self.load(scales)

    def real_products(self, block: Cursor, key: Index) -> list[Vec]:
        scale = self.scale_of(block.moved(self.axes.key, key), KEYS)
        return [x.to(F32) * (own * scale) for x, own in zip(self.load(self.stack.scores.to(I32), key), self.scales)]

    def weigh(self, count: Index, own_peaks: Sequence[Vec], peaks: Sequence[Vec]) -> list[Vec]:
        scores, sums = self.stack.scores, self.variables(0.0)
        for key in self.fn.loop(count, runs=True):
            row = [*map(weight, self.load(scores, key), own_peaks)]
            self.store(scores, key, row)
            for total, each in zip(sums, row):
                total.set(total.get() + each)
        factors = [(WEIGHT_SUM / total.get()).min(WEIGHT_PEAK) for total in sums]
        self.gains = [weight(own, peak) / factor for own, peak, factor in zip(own_peaks, peaks, factors)]
        return self.real_sums(self.round_weights(count, factors))

    def round_weights(self, count: Index, factors: Sequence[Vec]) -> list[Vec]:
        """Each two rows of weights become one row of pairs of int16. Returns their sums, as they were rounded."""
        scores, sums, ones = self.stack.scores, self.variables(0, I32), self.fn.constant(0x10001, I32, self.lanes)
        self.store(scores, count, [self.fn.constant(0, F32, self.lanes)] * len(sums))
        for pair in self.fn.loop((count + 1) >> 1, runs=True):
            row = []
            for total, factor, *two in zip(sums, factors, self.load(scores, pair * 2), self.load(scores, pair * 2 + 1)):
                even, odd = (each.mul_add(factor, WHOLE).bits(I32) for each in two)
                row.append(even & 0xFFFF | odd << 16)
                total.set(self.multiply_add(total.get(), row[-1], ones))
            self.store(scores.to(I32), pair, row)
        return [total.get() for total in sums]

    def real_sums(self, sums: list[Vec]) -> list[Vec]:
        return [total.to(F32) * gain for total, gain in zip(sums, self.gains)]

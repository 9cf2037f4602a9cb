"""Attention for many queries in 16-bit integers, two to a lane.

Queries and keys come from `QuantizeRows`, each with its scale. A value is a whole number up to `VALUE_PEAK`, beside
that of the next key. Weights are rounded against the largest in their block, so a block's sum cannot overflow.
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
WEIGHT_BITS = 13
VALUE_PEAK = (2**31 - 1) // (BLOCK << WEIGHT_BITS)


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
        """A pair of rows of scores becomes one row of int16 pairs."""
        scores, sums = self.stack.scores, self.variables(0.0)
        self.store(scores, count, [self.fn.constant(-np.inf, F32, self.lanes)] * len(sums))
        for pair in self.fn.loop((count + 1) >> 1, runs=True):
            packed = []
            for total, peak, *two in zip(sums, own_peaks, self.load(scores, pair * 2), self.load(scores, pair * 2 + 1)):
                even, odd = (weight(score, peak, -WEIGHT_BITS) for score in two)
                total.set(total.get() + (even + odd))
                packed.append((even + WHOLE).bits(I32) & 0xFFFF | (odd + WHOLE).bits(I32) << 16)
            self.store(scores.to(I32), pair, packed)
        self.gains = [*map(weight, own_peaks, peaks)]
        return [total.get() * gain for total, gain in zip(sums, self.gains)]

    def real_sums(self, sums: list[Vec]) -> list[Vec]:
        return [total.to(F32) * gain for total, gain in zip(sums, self.gains)]

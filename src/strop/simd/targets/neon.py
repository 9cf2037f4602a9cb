"""What NEON has on both 32-bit and 64-bit Arm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.simd import portable
from strop.simd.function import Pointer
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.tile_products import ByElement, PairsOfBytes
from strop.simd.vector import I32, Vec, in_pieces

I8, I16 = np.dtype(np.int8), np.dtype(np.int16)
INT16_PRODUCT = ByElement(I16, I16, I32, steps=4)
BYTE_PAIRS = PairsOfBytes(I8, I8, I32, 2, steps=4, spare=7)


@dataclass(frozen=True)
class Neon(Target):
    def intrinsic(self, name: str) -> str:
        """LLVM's name for the instruction that AArch64 calls so."""
        raise NotImplementedError

    def call(self, name: str, like: Vec, *operands: Vec) -> Vec:
        return like.fn.intrinsic(self.intrinsic(name), like.dtype, like.lanes, *operands)

    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        if product != INT16_PRODUCT:
            return super().dot(product, total, a, b)
        # LLVM joins the widening product and the sum into one instruction.
        return in_pieces(
            4, lambda sums, *halves: sums + self.call("smull", sums, *[x.to(I16) for x in halves]), total, a, b
        )

    def dot_linked(self, product: Product, total: Vec, a: Sequence[Vec], b: Sequence[Vec]) -> Vec:
        if not isinstance(product, PairsOfBytes):
            return super().dot_linked(product, total, a, b)
        first, *others = (self.call("smull", total.fn.constant(0, I16, 8), *pair) for pair in zip(a, b))
        return self.add_pairs(total, sum(others, first))

    def add_pairs(self, total: Vec, halves: Vec) -> Vec:
        return total + self.call("saddlp", total, halves)

    def narrow(self, x: Vec, offset: int, dtype: np.dtype, low: int, high: int) -> Vec:
        if x.lanes % 4 or abs(offset) > 255:
            return super().narrow(x, offset, dtype, low, high)
        halves = in_pieces(4, lambda part: self.call("sqxtn", x.fn.constant(0, I16, 4), part), x)
        halves = halves.intrinsic("sadd.sat", offset) if offset else halves
        name = "sqxtn" if dtype.kind == "i" else "sqxtun"
        narrowed = in_pieces(8, lambda part: self.call(name, x.fn.constant(0, dtype, 8), part), halves)
        return portable.clamped(narrowed, low, high)

    def mul_shift(self, x: Vec, multiplier: Vec, shift: Vec) -> Vec:
        """A rounding left shift by a negative count is the rounding right shift."""
        wide = x.to(np.int64) * multiplier.to(np.int64)
        if wide.lanes == 1 or x.dtype != I32:
            return super().mul_shift(x, multiplier, shift)
        count = (-(shift & 63)).to(np.int64)
        return in_pieces(2, lambda *parts: self.call("srshl", parts[0], *parts), wide, count).to(I32)

    def high_product(self, x: Vec, multiplier: Vec) -> Vec:
        if max(x.lanes, multiplier.lanes) == 1:
            return super().high_product(x, multiplier)
        return in_pieces(4, lambda a, b: self.call("sqrdmulh", a, a, b), x, multiplier)

    def prefetch(self, address: Pointer) -> None:
        portable.prefetch(address)

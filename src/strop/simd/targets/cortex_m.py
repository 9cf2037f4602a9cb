"""Arm's microcontrollers: the DSP extension, and Helium's vectors. Their costs are counts of instructions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.simd.function import Pointer
from strop.simd.products import FLOATS, Product
from strop.simd.target import Target
from strop.simd.targets.scalar import Scalar
from strop.simd.tile_products import AcrossLanes, TileProduct
from strop.simd.vector import F32, I32, Vec, in_pieces

I8, I16 = np.dtype(np.int8), np.dtype(np.int16)


@dataclass(frozen=True)
class FourBytes(TileProduct):
    """Four bytes are widened into two registers, each of which `smlad` multiplies in one instruction."""

    @property
    def is_plain(self) -> bool:
        return False

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + 2 * min(rows, vectors) + (4 if max(rows, vectors) > 4 else 2)

    def multiplies(self, rows: int, vectors: int) -> int:
        return 2 * rows * vectors + 3 * (rows + vectors)

    def load_a(self, place: Pointer, lanes: int, fold: int = 1, count: int = 0) -> Vec:
        return place.load_unaligned(I32, 1)


@dataclass(frozen=True)
class OneAtATime(Product):
    """On a core that issues one instruction at a time, loads add to the multiplies."""

    def multiplies(self, rows: int, vectors: int) -> int:
        return rows * vectors + rows + vectors


BYTES = OneAtATime(I8, I8, I32, cycles=1, latency=1)
FOUR_BYTES = FourBytes(I8, I8, I32, 4, cycles=1, latency=1, steps=8, widest=4)
DOT = AcrossLanes(I8, I8, I32, 16, cycles=9, latency=1, steps=8)
# As quick as bytes, but it would take twice the memory.
HALVES = OneAtATime(I16, I16, I32, cycles=2, latency=1)


@dataclass(frozen=True)
class Dsp(Scalar):
    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        if product != FOUR_BYTES:
            return super().dot(product, total, a, b)
        for turn in (0, 8):
            pair = [_call("sxtb16", total, x.intrinsic("fshr", x, turn) if turn else x) for x in (a, b)]
            total = _call("smlad", total, *pair, total)
        return total

    def high_product(self, x: Vec, multiplier: Vec) -> Vec:
        """Twice the multiplier is 2**32 more than it is when wrapped, which leaves `smmulr` a whole word to round."""
        wide = x.to(np.int64) * (multiplier << 1).to(np.int64)
        return x + ((wide + 2**31) >> 32).to(I32)

    def narrow(self, x: Vec, offset: int, dtype: np.dtype, low: int, high: int) -> Vec:
        return (x + offset).max(low).min(high).to(dtype)


@dataclass(frozen=True)
class Helium(Dsp):
    def lanes(self, dtype: np.dtype) -> int:
        """Vectors have no 64-bit arithmetic, and float32 only with the floating-point unit."""
        return 1 if dtype.itemsize == 8 or (dtype == F32 and "-vfp2sp" in self.features) else super().lanes(dtype)

    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        if product == DOT:
            return _call("mve.vmldava", total, *[total.like(0)] * 3, total, a, b)
        if product == FLOATS and total.lanes > 1:
            return a.intrinsic("fma", b, total)
        return super().dot(product, total, a, b)

    def high_product(self, x: Vec, multiplier: Vec) -> Vec:
        if max(x.lanes, multiplier.lanes) == 1:
            return super().high_product(x, multiplier)
        return in_pieces(4, lambda a, b: _call("mve.vqrdmulh", a, a, b), x, multiplier)

    def compare(self, instruction: str, a: Vec, b: Vec) -> Vec:
        """LLVM swaps the operands to put a repeated number second, and a NaN then passes "less than"."""
        return super().compare(instruction, *[_fenced(each) if each.dtype.kind == "f" else each for each in (a, b)])

    def to_float(self, x: Vec, dtype: np.dtype) -> Vec:
        """LLVM joins a conversion and a product by a power of two into an instruction that it may fail to encode."""
        return _fenced(super().to_float(x, dtype))

    def truncate(self, x: Vec, dtype: np.dtype) -> Vec:
        return super().truncate(_fenced(x), dtype)


def _fenced(x: Vec) -> Vec:
    """The same floats, which LLVM cannot see through."""
    return x.intrinsic("arithmetic.fence") if x.lanes > 1 else x


def _call(name: str, like: Vec, *operands: Vec) -> Vec:
    return like.fn.intrinsic(f"arm.{name}", like.dtype, like.lanes, *operands)


def with_dsp(plain: Target) -> Target:
    return replace(Dsp(**_fields(plain)), products=(FLOATS, FOUR_BYTES, BYTES, HALVES))


def with_helium(plain: Target) -> Target:
    target = replace(Helium(**_fields(plain)), products=(FLOATS, DOT, BYTES, HALVES))
    return replace(target, vector_bytes=16, registers=8, joins_freely=False, flushes=True)


def _fields(target: Target) -> dict[str, Any]:
    return {name: getattr(target, name) for name in target.__dataclass_fields__}

"""AArch64 with NEON, with and without the dot-product extension."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from strop.simd import portable
from strop.simd.function import U8, Function, Pointer
from strop.simd.products import FLOATS, Product, integer_product
from strop.simd.target import Target
from strop.simd.vector import F32, I32, Vec, in_pieces

WORDS = integer_product("int16", "int16", 1)
BYTES = integer_product("int8", "int8", 4)


@dataclass(frozen=True)
class Neon(Target):
    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        if product == BYTES:
            return in_pieces(
                4, lambda sums, *bytes: _call("sdot", sums, sums, *[x.bits(U8) for x in bytes]), total, a, b
            )
        if product == WORDS:  # LLVM joins the widening product and the sum into smlal
            return in_pieces(
                4, lambda sums, *words: sums + _call("smull", sums, *[x.to(np.int16) for x in words]), total, a, b
            )
        return super().dot(product, total, a, b)

    def extreme(self, kind: str, a: Vec, b: Vec, b_is_number: bool) -> Vec:
        return a.intrinsic(f"{kind}imum", b)

    def round(self, x: Vec, mode: str) -> Vec:
        return x.intrinsic(mode)

    def round_to_int(self, x: Vec) -> Vec:
        if x.lanes < 4:
            return super().round_to_int(x)
        return in_pieces(4, lambda part: _call("fcvtns", x.fn.constant(0, I32, 4), part), x)

    def narrow(self, x: Vec, offset: int, dtype: np.dtype, low: int, high: int) -> Vec:
        if x.lanes % 8 or abs(offset) > 255:
            return super().narrow(x, offset, dtype, low, high)
        words = in_pieces(4, lambda part: _call("sqxtn", x.fn.constant(0, WORDS.a, 4), part), x)
        words, name = (
            words.intrinsic("sadd.sat", offset) if offset else words,
            "sqxtn" if dtype.kind == "i" else "sqxtun",
        )
        return portable.clamped(
            in_pieces(8, lambda part: _call(name, x.fn.constant(0, dtype, 8), part), words), low, high
        )

    def from_half(self, bits: Vec) -> Vec:
        return bits.bits(np.float16).to(F32)

    def to_half(self, x: Vec) -> Vec:
        return x.to(np.float16).bits(np.uint16)

    def mul_shift(self, x: Vec, multiplier: Vec, shift: Vec) -> Vec:
        """A rounding left shift by a negative count is the rounding right shift."""
        wide = x.to(np.int64) * multiplier.to(np.int64)
        if wide.lanes == 1 or x.dtype != I32:
            return super().mul_shift(x, multiplier, shift)
        return in_pieces(2, lambda *parts: _call("srshl", parts[0], *parts), wide, (-(shift & 63)).to(np.int64)).to(I32)

    def gather(self, table: Pointer, positions: Vec, size: int | None) -> Vec:
        if size and positions.lanes >= 8 and portable.is_byte_table(table, size, 64):
            return portable.look_up_by_parts(table, positions, size, 64, _look_up)
        return super().gather(table, positions, size)

    def fold(self, vector: Vec, kind: str, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        return super().fold(vector, kind, combine) if kind == "prod" else portable.reduce_lanes(vector, kind)

    def prefetch(self, address: Pointer) -> None:
        portable.prefetch(address)

    def pause(self, fn: Function) -> None:
        fn.emit("call void @llvm.aarch64.hint(i32 1)")  # yield


def _call(name: str, like: Vec, *operands: Vec) -> Vec:
    return like.fn.pure(
        f"call {like.type} @llvm.aarch64.neon.{name}({', '.join(map(str, operands))})", like.dtype, like.lanes
    )


def _look_up(part: Vec, positions: Vec) -> Vec:
    return _call("tbl4", positions, *part.split(16), positions)


NEON = Neon(
    "neon",
    "aarch64-unknown-linux-gnu",
    "generic",
    "+neon,+reserve-x18",  # Android, Apple and Windows keep that register for themselves
    vector_bytes=16,
    registers=28,  # LLVM's schedule needs the rest
    has_fma=True,
    has_half=True,
    products=(FLOATS, WORDS),
    qemu_cpu="cortex-a53",
)
NEONDOT = replace(
    NEON, name="neondot", features=f"{NEON.features},+dotprod", products=(FLOATS, BYTES, WORDS), qemu_cpu="cortex-a76"
)

TARGETS = [NEONDOT, NEON]

"""AArch64 with NEON, its dot products and its 8-bit matrix products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from strop.simd import portable
from strop.simd.function import U8, Function, Pointer
from strop.simd.products import Product
from strop.simd.targets.neon import BYTE_PAIRS, I8, INT16_PRODUCT, Neon
from strop.simd.tile_products import ByElement, TwoRows
from strop.simd.vector import F32, I32, Vec, in_pieces

FLOATS = ByElement(F32, F32, F32, steps=4)
BYTES = ByElement(I8, I8, I32, 4, steps=4)
MATRICES = TwoRows(I8, I8, I32, 8, rows=2, cycles=0.55, steps=2)


@dataclass(frozen=True)
class Neon64(Neon):
    def intrinsic(self, name: str) -> str:
        return f"aarch64.neon.{name}"

    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        if product == MATRICES:
            return self.call("smmla", total, total, a.bits(U8), b.bits(U8))
        if product == BYTES:  # only the last operand may be an element
            return in_pieces(
                4, lambda sums, *x: self.call("sdot", sums, sums, *[each.bits(U8) for each in x]), total, b, a
            )
        return super().dot(product, total, a, b)

    def extreme(self, kind: str, a: Vec, b: Vec, b_is_number: bool) -> Vec:
        return a.intrinsic(f"{kind}imum", b)

    def round(self, x: Vec, mode: str) -> Vec:
        return x.intrinsic(mode)

    def round_to_int(self, x: Vec) -> Vec:
        if x.lanes < 4:
            return super().round_to_int(x)
        return in_pieces(4, lambda part: self.call("fcvtns", x.fn.constant(0, I32, 4), part), x)

    def from_half(self, bits: Vec) -> Vec:
        return bits.bits(np.float16).to(F32)

    def to_half(self, x: Vec) -> Vec:
        return x.to(np.float16).bits(np.uint16)

    def gather(self, table: Pointer, positions: Vec, size: int | None) -> Vec:
        if size and positions.lanes >= 8 and portable.is_byte_table(table, size, 64):
            return portable.look_up_by_parts(table, positions, size, 64, self._look_up)
        return super().gather(table, positions, size)

    def _look_up(self, part: Vec, positions: Vec) -> Vec:
        return self.call("tbl4", positions, *part.split(16), positions)

    def fold(self, vector: Vec, kind: str, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        return super().fold(vector, kind, combine) if kind == "prod" else portable.reduce_lanes(vector, kind)

    def pause(self, fn: Function) -> None:
        fn.emit("call void @llvm.aarch64.hint(i32 1)")  # yield


NEON = Neon64(
    "neon",
    "aarch64-unknown-linux-gnu",
    "generic",
    "+neon,+reserve-x18",  # Android, Apple and Windows keep that register for themselves
    vector_bytes=16,
    registers=28,  # LLVM's schedule needs the rest
    has_fma=True,
    has_half=True,
    has_maximum=True,
    products=(FLOATS, BYTE_PAIRS, INT16_PRODUCT),
    qemu_cpu="cortex-a53",
)
NEONDOT = replace(
    NEON,
    name="neondot",
    features=f"{NEON.features},+dotprod",
    products=(FLOATS, BYTES, INT16_PRODUCT),
    qemu_cpu="cortex-a76",
)
NEONI8MM = replace(
    NEONDOT,
    name="neoni8mm",
    features=f"{NEONDOT.features},+i8mm",
    products=(*NEONDOT.products, MATRICES),
    qemu_cpu="max,sve=off,sme=off,pauth=off",
)

TARGETS = [NEONI8MM, NEONDOT, NEON]

"""WebAssembly, with and without 128-bit SIMD."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from strop.simd import portable
from strop.simd.function import Pointer
from strop.simd.products import FLOATS, Product, integer_product
from strop.simd.target import Target
from strop.simd.vector import I32, Vec, in_pieces

WORDS = integer_product("int16", "int16", 2, latency=1, spare=1)


@dataclass(frozen=True)
class Wasm(Target):
    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        return total + in_pieces(4, _dot, a, b) if product == WORDS else super().dot(product, total, a, b)

    def extreme(self, kind: str, a: Vec, b: Vec, b_is_number: bool) -> Vec:
        """The portable form becomes pmin or pmax, which engines on x86 run much faster than min and max."""
        return super().extreme(kind, a, b, True) if b_is_number and a.lanes > 1 else a.intrinsic(f"{kind}imum", b)

    def round(self, x: Vec, mode: str) -> Vec:
        return x.intrinsic(mode)

    def gather(self, table: Pointer, positions: Vec, size: int | None) -> Vec:
        if size and self.vector_bytes and positions.lanes >= 16 and portable.is_byte_table(table, size, 16):
            return portable.look_up_by_parts(table, positions, size, 16, _swizzle)
        return super().gather(table, positions, size)


def _dot(a: Vec, b: Vec) -> Vec:
    return a.fn.pure(f"call <4 x i32> @llvm.wasm.dot({a.bits(np.int16)}, {b.bits(np.int16)})", I32, 4)


def _swizzle(part: Vec, positions: Vec) -> Vec:
    return part.fn.pure(f"call <16 x i8> @llvm.wasm.swizzle({part}, {positions})", positions.dtype, 16)


# Conversions must not trap: lanes past the end of a tensor hold any value.
WASM = Wasm("wasm", "wasm32-unknown-unknown", "mvp", "+sign-ext,+nontrapping-fptoint", index=I32, frugal=True)
WASMSIMD = replace(
    WASM, name="wasmsimd", features=f"{WASM.features},+simd128", vector_bytes=16, frugal=False, products=(FLOATS, WORDS)
)

TARGETS = [WASMSIMD, WASM]

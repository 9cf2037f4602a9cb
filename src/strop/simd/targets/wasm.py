"""WebAssembly: plain, with 128-bit SIMD, and with relaxed SIMD."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from strop.simd import portable
from strop.simd.function import U8, Function, Pointer
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.tile_products import TileProduct
from strop.simd.vector import F32, I32, Vec, in_pieces, join

I8, I16 = np.dtype(np.int8), np.dtype(np.int16)
STACK_BYTES = 1 << 16  # at the start of memory, before all data


@dataclass(frozen=True)
class RelaxedBytes(TileProduct):
    """The relaxed dot product is defined only for inputs below 128. An engine takes larger ones as unsigned or as
    signed, and may saturate, but always in one way. So each kernel asks it, and has a loop for each answer."""

    engine: str = "other"

    @property
    def is_plain(self) -> bool:
        return False

    def versions(self, fn: Function) -> list[tuple[Vec | bool, Self]]:
        zero, lowest = fn.constant(0, I32, 4), fn.constant(-128, I8, 16)
        unsigned = _relaxed_dot(lowest, fn.constant(255, U8, 16), zero).lane(0).equals(4 * -128 * 255)
        signed = _relaxed_dot(lowest, lowest, zero).lane(0).equals(4 * 128 * 128)
        answers = {"unsigned": unsigned, "signed": signed, "other": ~(unsigned | signed)}
        return [(holds, replace(self, engine=engine)) for engine, holds in answers.items()]

    def dot(self, total: Vec, x: Vec, weights: Vec) -> Vec:
        if self.engine == "unsigned":
            return _relaxed_dot(weights, x, total)
        if self.engine == "signed":  # x is (x - 128) + 128
            flip = x.fn.constant(-0x7F7F7F80, I32, 4)
            return _relaxed_dot(weights, x ^ flip, total) - _relaxed_dot(weights, flip, total.like(0).splat(4))
        x, weights = x.bits(np.uint16), weights.bits(I16)
        return total + _dot(x & 255, weights << 8 >> 8) + _dot(x >> 8, weights >> 8)


PLAIN_FLOATS = TileProduct(F32, F32, F32, spare=1, widest=6)
INT16_PRODUCT = TileProduct(I16, I16, I32, 2, latency=1, spare=1, widest=6)
FUSED_FLOATS = TileProduct(F32, F32, F32)
BYTES = RelaxedBytes(U8, I8, I32, 4)


@dataclass(frozen=True)
class Wasm(Target):
    def offset(self, fn: Function, base: str, count: int) -> str:
        """A load or store takes an offset only if it is known not to wrap."""
        if 0 < count <= STACK_BYTES:
            return fn.shared(f"getelementptr inbounds nuw i8, ptr {fn.shared(f'freeze ptr {base}')}, i32 {count}")
        return super().offset(fn, base, count)

    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        return total + in_pieces(4, _dot, a, b) if product == INT16_PRODUCT else super().dot(product, total, a, b)

    def extreme(self, kind: str, a: Vec, b: Vec, b_is_number: bool) -> Vec:
        """The portable form becomes pmin or pmax, which engines on x86 run much faster than min and max."""
        return super().extreme(kind, a, b, True) if b_is_number and a.lanes > 1 else a.intrinsic(f"{kind}imum", b)

    def round(self, x: Vec, mode: str) -> Vec:
        return x.intrinsic(mode)

    def narrow(self, x: Vec, offset: int, dtype: np.dtype, low: int, high: int) -> Vec:
        if not self.vector_bytes or x.lanes % 4 or abs(offset) > 255:
            return super().narrow(x, offset, dtype, low, high)
        halves = [each.intrinsic("sadd.sat", offset) if offset else each for each in _narrowed(x.split(4), I16)]
        return join([portable.clamped(each, low, high) for each in _narrowed(halves, dtype)]).part(0, x.lanes)

    def gather(self, table: Pointer, positions: Vec, size: int | None) -> Vec:
        if size and self.vector_bytes and positions.lanes >= 16 and portable.is_byte_table(table, size, 16):
            return portable.look_up_by_parts(table, positions, size, 16, _swizzle)
        return super().gather(table, positions, size)


@dataclass(frozen=True)
class Relaxed(Wasm):
    """Relaxed SIMD. Its multiply-add may or may not be fused, so only sums of products use it."""

    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        if isinstance(product, RelaxedBytes):
            return in_pieces(4, product.dot, total, a, b)
        if product == FUSED_FLOATS:
            return in_pieces(4, lambda *parts: _call("relaxed.madd", F32, 4, *parts), a, b, total)
        return super().dot(product, total, a, b)

    def truncate(self, x: Vec, dtype: np.dtype) -> Vec:
        if (x.dtype, dtype) != (F32, I32) or x.lanes == 1:
            return super().truncate(x, dtype)
        return in_pieces(4, lambda part: _call("relaxed.trunc.signed", I32, 4, part), x)


def _call(name: str, dtype: np.dtype, lanes: int, *operands: Vec) -> Vec:
    return operands[0].fn.intrinsic(f"wasm.{name}", dtype, lanes, *operands)


def _dot(a: Vec, b: Vec) -> Vec:
    return _call("dot", I32, 4, a.bits(I16), b.bits(I16))


def _relaxed_dot(signed: Vec, small: Vec, total: Vec) -> Vec:
    return _call("relaxed.dot.i8x16.i7x16.add.signed", I32, 4, signed.bits(I8), small.bits(I8), total)


def _narrowed(vectors: list[Vec], dtype: np.dtype) -> list[Vec]:
    """Each two vectors as one of a narrower type, saturated."""
    name = "narrow.unsigned" if dtype.kind == "u" else "narrow.signed"
    pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
    return [_call(name, dtype, 2 * pair[0].lanes, pair[0], pair[-1]) for pair in pairs]


def _swizzle(part: Vec, positions: Vec) -> Vec:
    return _call("swizzle", positions.dtype, 16, part, positions)


# Conversions must not trap: lanes past the end of a tensor hold any value.
WASM = Wasm(
    "wasm",
    "wasm32-unknown-unknown",
    "mvp",
    "+sign-ext,+nontrapping-fptoint",
    index=I32,
    keeps_weights_small=True,
    has_maximum=True,
)
WASMSIMD = replace(
    WASM,
    name="wasmsimd",
    features=f"{WASM.features},+simd128",
    vector_bytes=16,
    registers=15,  # on x86, engines keep one for themselves
    keeps_weights_small=False,
    has_maximum=False,  # not a quick one
    products=(PLAIN_FLOATS, INT16_PRODUCT),
)
WASMRELAXED = Relaxed(
    "wasmrelaxed",
    WASM.triple,
    WASM.cpu,
    f"{WASMSIMD.features},+relaxed-simd",
    vector_bytes=16,
    registers=15,
    products=(FUSED_FLOATS, BYTES, INT16_PRODUCT),
    index=I32,
)

TARGETS = [WASMRELAXED, WASMSIMD, WASM]

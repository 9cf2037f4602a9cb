"""x86-64, from SSE to AVX-512."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from strop.simd import portable
from strop.simd.function import U8, Function, Pointer
from strop.simd.products import FLOATS, Product, integer_product
from strop.simd.target import Target
from strop.simd.vector import BOOL, F32, I32, Index, Vec, in_pieces, join, select, spread

# The byte multiply of SSSE3 and AVX2 saturates, so without VNNI bytes are multiplied as int16.
INT16_PRODUCT = integer_product("int16", "int16", 2, cycles=0.62, latency=1, spare=1)
# It cannot saturate where the weights of a 16-bit sum add up to 128 at most, since 255 * 128 < 2**15.
SMALL_BYTES = integer_product("uint8", "int8", 4, cycles=1.68, latency=1, spare=2, links=2, limit=128)
BYTES = integer_product("uint8", "int8", 4)
FUSED_INT16 = integer_product("int16", "int16", 2)
# Two additions and a multiply-add do the work of two multiply-adds, beside a third that is left as it is.
PAIRED = replace(FLOATS, cycles=0.36, spare=6, paired=True)
PAIRED_INT16 = replace(FUSED_INT16, cycles=0.36, spare=6, paired=True)
EXTENDED_PRECISION = 0x100  # in the x87 control word


@dataclass(frozen=True)
class X86(Target):
    @cached_property
    def _features(self) -> set[str]:
        return self.cpu_features

    def lanes(self, dtype: np.dtype) -> int:
        """SSE has vectors of float32 only, and AVX has 256 bits of floats only."""
        if "sse2" not in self._features:
            return 4 if dtype in (F32, BOOL) else 1
        return super().lanes(dtype) if "avx2" in self._features or dtype.kind == "f" else 16 // dtype.itemsize

    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        if product.depth == 1:
            return super().dot(product, total, a, b)
        widest = self.lanes(I32) if "avx512bw" in self._features else 8 if "avx2" in self._features else 4
        return in_pieces(min(max(total.lanes, 4), widest), lambda *parts: _dot(product, *parts), total, a, b)

    def dot_linked(self, product: Product, total: Vec, a: Sequence[Vec], b: Sequence[Vec]) -> Vec:
        if not product.limit:
            return super().dot_linked(product, total, a, b)
        first, *others = (self.narrow_dot(*[each.splat(total.lanes) for each in pair]) for pair in zip(a, b))
        return self.add_pairs(total, sum(others, first))

    def narrow_dot(self, a: Vec, b: Vec) -> Vec:
        lanes = max(a.lanes, 4)
        name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
        x, y = (each.part(0, lanes).bits(U8) for each in (a, b))
        return a.fn.pure(f"call <{2 * lanes} x i16> @llvm.x86.{name}({x}, {y})", INT16_PRODUCT.a, 2 * lanes)

    def add_pairs(self, total: Vec, halves: Vec) -> Vec:
        lanes = halves.lanes // 2
        ones = total.fn.constant(0x10001, I32, lanes)
        return _dot(INT16_PRODUCT, total.part(0, lanes), halves.bits(I32), ones).part(0, total.lanes)

    def extreme(self, kind: str, a: Vec, b: Vec, b_is_number: bool) -> Vec:
        if b.number == 0 and a.dtype == F32 and a.lanes >= 4:  # LLVM would compare and mask
            lanes = min(1 << a.lanes.bit_length() - 1, self.lanes(F32))
            name, extra = {4: ("sse.{}.ps", ""), 8: ("avx.{}.ps.256", ""), 16: ("avx512.{}.ps.512", ", i32 4")}[lanes]
            return in_pieces(lanes, lambda x, y: y.intrinsic("x86." + name.format(kind), x, extra=extra), a, b)
        result = super().extreme(kind, a, b, True)
        if b_is_number:
            return result
        # All ones is a NaN, and an `or` is cheaper than a blend.
        bits = np.dtype(f"i{a.dtype.itemsize}")
        return (result.bits(bits) | select(b.is_nan(), a.fn.constant(-1, bits), 0)).bits(a.dtype)

    def round(self, x: Vec, mode: str) -> Vec:
        return x.intrinsic(mode) if "sse4.1" in self._features else super().round(x, mode)

    def round_to_int(self, x: Vec) -> Vec:
        if "sse2" not in self._features:
            return super().round_to_int(x)
        return portable.nearest_int(x, I32)

    def narrow(self, x: Vec, offset: int, dtype: np.dtype, low: int, high: int) -> Vec:
        """Packs work within 128 bits, so one permutation at the end puts their results in order."""
        lanes = self.lanes(I32) if "avx2" in self._features else 0
        if not lanes or x.lanes % (2 * lanes) or abs(offset) > 255:
            return super().narrow(x, offset, dtype, low, high)
        vectors = x.split(lanes)
        halves = [_pack("ssdw", a, b, INT16_PRODUCT.a) for a, b in zip(vectors[::2], vectors[1::2])]
        halves = [each.intrinsic("sadd.sat", offset) if offset else each for each in halves]
        order = [i * 4 + vector for vector in range(4) for i in range(lanes // 4)]
        name = "sswb" if dtype.kind == "i" else "uswb"
        packed = [_pack(name, halves[i], halves[i : i + 2][-1], dtype) for i in range(0, len(halves), 2)]
        packed = [portable.clamped(each, low, high) for each in packed]
        return join([each.bits(I32).shuffle(order).bits(dtype) for each in packed]).part(0, x.lanes)

    def scale(self, x: Vec, n: Vec) -> Vec:
        if "avx512f" not in self._features or x.dtype != F32 or x.lanes < 16:
            return super().scale(x, n)
        call = "call <16 x float> @llvm.x86.avx512.mask.scalef.ps.512({}, {}, <16 x float> poison, i16 -1, i32 4)"
        return in_pieces(16, lambda *parts: x.fn.pure(call.format(*parts), F32, 16), x, n)

    def from_half(self, bits: Vec) -> Vec:
        return bits.bits(np.float16).to(F32) if self.has_half else super().from_half(bits)

    def to_half(self, x: Vec) -> Vec:
        return x.to(np.float16).bits(np.uint16) if self.has_half else super().to_half(x)

    def mul_shift(self, x: Vec, multiplier: Vec, shift: Vec) -> Vec:
        """Even and odd lanes are multiplied where they lie, which saves widening them."""
        lanes = max(x.lanes, multiplier.lanes, shift.lanes)
        if lanes % 2 or x.dtype != I32 or "sse4.1" not in self._features:
            return super().mul_shift(x, multiplier, shift)
        fixed = shift.number
        operands = [operand.bits(np.int64) for operand in spread(x, multiplier, shift)]
        halves = []
        for down in (0, 32):
            a, b, count = ((operand.to(np.uint64) >> down).to(np.int64) for operand in operands)
            count = (count & 63).to(np.uint64) if fixed is None else x.fn.constant(int(fixed) & 63, np.uint64)
            total = (((a << 32) >> 32) * ((b << 32) >> 32)).to(np.uint64) + ((1 << count) >> 1)
            if fixed is None or fixed > 32:  # AVX2 cannot shift 64 bits arithmetically, so shift a biased total
                total = ((total ^ (1 << 63)) >> count) - (count.like(1 << 63) >> count)
            else:
                total >>= count
            halves.append(total.bits(I32))
        return halves[0].shuffle([i if i % 2 == 0 else lanes + i - 1 for i in range(lanes)], halves[1])

    def has_masks(self, dtype: np.dtype) -> bool:
        return "avx512bw" in self._features or ("avx" in self._features and dtype.itemsize >= 4)

    def load_part(self, source: Pointer, lanes: int, count: Index) -> Vec:
        if self.has_masks(source.dtype) and isinstance(count, int) and count.bit_count() > 1:
            return portable.masked_load(source, lanes, count)
        return super().load_part(source, lanes, count)

    def store_part(self, destination: Pointer, value: Vec, count: Index) -> None:
        # The masked store of AVX is slow on AMD; that of AVX-512 is not.
        if "avx512bw" in self._features and isinstance(count, int) and count.bit_count() > 1:
            portable.masked_store(destination, value, count)
        else:
            super().store_part(destination, value, count)

    def gather(self, table: Pointer, positions: Vec, size: int | None) -> Vec:
        if size and positions.lanes >= 4 and self.has_tables and portable.is_byte_table(table, size, 256):
            quarters = [(table + start).load(64) for start in range(0, size, 64)]
            return in_pieces(64, lambda at: _permute_bytes(quarters, at), positions.to(U8))
        if size and positions.lanes >= 16 and "ssse3" in self._features and portable.is_byte_table(table, size, 256):
            lanes = min(positions.lanes, self.lanes(U8))
            parts = [join([(table + start).load(16)] * (lanes // 16)) for start in range(0, size, 16)]
            return in_pieces(lanes, lambda at: _look_up(parts, at), positions.to(U8))
        if "avx512f" in self._features and table.dtype.itemsize >= 4 and positions.lanes >= 8:
            return portable.gather(table, positions)
        return super().gather(table, positions, size)

    def prefetch(self, address: Pointer) -> None:
        portable.prefetch(address)

    def pause(self, fn: Function) -> None:
        fn.emit("call void @llvm.x86.sse2.pause()")


@dataclass(frozen=True)
class Sse(X86):
    @contextmanager
    def standard_floats(self, fn: Function) -> Iterator[None]:
        """The x87 unit computes float64 here, and keeps 64 bits unless it is told otherwise."""
        saved = fn.assign("call i256 @llvm.get.fpenv()")
        fn.emit(f"call void @llvm.set.fpenv(i256 {fn.assign(f'and i256 {saved}, {~EXTENDED_PRECISION}')})")
        yield
        fn.emit(f"call void @llvm.set.fpenv(i256 {saved})")


def _look_up(parts: list[Vec], at: Vec) -> Vec:
    """A look-up among 256 bytes. pshufb reads bits 0 to 3 of a position and gives zero for bit 7; blends read the
    others."""
    name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[at.lanes]

    def pick(part: Vec, positions: Vec) -> Vec:
        return at.fn.pure(f"call {at.type} @llvm.x86.{name}({part}, {positions})", part.dtype, at.lanes)

    def among(first: int, count: int) -> Vec:
        if count == 1:
            return pick(parts[first], at) | pick(parts[first + 8], at ^ 0x80)
        upper = (at.bits(np.int16) << 5 - count.bit_length()).bits(np.int8) < 0
        return select(upper, among(first + count // 2, count // 2), among(first, count // 2))

    return among(0, 8)


def _permute_bytes(quarters: list[Vec], at: Vec) -> Vec:
    call = "call <64 x i8> @llvm.x86.avx512.vpermi2var.qi.512({}, {}, {})"
    low, high = (at.fn.pure(call.format(a, at, b), a.dtype, 64) for a, b in (quarters[:2], quarters[2:]))
    return select(at.bits(np.int8) < 0, high, low)


def _pack(name: str, a: Vec, b: Vec, dtype: np.dtype) -> Vec:
    name = f"avx512.pack{name}.512" if a.lanes * a.dtype.itemsize == 64 else f"avx2.pack{name}"
    return a.fn.pure(f"call {a.fn.vector_type(dtype, 2 * a.lanes)} @llvm.x86.{name}({a}, {b})", dtype, 2 * a.lanes)


def _dot(product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
    operands, bits = f"{a.bits(product.a)}, {b.bits(product.b)}", 32 * total.lanes
    if name := {BYTES: "vpdpbusd", FUSED_INT16: "vpdpwssd", PAIRED_INT16: "vpdpwssd"}.get(product):
        return total.fn.pure(f"call {total.type} @llvm.x86.avx512.{name}.{bits}({total}, {operands})", I32, total.lanes)
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
    return total + total.fn.pure(f"call {total.type} @llvm.x86.{name}({operands})", I32, total.lanes)


def for_cpu(target: Target, is_amd: bool) -> Target:
    """The target with the products that pay only on some cores. AMD's add and multiply 512 bits in separate units."""
    has_adders = is_amd and "avx512f" in target.cpu_features
    paired = [PAIRED, PAIRED_INT16] if FUSED_INT16 in target.products else [PAIRED]
    return replace(target, products=(*target.products, *paired)) if has_adders else target


def _extend(base: X86, name: str, features: str, qemu_cpu: str = "", **changes: object) -> X86:
    features = f"{base.features},{features}"
    return replace(base, name=name, features=features, qemu_cpu=qemu_cpu, **changes)  # type: ignore[arg-type]


SSE2 = X86(
    "sse2",
    "x86_64-unknown-linux-gnu",
    "x86-64",
    "+sse,+sse2",
    vector_bytes=16,
    products=(FLOATS, INT16_PRODUCT),
    qemu_cpu="qemu64,-pni",
)
SSE = Sse("sse", SSE2.triple, SSE2.cpu, "+sse,-sse2", vector_bytes=16, qemu_cpu="qemu64,-sse2,-pni")
SSE41 = _extend(SSE2, "sse41", "+ssse3,+sse4.1", "Penryn", products=(FLOATS, INT16_PRODUCT, SMALL_BYTES))
# Tuned for older models than Haswell, LLVM loads ahead, and spills.
AVX = _extend(SSE41, "avx", "+avx", "SandyBridge", vector_bytes=32, tuning="haswell")
AVX2 = _extend(AVX, "avx2", "+avx2,+fma,+f16c,+bmi2", "Haswell", has_fma=True, has_half=True)
AVXVNNI = _extend(AVX2, "avxvnni", "+avxvnni", products=(FLOATS, BYTES, FUSED_INT16), l2_bytes=1 << 20)
AVX512F = _extend(
    AVX2, "avx512f", "+avx512f,+avx512bw,+avx512dq,+avx512vl", vector_bytes=64, registers=32, l2_bytes=1 << 20
)
AVX512VNNI = _extend(AVX512F, "avx512vnni", "+avx512vnni", products=(FLOATS, BYTES, FUSED_INT16))
AVX512VBMI = _extend(AVX512VNNI, "avx512vbmi", "+avx512vbmi", has_tables=True)

TARGETS = [AVX512VBMI, AVX512VNNI, AVX512F, AVXVNNI, AVX2, AVX, SSE41, SSE2, SSE]

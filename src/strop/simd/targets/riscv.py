"""RV64 with the vector extension. Fixed widths assume only the shortest vector length, 128 bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strop.simd import portable
from strop.simd.function import Function, Pointer
from strop.simd.products import FLOATS, integer_product
from strop.simd.target import Target
from strop.simd.vector import I32, Index, Vec, select


@dataclass(frozen=True)
class RiscV(Target):
    def round(self, x: Vec, mode: str) -> Vec:
        return portable.copy_sign(abs(x).intrinsic("floor"), x) if mode == "trunc" else x.intrinsic(mode)

    def round_to_int(self, x: Vec) -> Vec:
        return portable.nearest_int(x, I32) if x.lanes > 1 else super().round_to_int(x)

    def truncate(self, x: Vec, dtype: np.dtype) -> Vec:
        """Truncate without the vector conversions of a fixed rounding mode, which abort qemu 7. `round` avoids them
        too."""
        if x.lanes == 1:
            return super().truncate(x, dtype)
        whole, wide = self.round(x, "trunc"), I32 if np.can_cast(dtype, I32) else np.dtype(np.int64)
        return portable.nearest_int(
            select(whole >= 2.0**63, whole - 2.0**64, whole) if dtype == np.uint64 else whole, wide
        ).to(dtype)

    def mul_add_part(self, x: Vec, vector: Vec, total: Vec, count: Index | None) -> Vec:
        """At the length of the load before it, which then need not be set again."""
        if count is None or total.lanes == 1:
            return super().mul_add_part(x, vector, total, count)
        fn, length = x.fn, _length(x.fn, total.lanes, count)

        def call(name: str, *operands: Vec) -> Vec:
            return fn.intrinsic(f"vp.{name}", total.dtype, total.lanes, *operands, length)

        if total.dtype.kind == "f":
            return call("fma", x.splat(total.lanes), vector, total)
        widen = "sext" if vector.dtype.kind == "i" else "zext"
        a, b = (each if each.dtype == total.dtype else call(widen, each) for each in (x.splat(total.lanes), vector))
        return call("add", call("mul", a, b), total)

    def has_masks(self, dtype: np.dtype) -> bool:
        return True

    def load_part(self, source: Pointer, lanes: int, count: Index) -> Vec:
        fn, type = source.fn, source.fn.vector_type(source.dtype, lanes)
        if lanes == 1:
            return super().load_part(source, lanes, count)
        return Vec(fn, fn.assign(f"call {type} @llvm.vp.load({_access(source, lanes, count)})"), source.dtype, lanes)

    def store_part(self, destination: Pointer, value: Vec, count: Index) -> None:
        if value.lanes == 1:
            return super().store_part(destination, value, count)
        value.fn.emit(f"call void @llvm.vp.store({value}, {_access(destination, value.lanes, count)})")

    def gather(self, table: Pointer, positions: Vec, size: int | None) -> Vec:
        if positions.lanes == 1:
            return super().gather(table, positions, size)
        # An indexed load takes offsets of any width, and narrow ones need fewer registers.
        narrow = np.min_scalar_type(size - 1) if size else positions.dtype
        return portable.gather(table, positions.to(narrow) if narrow.itemsize < positions.dtype.itemsize else positions)

    def fold(self, vector: Vec, kind: str, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        if kind != "prod":
            return portable.reduce_lanes(vector, kind)
        total = vector.fn.var(vector.lane(0))  # no instruction multiplies lanes together
        for i in vector.fn.loop(vector.fn.elements(vector.lanes), 1):
            total.set(combine(total.get(), vector.lane(i)))
        return total.get()

    def clock(self, fn: Function) -> Vec:
        return fn.call("@llvm.readsteadycounter", returns=np.int64)  # Linux forbids the cycle counter


def _access(address: Pointer, lanes: int, count: Index) -> str:
    return f"ptr align {address.dtype.itemsize} {address.name}, {_length(address.fn, lanes, count)}"


def _length(fn: Function, lanes: int, count: Index) -> str:
    """The operands that touch `count` elements by setting the vector length, with no mask."""
    return f"{fn.constant(True, bool, lanes)}, {fn.index(count).max(0).min(fn.elements(lanes)).to(np.int32)}"


RVV = RiscV(
    "rvv",
    "riscv64-unknown-linux-gnu",
    "generic-rv64",
    "+m,+a,+f,+d,+c,+v",
    vector_bytes=16,
    registers=28,  # one is for masks, and LLVM's schedule needs a few
    has_fma=True,
    scalable=True,
    joins_freely=False,
    most_columns=2,  # a vector load takes no offset
    products=(FLOATS, integer_product("int16", "int16", 1)),  # LLVM makes vwmacc of the plain form
    qemu_cpu="rv64,v=true,vlen={bits},vext_spec=v1.0,zba=false,zbb=false,zbs=false",
)

TARGETS = [RVV]

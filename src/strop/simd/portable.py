"""Operations built from plain integer and float arithmetic, for targets that lack an instruction.

LLVM would call the C library for these, and generated code may have no undefined symbols.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from strop.simd.function import U8, Pointer
from strop.simd.vector import F32, I32, Index, Vec, element_type, in_pieces, select


def pieces(count: int, most: int = 0) -> list[tuple[int, int]]:
    """`count` elements as (start, size) runs whose sizes are powers of two, the largest first and none over `most`."""
    whole, rest = divmod(count, most) if most else (0, count)
    sizes = [most] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
    return [(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def first_lanes(like: Pointer | Vec, lanes: int, count: Index) -> Vec:
    """True in the first `count` lanes."""
    return like.fn.lane_numbers(lanes) < like.fn.index(count).to(I32)


def masked_load(source: Pointer, lanes: int, count: Index) -> Vec:
    fn, type = source.fn, source.fn.vector_type(source.dtype, lanes)
    operands = f"ptr align 1 {source.name}, {first_lanes(source, lanes, count)}, {type} zeroinitializer"
    return Vec(fn, fn.assign(f"call {type} @llvm.masked.load({operands})"), source.dtype, lanes)


def masked_store(destination: Pointer, value: Vec, count: Index) -> None:
    mask = first_lanes(value, value.lanes, count)
    value.fn.emit(f"call void @llvm.masked.store({value}, ptr align 1 {destination.name}, {mask})")


def gather(table: Pointer, positions: Vec) -> Vec:
    """LLVM's own gather, for targets with an instruction that gathers."""
    fn, lanes = table.fn, positions.lanes
    pointers = f"<{'vscale x ' if fn.scalable else ''}{lanes} x ptr>"
    offsets = positions.to(fn.target.index)
    addresses = fn.shared(f"getelementptr [{table.dtype.itemsize} x i8], {table}, {offsets}")
    type, every = fn.vector_type(table.dtype, lanes), fn.constant(True, bool, lanes)
    operands = f"{pointers} align {table.dtype.itemsize} {addresses}, {every}, {type} poison"
    return Vec(fn, fn.assign(f"call {type} @llvm.masked.gather({operands})"), table.dtype, lanes)


def is_byte_table(table: Pointer, size: int, part: int) -> bool:
    """Whether a byte can index the table, and it is whole parts of `part` bytes."""
    return table.dtype.itemsize == 1 and size <= 256 and size % part == 0


def look_up_by_parts(table: Pointer, positions: Vec, size: int, part: int, look_up: Callable[[Vec, Vec], Vec]) -> Vec:
    """`look_up` picks 16 bytes from `part` of them, and gives zero for a position outside."""
    parts = {start: (table + start).load(part) for start in range(0, size, part)}

    def look_up_all(at: Vec) -> Vec:
        return reduce(operator.or_, [look_up(entries, at - start) for start, entries in parts.items()])

    return in_pieces(16, look_up_all, positions.to(U8)).to(table.dtype)


def reduce_lanes(vector: Vec, kind: str) -> Vec:
    """The "sum", "max" or "min" of all lanes, for targets with instructions that do it."""
    if vector.lanes == 1:
        return vector
    names = {"f": ("fadd", "fmaximum", "fminimum"), "i": ("add", "smax", "smin"), "b": ("or", "or", "and")}
    name = names.get(vector.dtype.kind, ("add", "umax", "umin"))[("sum", "max", "min").index(kind)]
    flags, start = ("reassoc ", f"{vector.like(-0.0)}, ") if name == "fadd" else ("", "")
    call = f"call {flags}{element_type(vector.dtype)} @llvm.vector.reduce.{name}({start}{vector})"
    return vector.fn.pure(call, vector.dtype, 1)


def prefetch(address: Pointer) -> None:
    address.fn.emit(f"call void @llvm.prefetch({address}, i32 0, i32 2, i32 1)")


def any_lane(condition: Vec) -> Vec:
    return reduce_lanes(condition, "max")


def frozen(x: Vec) -> Vec:
    """Lanes that may hold any value settle on one, so that they are safe to branch on."""
    return x.fn.pure(f"freeze {x}", x.dtype, x.lanes)


def clamped(x: Vec, low: int, high: int) -> Vec:
    span = np.iinfo(x.dtype)
    x = x.max(low) if low > span.min else x
    return x.min(high) if high < span.max else x


def bits_of(x: Vec) -> Vec:
    return x.bits(f"i{x.dtype.itemsize}")


def fraction_bits(x: Vec) -> int:
    return int(np.finfo(x.dtype).nmant)


def copy_sign(size: Vec, sign: Vec) -> Vec:
    return size.intrinsic("copysign", sign)


def rounder(like: Vec, offset: int | None = 0) -> float:
    """Adding this rounds a small float to a whole n, and leaves the exponent field of 2**(n + offset) in the last bits.

    With `None` it leaves n itself there.
    """
    return 1.5 * 2.0 ** fraction_bits(like) + (0 if offset is None else int(np.finfo(like.dtype).maxexp) - 1 + offset)


def power_of_two(biased: Vec) -> Vec:
    """2**n from the sum of n and `rounder`."""
    return (bits_of(biased) << fraction_bits(biased)).bits(biased.dtype)


def scale(x: Vec, n: Vec) -> Vec:
    """`x * 2**n`, in two factors, since 2**n may be out of range where the product is not."""
    both = bits_of(n + rounder(n, int(np.finfo(n.dtype).maxexp) - 1)).to(f"u{n.dtype.itemsize}")
    first = (both >> 1) << fraction_bits(n)
    return x * first.bits(n.dtype) * ((both << fraction_bits(n)) - first).bits(n.dtype)


def nearest_int(x: Vec, dtype: np.dtype) -> Vec:
    """The nearest integer, for targets with a conversion that rounds to nearest."""
    return x.fn.pure(f"call {x.fn.vector_type(dtype, x.lanes)} @llvm.lrint({x})", dtype, x.lanes)


def round_whole(x: Vec, mode: str) -> Vec:
    """Adding 2**23 pushes the fraction out of a float32, with ties to even."""
    whole, size = 2.0 ** fraction_bits(x), abs(x)
    near = select(size < whole, (size + whole) - whole, size)
    if mode == "trunc":
        near = select(near > size, near - 1.0, near)
    near = copy_sign(near, x)
    if mode == "floor":
        return select(near > x, near - 1.0, near)
    return copy_sign(select(near < x, near + 1.0, near), x) if mode == "ceil" else near


def sqrt(x: Vec) -> Vec:
    """Correctly rounded, a bit at a time in integers."""
    fn, width, bias = x.fn, fraction_bits(x), int(np.finfo(x.dtype).maxexp) - 1
    denormal = x < float(np.finfo(x.dtype).tiny)
    bits = bits_of(select(denormal, x * 4.0**width, x))
    exponent = (bits >> width) - select(denormal, bits.like(bias + 2 * width), bias)
    left = fn.var(((bits & (1 << width) - 1) | 1 << width) << (exponent & 1) + 1)
    root, bit = fn.var(bits & 0), fn.var(bits.like(2 << width))
    for _ in fn.loop(width + 2):
        trial = root.get() * 2 + bit.get()
        fits = trial <= left.get()
        root.set(select(fits, root.get() + bit.get(), root.get()))
        left.set(select(fits, left.get() - trial, left.get()) * 2)
        bit.set(bit.get() >> 1)
    result = (((root.get() + 1) >> 1) + (((exponent >> 1) + (bias - 1)) << width)).bits(x.dtype)  # no root is a tie
    return select((x > 0.0) & (x < np.inf), result, select(x < 0.0, np.nan, x))


def from_half(bits: Vec) -> Vec:
    wide = bits.to(I32)
    size = wide & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, wide.like(224 << 23), 112 << 23)
    small = (size.to(F32) * 2.0**-24).bits(I32)
    return (select(size < 0x400, small, normal) | ((wide & 0x8000) << 16)).bits(F32)


def to_half(x: Vec) -> Vec:
    size = abs(x).bits(I32)
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    small = (abs(x) + 0.5).bits(I32) - (126 << 23)  # the sum's last place is that of a denormal float16
    result = select(size < 113 << 23, small, normal.min(0x7C00))
    return (select(x.is_nan(), 0x7E00, result) | ((x.bits(I32) >> 16) & 0x8000)).to(np.uint16)

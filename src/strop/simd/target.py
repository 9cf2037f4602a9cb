"""What a kernel may ask of an instruction set. Each operation has a portable default here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from strop.errors import InputError
from strop.simd import portable, triple
from strop.simd.function import Function, Pointer
from strop.simd.products import FLOATS, Product, integer_product
from strop.simd.vector import BOOL, Index, Vec, fold_lanes, join, select


@dataclass(frozen=True)
class Target:
    """An instruction set. It may be compiled for any system of its architecture."""

    name: str
    triple: str
    cpu: str
    features: str = ""
    vector_bytes: int = 0  # 0 for none
    registers: int = 16
    has_fma: bool = False
    scalable: bool = False  # whether functions may use vectors whose length only the CPU knows
    products: tuple[Product, ...] = (FLOATS, integer_product("int8", "int8", 1))
    index: np.dtype = np.dtype(np.int64)  # noqa: RUF009
    keeps_weights_small: bool = False  # whether memory is too scarce for methods that enlarge the weights
    small_memory: bool = False  # whether the arena should be as small as it can be, at a little cost in time
    has_half: bool = False  # whether one instruction widens float16
    has_maximum: bool = False  # whether one quick instruction takes a float maximum and keeps NaN
    flushes: bool = False  # whether float32 vectors take denormals for zero
    has_tables: bool = False  # whether a look-up among 256 bytes takes only a few instructions
    tuning: str = ""  # the CPU to schedule instructions for, if not `cpu`
    joins_freely: bool = True  # whether several vectors can act as one without lying in neighbouring registers
    most_columns: int = 8  # of a depthwise tile, each of which has addresses of its own
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    needs_helpers: bool = False  # whether code may call the C compiler's arithmetic helpers, and so must be linked
    qemu_cpu: str = ""  # the least CPU of qemu's that has it, so that an instruction from a later one traps
    qemu_board: str = ""  # a whole machine to emulate instead

    @property
    def architecture(self) -> str:
        return triple.architecture(self.triple)

    @property
    def system(self) -> str:
        return triple.system(self.triple)

    @property
    def object_format(self) -> str:
        return triple.object_format(self.triple)

    @property
    def cpu_features(self) -> set[str]:
        """What a CPU must have, in LLVM's names."""
        return {each[1:] for each in self.features.split(",") if each[:1] == "+" and not each.startswith("+reserve-")}

    def on(self, other: str) -> Target:
        """The same instructions, with the calling convention and object format of another triple."""
        if triple.architecture(other) != self.architecture:
            raise InputError(f"the target {self.name} is for {self.architecture}, and the triple {other!r} is not")
        return replace(self, triple=triple.spelled_out(other))

    def lanes(self, dtype: np.dtype) -> int:
        return max(self.vector_bytes // dtype.itemsize, 1)

    def products_into(self, total: np.dtype) -> list[Product]:
        return [each for each in self.products if each.total == total]

    def plain_product(self, operands: np.dtype, total: np.dtype) -> Product:
        """Lane by lane: as the target lists it, or else by the portable default."""
        wanted = Product(operands, operands, total, cycles=0.5 if total.kind == "f" else 1.5)
        listed = [each for each in self.products_into(total) if each.is_plain and each.depth == each.rows == 1]
        return next((each for each in listed if each.a == each.b == operands), wanted)

    def dot(self, product: Product, total: Vec, a: Vec, b: Vec) -> Vec:
        """One step of `product`. It wraps, and never saturates."""
        if product.depth == 1:
            return a.mul_add(b, total)
        wide = a.splat(total.lanes).bits(product.a).to(total.dtype) * b.bits(product.b).to(total.dtype)
        for first in range(product.depth):
            total += wide.shuffle(range(first, wide.lanes, product.depth))
        return total

    def dot_linked(self, product: Product, total: Vec, a: Sequence[Vec], b: Sequence[Vec]) -> Vec:
        """Up to `product.links` steps."""
        for pair in zip(a, b):
            total = self.dot(product, total, *pair)
        return total

    def narrow_dot(self, a: Vec, b: Vec) -> Vec:
        """One step of a product with a limit, as two int16 for each lane. Linked steps add those up."""
        raise NotImplementedError

    def add_pairs(self, total: Vec, halves: Vec) -> Vec:
        """`total` plus the two int16 that each of its lanes has."""
        raise NotImplementedError

    def mul_add_part(self, x: Vec, vector: Vec, total: Vec, count: Index | None) -> Vec:
        """`x * vector + total` in the total's type. Lanes past `count` may hold any value."""
        return x.to(total.dtype).mul_add(vector.to(total.dtype), total)

    def compare(self, instruction: str, a: Vec, b: Vec) -> Vec:
        return a.fn.pure(f"{instruction} {a}, {b.name}", BOOL, a.lanes)

    def extreme(self, kind: str, a: Vec, b: Vec, b_is_number: bool) -> Vec:
        """The float "min" or "max", NaN if either operand is. `b_is_number` promises that `b` is not."""
        result = select(b < a if kind == "min" else b > a, b, a)
        return result if b_is_number else select(b.is_nan(), b, result)

    def round(self, x: Vec, mode: str) -> Vec:
        """Round to a whole float; `mode` is "roundeven", "floor", "ceil" or "trunc"."""
        return portable.round_whole(x, mode)

    def round_to_int(self, x: Vec) -> Vec:
        """float32 to the nearest int32, ties to even. It must be in range."""
        return self.round(x, "roundeven").to(np.int32)

    def truncate(self, x: Vec, dtype: np.dtype) -> Vec:
        """A float to an integer type, toward zero. It must be in range."""
        instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        return x.fn.pure(f"{instruction} {x} to {x.fn.vector_type(dtype, x.lanes)}", dtype, x.lanes)

    def to_float(self, x: Vec, dtype: np.dtype) -> Vec:
        instruction = "sitofp" if x.dtype.kind == "i" else "uitofp"
        return x.fn.pure(f"{instruction} {x} to {x.fn.vector_type(dtype, x.lanes)}", dtype, x.lanes)

    def narrow(self, x: Vec, offset: int, dtype: np.dtype, low: int, high: int) -> Vec:
        """`x + offset`, which fits int32, as bytes from `low` to `high`."""
        span = np.iinfo(dtype)
        return portable.clamped((x + offset).max(span.min).min(span.max).to(dtype, fits=True), low, high)

    def sqrt(self, x: Vec) -> Vec:
        return x.intrinsic("sqrt")

    def scale(self, x: Vec, n: Vec) -> Vec:
        """`x * 2**n`, for a whole float `n` of up to twice the exponent range."""
        return portable.scale(x, n)

    def from_half(self, bits: Vec) -> Vec:
        """uint16 that holds float16, to float32."""
        return portable.from_half(bits)

    def to_half(self, x: Vec) -> Vec:
        return portable.to_half(x)

    def mul_shift(self, x: Vec, multiplier: Vec, shift: Vec) -> Vec:
        """The primitive of that name."""
        count = (shift & 63).to(np.int64)
        return ((x.to(np.int64) * multiplier.to(np.int64) + ((1 << count) >> 1)) >> count).to(x.dtype)

    def high_product(self, x: Vec, multiplier: Vec) -> Vec:
        """`mul_shift` by 31, of int32 and a multiplier of at least 2**30."""
        return self.mul_shift(x, multiplier, x.like(31))

    def offset(self, fn: Function, base: str, count: int) -> str:
        """The address that lies a known count of bytes from `base`."""
        return fn.shared(f"getelementptr i8, ptr {base}, i64 {count}")

    def has_masks(self, dtype: np.dtype) -> bool:
        """Whether one instruction loads or stores part of a vector."""
        return False

    def load_part(self, source: Pointer, lanes: int, count: Index) -> Vec:
        if isinstance(count, int):
            return join([(source + start).load(size) for start, size in portable.pieces(count)]).part(0, lanes)
        return portable.masked_load(source, lanes, count)

    def store_part(self, destination: Pointer, value: Vec, count: Index) -> None:
        if isinstance(count, int):
            for start, size in portable.pieces(count):
                (destination + start).store(value.part(start, size))
        else:
            portable.masked_store(destination, value, count)

    def gather(self, table: Pointer, positions: Vec, size: int | None) -> Vec:
        """The elements at `positions`, all inside the table. `size` is its length, where that is known."""
        wide = table.fn.target.index
        return join([(table + positions.lane(i).to(wide)).load() for i in range(positions.lanes)])

    def fold(self, vector: Vec, kind: str, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """The "sum", "prod", "max" or "min" of all lanes."""
        return fold_lanes(vector, combine)

    def prefetch(self, address: Pointer) -> None:
        """Start to bring a line into the second-level cache. The address need not be valid."""

    def clock(self, fn: Function) -> Vec:
        """A count of ticks, at a rate that depends on the CPU."""
        return fn.call("@llvm.readcyclecounter", returns=np.int64)

    def pause(self, fn: Function) -> None:
        """Tell the core that this is a spin-wait."""

    @contextmanager
    def standard_floats(self, fn: Function) -> Iterator[None]:
        """Round each float operation inside the block to its own type."""
        yield

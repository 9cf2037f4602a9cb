"""Values of the vector language. A scalar is a vector of one lane, and spreads to any width that it meets."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from strop.simd.function import Function

BOOL, I32, F32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)


@cache
def element_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


class _TypeNames(dict[tuple[np.dtype, int], str]):
    """LLVM's name for each element type and number of lanes."""

    def __init__(self, scale: str) -> None:
        self.scale = scale

    def __missing__(self, key: tuple[np.dtype, int]) -> str:
        element, lanes = element_type(key[0]), key[1]
        return self.setdefault(key, element if lanes == 1 else f"<{self.scale}{lanes} x {element}>")


TYPE_NAMES = {False: _TypeNames(""), True: _TypeNames("vscale x ")}  # by whether vectors are scalable


def literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(np.float32(number)) if dtype.itemsize == 4 else number).hex()
    return str(int(bool(number))) if dtype.kind == "b" else str(int(number))


def _arithmetic(on_floats: str, on_signed: str, on_unsigned: str = "", neutral: Any = None) -> Any:
    instructions = {"f": on_floats, "i": on_signed, "u": on_unsigned or on_signed, "b": on_unsigned or on_signed}

    def forward(self: Vec, other: Any) -> Vec:
        kind = self.dtype.kind
        if kind != "f" and isinstance(other, int) and other == neutral:
            return self
        if kind == "i" and type(other) is int and self.lanes == 1:  # as most arithmetic on indices is
            a, b = self, str(other)
        else:
            a, second = spread(self, other)
            b = second.name
        return Vec(a.fn, a.fn.shared(f"{instructions[kind]} {a.typed}, {b}"), a.dtype, a.lanes)

    return forward


def _reflected(forward: Callable[[Vec, Any], Vec]) -> Any:
    return lambda self, other: forward(self.like(other), self)


def _comparison(on_floats: str, on_signed: str, on_unsigned: str = "") -> Any:
    def compare(self: Vec, other: Any) -> Vec:
        a, b = spread(self, other)
        instruction = self._pick(f"fcmp {on_floats}", f"icmp {on_signed}", f"icmp {on_unsigned or on_signed}")
        return a.fn.target.compare(instruction, a, b)

    return compare


class Vec:
    """An SSA value. Operators are single instructions: `/` and `%` on integers truncate, and nothing is contracted."""

    __slots__ = ("dtype", "fn", "lanes", "name", "number", "type", "typed")
    __array_ufunc__ = None

    def __init__(self, fn: Function, name: str, dtype: np.dtype, lanes: int, number: Any = None) -> None:
        self.fn, self.name, self.dtype, self.lanes = fn, name, dtype, lanes
        self.number = number  # the value of every lane, if this is a constant
        self.type = fn.types[dtype, lanes]
        self.typed = f"{self.type} {name}"  # as an operand

    def __str__(self) -> str:
        return self.typed

    def __bool__(self) -> bool:
        raise TypeError("a Vec has no truth value while code is being generated")

    def like(self, other: Any) -> Vec:
        """A number as a constant of this type."""
        return other if isinstance(other, Vec) else self.fn.constant(other, self.dtype)

    def _pick(self, on_floats: str, on_signed: str, on_unsigned: str = "") -> str:
        kind = self.dtype.kind
        return on_floats if kind == "f" else on_signed if kind == "i" else on_unsigned or on_signed

    __add__ = __radd__ = _arithmetic("fadd", "add", neutral=0)
    __sub__ = _arithmetic("fsub", "sub", neutral=0)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", neutral=1)
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv", neutral=1)
    __mod__ = _arithmetic("", "srem", "urem")
    __and__ = __rand__ = _arithmetic("", "and")
    __or__ = __ror__ = _arithmetic("", "or")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl", neutral=0)
    __rshift__ = _arithmetic("", "ashr", "lshr", neutral=0)
    __rsub__, __rtruediv__, __rlshift__ = _reflected(__sub__), _reflected(__truediv__), _reflected(__lshift__)
    __lt__, __le__ = _comparison("olt", "slt", "ult"), _comparison("ole", "sle", "ule")
    __gt__, __ge__ = _comparison("ogt", "sgt", "ugt"), _comparison("oge", "sge", "uge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> Vec:
        return self.fn.pure(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __abs__(self) -> Vec:
        if self.dtype.kind == "i":
            return self.intrinsic("abs", extra=", i1 0")
        return self.intrinsic("fabs") if self.dtype.kind == "f" else self

    def is_nan(self) -> Vec:
        return self.differs(self)

    def intrinsic(self, name: str, *others: Any, extra: str = "") -> Vec:
        """An LLVM intrinsic whose operands and result all have this type."""
        operands = spread(self, *others)
        text = f"call {operands[0].type} @llvm.{name}({', '.join([each.typed for each in operands])}{extra})"
        return self.fn.pure(text, self.dtype, operands[0].lanes)

    def mul_add(self, factor: Any, addend: Any) -> Vec:
        """`self * factor + addend`, fused where the target can."""
        if self.dtype.kind == "f" and self.fn.target.has_fma:
            return self.intrinsic("fma", factor, addend)
        return self * factor + addend

    def min(self, other: Any) -> Vec:
        """The lesser; for floats, NaN if either is."""
        return self._extreme("min", other)

    def max(self, other: Any) -> Vec:
        """The greater; for floats, NaN if either is."""
        return self._extreme("max", other)

    def _extreme(self, kind: str, other: Any) -> Vec:
        if self.dtype.kind != "f":
            return self.intrinsic(self._pick("", "s", "u") + kind, other)
        a, b = spread(self, other)
        a, b = (b, a) if a.number is not None else (a, b)
        return self.fn.target.extreme(kind, a, b, b_is_number=b.number is not None and b.number == b.number)

    def to(self, dtype: DTypeLike, fits: bool = False) -> Vec:
        """Convert. A float truncates and must be in range. `fits` promises that narrowing loses nothing."""
        old, new = self.dtype, np.dtype(dtype)
        if new.kind == "b" and old.kind != "b":
            return self.differs(0)
        if element_type(old) == element_type(new):
            return Vec(self.fn, self.name, new, self.lanes)
        if old.kind == "f" and new.kind != "f":
            return self.fn.target.truncate(self, new)
        if old.kind == "f":
            instruction = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif new.kind == "f":
            return self.to(I32).to(new) if old.itemsize < 4 else self.fn.target.to_float(self, new)
        elif new.itemsize < old.itemsize:
            instruction = "trunc"
            if fits and old.kind == "i":
                instruction += " nsw" if new.kind == "i" else " nuw"
        else:
            instruction = self._pick("", "sext", "zext")
        return self.fn.pure(f"{instruction} {self} to {self.fn.vector_type(new, self.lanes)}", new, self.lanes)

    def bits(self, dtype: DTypeLike) -> Vec:
        """The same bytes as another element type; the number of lanes follows."""
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        type = self.fn.vector_type(new, lanes)
        return (
            Vec(self.fn, self.name, new, lanes)
            if type == self.type
            else self.fn.pure(f"bitcast {self} to {type}", new, lanes)
        )

    def splat(self, lanes: int) -> Vec:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "vectors of different widths"
        if self.number is not None:
            return self.fn.constant(self.number, self.dtype, lanes)
        type = self.fn.vector_type(self.dtype, lanes)
        first = self.fn.pure(f"insertelement {type} poison, {self}, i32 0", self.dtype, lanes)
        zeros = f"{self.fn.vector_type(I32, lanes)} zeroinitializer"
        return self.fn.pure(f"shufflevector {first}, {type} poison, {zeros}", self.dtype, lanes)

    def lane(self, index: Index) -> Vec:
        if self.lanes == 1:
            return self
        return self.fn.pure(f"extractelement {self}, {self.fn.index(index)}", self.dtype, 1)

    def shuffle(self, picks: Sequence[int], other: Vec | None = None) -> Vec:
        """Lanes of `self` followed by `other`, by position; -1 is any value."""
        if other is None and len(picks) == self.lanes and list(picks) == list(range(self.lanes)):
            return self
        if self.lanes == 1 or len(picks) == 1:
            return join([self.lane(max(i, 0)) if i < self.lanes else other.lane(i - self.lanes) for i in picks])  # type: ignore[union-attr]
        second = f"{self.type} poison" if other is None else other.typed
        return self.fn.pure(f"shufflevector {self.typed}, {second}, {_mask(tuple(picks))}", self.dtype, len(picks))

    def part(self, start: int, lanes: int) -> Vec:
        """`lanes` lanes from `start`; those past the end hold any value."""
        if start == 0 and lanes == self.lanes:
            return self
        inside = range(start, min(start + lanes, self.lanes))
        return self.shuffle([*inside, *[-1] * (lanes - len(inside))])

    def split(self, lanes: int) -> list[Vec]:
        return [self.part(start, lanes) for start in range(0, self.lanes, lanes)]


Index: TypeAlias = int | Vec


@lru_cache(maxsize=1024)
def _mask(picks: tuple[int, ...]) -> str:
    lanes = ", ".join("i32 poison" if pick < 0 else f"i32 {pick}" for pick in picks)
    return f"<{len(picks)} x i32> <{lanes}>"


def spread(first: Vec, *others: Any) -> list[Vec]:
    """The operands as vectors of one width, with numbers in the type of the first."""
    operands, lanes, are_alike = [first], first.lanes, True
    for other in others:
        operands.append(operand := other if type(other) is Vec else first.like(other))
        if operand.lanes != lanes:
            lanes, are_alike = max(lanes, operand.lanes), False
    return operands if are_alike else [operand.splat(lanes) for operand in operands]


def select(condition: Vec, if_true: Any, if_false: Any) -> Vec:
    typed = next((x for x in (if_true, if_false) if isinstance(x, Vec)), condition.fn.index(0))
    a, b, condition = spread(typed.like(if_true), typed.like(if_false), condition)
    return a.fn.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes)


def join(parts: Sequence[Vec]) -> Vec:
    """The lanes of all parts, in order."""
    if len(parts) == 1:
        return parts[0]
    fn, dtype = parts[0].fn, parts[0].dtype
    if all(part.lanes == 1 for part in parts):
        result = Vec(fn, "poison", dtype, len(parts))
        for i, part in enumerate(parts):
            result = fn.pure(f"insertelement {result}, {part}, i32 {i}", dtype, len(parts))
        return result
    half = 1 << (len(parts) - 1).bit_length() - 1
    left, right = join(parts[:half]), join(parts[half:])
    width = max(left.lanes, right.lanes)
    picks = [*range(left.lanes), *range(width, width + right.lanes)]
    return left.part(0, width).shuffle(picks, right.part(0, width))


def in_pieces(lanes: int, operation: Callable[..., Vec], *operands: Vec) -> Vec:
    """Apply an instruction that exists at one width only to vectors of any width."""
    operands = tuple(spread(*operands))
    pieces = [operation(*piece) for piece in zip(*[operand.split(lanes) for operand in operands])]
    return join(pieces).part(0, operands[0].lanes)


def fold_lanes(vector: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Combine the lanes of a vector, a power of two of them, by halves."""
    while vector.lanes > 1:
        vector = combine(*vector.split(vector.lanes // 2))
    return vector


def zips(a: Vec, b: Vec) -> list[Vec]:
    """The low halves of each 128 bits interleaved, and the high halves."""
    return [a.shuffle(picks, b) for picks in _zip_picks(a.lanes, a.dtype.itemsize)]


@cache
def _zip_picks(lanes: int, itemsize: int) -> list[list[int]]:
    places = np.arange(lanes).reshape(-1, 2, min(lanes, 16 // itemsize) // 2)
    return [np.stack([half, half + lanes], -1).ravel().tolist() for half in places.swapaxes(0, 1)]


def fold_each(vectors: Sequence[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Lane `i` combines all lanes of vector `i`. They are a power of two in number, and no more than their lanes."""
    count, lanes = len(vectors), vectors[0].lanes
    evens, odds = (range(first, 2 * lanes, 2) for first in (0, 1))
    while len(vectors) > 1:
        vectors = [combine(a.shuffle(evens, b), a.shuffle(odds, b)) for a, b in zip(vectors[::2], vectors[1::2])]
    result = vectors[0]
    while result.lanes > count:
        result = combine(result.shuffle(range(0, result.lanes, 2)), result.shuffle(range(1, result.lanes, 2)))
    return result


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """Transpose a square block by two-operand shuffles: interleave halves where they lie within 128 bits, else swap
    ever larger sub-blocks."""
    size, result = len(rows), list(rows)
    if size * rows[0].dtype.itemsize <= 16:
        half = size // 2
        for _ in range(size.bit_length() - 1):
            result = [each for pair in zip(result[:half], result[half:]) for each in zips(*pair)]
        return result
    for step in (1 << bit for bit in range(size.bit_length() - 1)):
        low = [size + i - step if i & step else i for i in range(size)]
        for i in (i for i in range(size) if not i & step):
            a, b = result[i], result[i + step]
            result[i], result[i + step] = a.shuffle(low, b), a.shuffle([pick + step for pick in low], b)
    return result

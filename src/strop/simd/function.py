"""Functions of the vector language: control flow, variables and memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from strop.ir.dims import Dim, Expr, evaluate
from strop.simd.vector import BOOL, TYPE_NAMES, Index, Vec, element_type, literal, select

if TYPE_CHECKING:
    from strop.simd.target import Target

U8 = np.dtype(np.uint8)
RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'


class Module:
    """Functions that are compiled together. Private ones with equal text are kept once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: list[str] = []
        self._names: dict[str, str] = {}

    def add(self, fn: Function, name: str, public: bool = False, convention: str = "") -> str:
        """Add a finished function and return its symbol. `name` must be a plain identifier."""
        text = fn.finish()
        key = name + text if public else text
        if key not in self._names:
            symbol = self._names[key] = name if public else f"{name}_{len(self._names)}"
            words = ["define", "" if public else "internal", convention, fn.returns, f"@{symbol}{text}"]
            self.definitions.append(" ".join(filter(None, words)))
        return self._names[key]

    def declare(self, text: str) -> None:
        if text not in self.definitions:
            self.definitions.append(text)

    def attributes(self) -> str:
        """The definition of `#0`, the attributes of every function."""
        target = self.target
        attributes = f'nounwind noinline "no-builtins" "min-legal-vector-width"="{8 * target.vector_bytes}"'
        if target.tuning:
            attributes += f' "tune-cpu"="{target.tuning}"'
        if target.system == "linux" and target.architecture in ("x86_64", "aarch64"):
            # Windows runs this code too. It grows a stack page by page, and may write below its top.
            attributes += ' "probe-stack"="inline-asm" noredzone'
        return f"attributes #0 = {{ {attributes} }}\n"

    def __str__(self) -> str:
        return "\n".join([*self.definitions, self.attributes()])


class Function:
    """A function being written. Equal pure instructions are emitted once.

    In a `scalable` function every vector of N lanes has N times the CPU's vector scale. A `quick` one takes so little
    of a run's time that it may be compiled without optimising.
    """

    def __init__(self, target: Target, returns: str = "void", scalable: bool = False, quick: bool = False) -> None:
        self.target, self.returns, self.scalable, self.quick = target, returns, scalable, quick
        self.types = TYPE_NAMES[scalable]
        self.parameters: list[str] = []
        self.sizes: dict[str, Index] = {}  # values of symbolic dimensions
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._known: dict[Hashable, Any] = {}  # the pure instructions and the dimensions that dominate this point
        self._count = 0
        self._block = "entry"

    def vector_type(self, dtype: np.dtype, lanes: int) -> str:
        return self.types[dtype, lanes]

    def pointer_parameter(self, dtype: DTypeLike = U8) -> Pointer:
        self.parameters.append(f"ptr %p{len(self.parameters)}")
        return Pointer(self, self.parameters[-1][4:], np.dtype(dtype))

    def parameter(self, dtype: DTypeLike | None = None) -> Vec:
        value = Vec(self, f"%p{len(self.parameters)}", np.dtype(dtype or self.target.index), 1)
        self.parameters.append(str(value))
        return value

    def constant(self, number: Any, dtype: DTypeLike, lanes: int = 1) -> Vec:
        dtype = np.dtype(dtype)
        text = str(number) if type(number) is int and dtype.kind == "i" else literal(number, dtype)
        return Vec(self, text if lanes == 1 else f"splat ({element_type(dtype)} {text})", dtype, lanes, number)

    def numbers(self, numbers: Sequence[Any], dtype: DTypeLike) -> Vec:
        dtype = np.dtype(dtype)
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        elements = ", ".join(f"{element_type(dtype)} {literal(number, dtype)}" for number in numbers)
        return Vec(self, f"<{elements}>", dtype, len(numbers))

    def lane_numbers(self, lanes: int, dtype: DTypeLike = np.int32) -> Vec:
        if not self.scalable or lanes == 1:
            return self.numbers(range(lanes), dtype)
        return self.pure(f"call {self.vector_type(np.dtype(dtype), lanes)} @llvm.stepvector()", np.dtype(dtype), lanes)

    def index(self, value: Index) -> Vec:
        return value if isinstance(value, Vec) else self.constant(value, self.target.index)

    def size(self, dim: Dim, sizes: Mapping[str, Index] | None = None) -> Index:
        """A dimension's value here."""
        if not isinstance(dim, Expr):
            return dim
        values = {name: sizes[name] if sizes and name in sizes else self.sizes[name] for name in sorted(dim.symbols)}
        key = dim.text, *[value.name if isinstance(value, Vec) else value for value in values.values()]
        if key not in self._known:
            self._known[key] = evaluate(dim, values, _DIMENSION_FUNCTIONS)
        return self._known[key]

    def elements(self, lanes: int) -> Index:
        """How many elements a vector of `lanes` holds."""
        if not self.scalable or lanes == 1:
            return lanes
        return self.pure(f"call {element_type(self.target.index)} @llvm.vscale()", self.target.index, 1) * lanes

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def assign(self, text: str) -> str:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"{name} = {text}")
        return name

    def shared(self, text: str) -> str:
        name = self._known.get(text)
        if name is None:
            name = self._known[text] = self.assign(text)
        return name

    def pure(self, text: str, dtype: np.dtype, lanes: int) -> Vec:
        return Vec(self, self.shared(text), dtype, lanes)

    def intrinsic(self, name: str, dtype: np.dtype, lanes: int, *operands: Vec | str) -> Vec:
        """An LLVM intrinsic with no effects, whose result has this type."""
        listed = ", ".join(map(str, operands))
        return self.pure(f"call {self.vector_type(dtype, lanes)} @llvm.{name}({listed})", dtype, lanes)

    def call(self, callee: str, *arguments: Any, returns: DTypeLike | None = None, convention: str = "") -> Any:
        """Call `@symbol` or a function pointer; `returns` is a type, "ptr" or nothing."""
        listed = ", ".join(str(self.index(each) if isinstance(each, int) else each) for each in arguments)
        call = f"call {convention}".strip()
        if returns is None:
            return self.emit(f"{call} void {callee}({listed})")
        if isinstance(returns, str) and returns == "ptr":
            return Pointer(self, self.assign(f"{call} ptr {callee}({listed})"), U8)
        dtype = np.dtype(returns)
        return Vec(self, self.assign(f"{call} {element_type(dtype)} {callee}({listed})"), dtype, 1)

    def stack(self, dtype: DTypeLike, count: int) -> Pointer:
        dtype = np.dtype(dtype)
        size = max(count, 1) * dtype.itemsize
        alignment = max(self.target.vector_bytes, 16) if size >= 256 else 16  # whole vectors must not straddle lines
        return Pointer(self, self._slot(f"[{size} x i8], align {alignment}"), dtype)

    def _slot(self, type: str) -> str:
        self._slots.append(f"%s{len(self._slots)} = alloca {type}")
        return f"%s{len(self._slots) - 1}"

    def var(self, initial: Index) -> Var:
        value = self.index(initial)
        variable = Var(self._slot(value.type), value)
        variable.set(value)
        return variable

    def spilled(self, like: Vec) -> Var:
        """A variable that stays in memory, and has no value until it is set."""
        return Var(self._slot(like.type), like, "volatile ")

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """A block whose instructions cannot be reused after it, since it may not have run."""
        outer = len(self._known)
        yield
        while len(self._known) > outer:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Vec | bool, rarely: bool = False) -> Iterator[None]:
        """A conditional block. With `rarely` it lies out of the way, and the rest has first claim on the registers."""
        if condition is True:
            yield
            return
        body, after = self.label(), self.label()
        test, weights = "i1 0" if condition is False else condition, RARELY if rarely else ""
        self.emit(f"br {test}, label %{body}, label %{after}{weights}")
        self.enter(body)
        with self._scope():
            yield
        self.emit(f"br label %{after}")
        self.enter(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the block; it yields the label that `leave` takes."""
        head, after = self.label(), self.label()
        self.emit(f"br label %{head}")
        self.enter(head)
        with self._scope():
            yield after
        self.emit(f"br label %{head}")
        self.enter(after)

    def leave(self, label: str, condition: Vec) -> None:
        stay = self.label()
        self.emit(f"br {condition}, label %{label}, label %{stay}")
        self.enter(stay)

    def loop(self, stop: Index, start: Index = 0, step: Index = 1, runs: bool = False) -> Iterator[Index]:
        """Use as `for i in fn.loop(n)`: the body is generated once. `runs` promises that `start < stop`."""
        if isinstance(start, int) and isinstance(stop, int):
            if stop <= start or (isinstance(step, int) and stop <= start + step):
                yield from range(start, stop)[:1]
                return
            runs = True
        with self.when(runs or self.index(start) < stop):
            before, head, after = self._block, self.label(), self.label()
            counter = Vec(self, f"%{head}.i", self.target.index, 1)
            self.emit(f"br label %{head}")
            self.enter(head)
            phi = len(self._lines)
            self.emit("")
            with self._scope():
                yield counter
                following = self.pure(f"add nsw {counter}, {self.index(step).name}", counter.dtype, 1)
                self.emit(f"br {following < stop}, label %{head}, label %{after}")
            sources = f"[{self.index(start).name}, %{before}], [{following.name}, %{self._block}]"
            self._lines[phi] = f"{counter.name} = phi {counter.type} {sources}"
            self.enter(after)

    def nest(self, counts: Sequence[Index], runs: bool = False) -> Iterator[tuple[Index, ...]]:
        """Loops within loops, the first outermost."""
        if not counts:
            yield ()
        else:
            for i in self.loop(counts[0], runs=runs):
                for rest in self.nest(counts[1:], runs):
                    yield (i, *rest)

    def ret(self, value: Any = None) -> None:
        self.emit(f"ret {'void' if value is None else value}")
        self.enter(self.label())

    def finish(self) -> str:
        """The function's text from the parameters on."""
        self._known.clear()  # its values refer to the function, which would wait for the garbage collector
        head, end = f"({', '.join(self.parameters)}) #0 {{", "ret void" if self.returns == "void" else "unreachable"
        return "\n".join([head, "entry:", *self._slots, *self._lines, end, "}"])


@dataclass
class Var:
    """A value that changes; it ends up in a register."""

    slot: str
    like: Vec
    access: str = ""

    def get(self) -> Vec:
        like = self.like
        return Vec(like.fn, like.fn.assign(f"load {self.access}{like.type}, ptr {self.slot}"), like.dtype, like.lanes)

    def set(self, value: Any) -> None:
        like = self.like
        like.fn.emit(f"store {self.access}{like.like(value).splat(like.lanes).typed}, ptr {self.slot}")


@dataclass(slots=True)
class Pointer:
    """An address of elements of one type. Adding counts elements; constant parts fold into the access."""

    fn: Function
    base: str
    dtype: np.dtype
    bytes: int = 0

    def __add__(self, count: Index) -> Pointer:
        if isinstance(count, int):
            return Pointer(self.fn, self.base, self.dtype, self.bytes + count * self.dtype.itemsize)
        moved = self.fn.shared(f"getelementptr [{self.dtype.itemsize} x i8], ptr {self.base}, {count.typed}")
        return Pointer(self.fn, moved, self.dtype, self.bytes)

    @property
    def name(self) -> str:
        return self.fn.target.offset(self.fn, self.base, self.bytes) if self.bytes else self.base

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def to(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.fn, self.base, np.dtype(dtype), self.bytes)

    def opaque(self) -> Pointer:
        """The same address, from which LLVM derives no loop counters of its own for each offset."""
        return Pointer(self.fn, self.fn.shared(f"freeze ptr {self.base}"), self.dtype, self.bytes)

    def is_null(self) -> Vec:
        return self.fn.pure(f"icmp eq {self}, null", BOOL, 1)

    def load(self, lanes: int = 1, count: Index | None = None) -> Vec:
        """A vector from here. With `count`, only so many elements are touched, and other lanes hold any value."""
        if self.dtype.kind == "b":
            return self.to(U8).load(lanes, count).differs(0)
        if count is not None and not (isinstance(count, int) and count == lanes):
            return self.fn.target.load_part(self, lanes, count)
        type = self.fn.vector_type(self.dtype, lanes)
        return Vec(self.fn, self.fn.assign(f"load {type}, ptr {self.name}, align {self._alignment}"), self.dtype, lanes)

    def store(self, value: Index, count: Index | None = None) -> None:
        value = value if isinstance(value, Vec) else self.fn.constant(value, self.dtype)
        if value.dtype.kind == "b":
            value = value.to(U8)
        if count is not None and not (isinstance(count, int) and count == value.lanes):
            self.fn.target.store_part(self, value, count)
        else:
            self.fn.emit(f"store {value.typed}, ptr {self.name}, align {self._alignment}")

    def load_unchanging(self) -> Vec:
        """One element that nothing writes while the function runs, and that is therefore read once."""
        return self.fn.pure(f"load {element_type(self.dtype)}, {self}", self.dtype, 1)

    def load_unaligned(self, dtype: np.dtype, lanes: int) -> Vec:
        """Neighbouring elements as lanes of a wider type."""
        return Vec(self.fn, self.fn.assign(f"load {self.fn.vector_type(dtype, lanes)}, {self}, align 1"), dtype, lanes)

    def load_pointer(self, position: int = 0, dtype: DTypeLike = U8) -> Pointer:
        """Entry `position` of an array of pointers that starts here."""
        entry = self.to(self.fn.target.index) + position
        return Pointer(self.fn, self.fn.assign(f"load ptr, {entry}"), np.dtype(dtype))

    def store_pointer(self, position: int, pointer: Pointer) -> None:
        self.fn.emit(f"store {pointer}, {self.to(self.fn.target.index) + position}")

    @property
    def _alignment(self) -> int:
        return min(self.dtype.itemsize, 8)


def index_min(a: Index, b: Index) -> Index:
    if isinstance(a, Vec):
        return a.min(b)
    return b.min(a) if isinstance(b, Vec) else min(a, b)


def index_max(a: Index, b: Index) -> Index:
    if isinstance(a, Vec):
        return a.max(b)
    return b.max(a) if isinstance(b, Vec) else max(a, b)


def floor_div(a: Index, b: Index) -> Index:
    """Floor division by a positive number; a divisor of 0, which only an empty tensor gives, counts as 1."""
    if isinstance(a, int) and isinstance(b, int):
        return a // max(b, 1)
    if isinstance(a, Vec) and isinstance(b, int) and b & (b - 1) == 0:
        return a >> b.bit_length() - 1
    divisor = index_max(b, 1)
    a = a if isinstance(a, Vec) else divisor.like(a)  # type: ignore[union-attr]
    return select(a < 0, a - (divisor - 1), a) / divisor


_DIMENSION_FUNCTIONS = {"floor": floor_div, "min": index_min, "max": index_max}

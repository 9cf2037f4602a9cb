"""The elementwise expression that a kernel evaluates in registers.

Each term knows the range of its values. That removes the conversions and clamps which quantised layers leave at
their seams, and lets the rest use instructions that are right only in range.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from strop.errors import ModelError
from strop.operators.primitives import is_native

BOOL, HALF, I32, F32 = map(np.dtype, (bool, np.float16, np.int32, np.float32))
COMPARISONS = ("equal", "not_equal", "less", "less_equal")
ROUNDINGS = ("floor", "ceil", "trunc", "round_even")


class Span(NamedTuple):
    low: float
    high: float
    nan: bool = False

    def within(self, other: Span) -> bool:
        return other.low <= self.low and self.high <= other.high and (other.nan or not self.nan)


@dataclass(eq=False)
class Term:
    """`op` is an elementwise primitive, a conversion named below, or a leaf: "constant" (`detail` is the number),
    "scalar" (a constant in memory: a view and a position in it), "load" (the position of a view), "gather" (a view and
    its length), or "total" (what the kernel accumulated)."""

    op: str
    dtype: np.dtype
    span: Span
    args: tuple[Term, ...] = ()
    detail: Any = None
    reads: frozenset[int] = field(default_factory=frozenset)  # views, and TOTAL

    def walk(self) -> Sequence[Term]:
        """This term and all that it is made of, each once."""
        return self, *self._parts

    @functools.cached_property
    def _parts(self) -> list[Term]:
        pending, seen, found = [self], {self}, []
        while pending:
            found.append(term := pending.pop())
            for arg in term.args:
                if arg not in seen:
                    seen.add(arg)
                    pending.append(arg)
        return found[1:]


TOTAL = -1
CONVERTIBLE = Span(-(2.0**31), 2.0**31 - 128, True)  # floats that int32 holds


def rewritten(root: Term, rule: Callable[[Term], Term]) -> Term:
    """`root` with a rule applied to each of its operations, from the leaves up."""

    done: dict[Term, Term] = {}

    def visit(term: Term) -> Term:
        if term.args and term not in done:
            done[term] = rule(
                Term(term.op, term.dtype, term.span, tuple(map(visit, term.args)), term.detail, term.reads)
            )
        return done.get(term, term)

    return visit(root)


@functools.cache
def carrier(dtype: np.dtype) -> np.dtype:
    """The type in which kernels hold `dtype`: itself, or unsigned bits for one that they only move or convert."""
    if is_native(dtype) and dtype != HALF:
        return dtype
    if dtype.itemsize not in (1, 2, 4, 8) or dtype.hasobject:
        raise ModelError(f"generated code cannot hold {dtype.name}")
    return np.dtype(f"u{dtype.itemsize}")


@functools.cache
def whole_span(dtype: np.dtype) -> Span:
    if dtype.kind == "f":
        return Span(-math.inf, math.inf, True)
    return Span(0, 1) if dtype == BOOL else Span(np.iinfo(dtype).min, np.iinfo(dtype).max)


def span_of(data: np.ndarray) -> Span:
    low, high = data.min().item(), data.max().item()
    return Span(low, high) if low == low else whole_span(data.dtype)


def constant(number: Any, dtype: np.dtype) -> Term:
    data = np.array(number).astype(dtype)
    held = data.item()
    return Term("constant", dtype, Span(held, held) if held == held else whole_span(dtype), detail=held)


def load(view: int, dtype: np.dtype, span: Span | None = None) -> Term:
    return Term("load", dtype, span or whole_span(dtype), detail=view, reads=frozenset([view]))


def gather(view: int, dtype: np.dtype, position: Term, length: int | None) -> Term:
    return Term("gather", dtype, whole_span(dtype), (position,), (view, length), position.reads | {view})


def total(dtype: np.dtype, span: Span | None = None) -> Term:
    return Term("total", dtype, span or whole_span(dtype), reads=frozenset([TOTAL]))


def elementwise(op: str, args: list[Term], given: np.dtype, result: np.dtype) -> Term:
    """A primitive on operands of type `given` (its last one's). float16 is computed in float32."""
    if op == "bitcast":
        return args[0] if args[0].dtype == carrier(result) else _term("bitcast", carrier(result), *args)
    if op == "whole":
        return _term("truncate", I32, *args)
    if op == "where":
        return _term(op, args[1].dtype, *args, span=_hull(args[1].span, args[2].span))
    args = [_term("from_half", F32, arg) for arg in args] if given == HALF else args
    term = cast(args[0], F32 if result == HALF else result) if op in ("cast", "as_float") else make(op, *args)
    if op == "as_float" and term.op == "cast" and term.args[0].op == "round_to_int":
        return _term("round_even", F32, *term.args[0].args)  # the same, but for the sign of a zero
    return _term("to_half", carrier(HALF), term) if result == HALF else term


def make(op: str, *args: Term) -> Term:
    first, last = args[0], args[-1]
    if op in ("add", "mul") and first.op == "constant":
        first, last = last, first
    if op in ("minimum", "maximum") and not (first.span.nan or last.span.nan) and first.dtype.kind != "f":
        for a, b in (args, args[::-1]):
            if a.span.high <= b.span.low:
                return a if op == "minimum" else b
    if op in ("add", "sub") and last.op == "constant" and first.dtype.kind == "i":
        return _offset(first, last.detail if op == "add" else -last.detail)
    if op == "mul" and last.op == "constant" and last.detail == 1:
        return first
    if op == "mul_shift" and (short := _short_product(*args)):
        return short
    term = _term(op, BOOL if op in COMPARISONS else first.dtype, *args, span=_span(op, *[arg.span for arg in args]))
    return constant(term.span.low, term.dtype) if op == "shift_right" and term.span.low == term.span.high else term


# mul_shift(x << k, m, s) -> x * (m >> (s - k)) + the rounded product of the low bits of m, where 32 bits hold both
def _short_product(shifted: Term, multiplier: Term, shift: Term) -> Term | None:
    if shifted.op != "shift_left" or shifted.dtype != I32:
        return None
    x, left = shifted.args
    if any(each.op != "constant" for each in (left, multiplier, shift)) or not 0 <= left.detail < shift.detail < 32:
        return None
    count, size = shift.detail - left.detail, int(max(-x.span.low, x.span.high, 1))
    high, low = divmod(multiplier.detail, 1 << count)
    if size * max(abs(high) + 1, 2 << count, 1 << left.detail) >= 2**31:
        return None
    rest = make("add", make("mul", x, constant(low, I32)), constant(1 << count - 1, I32))
    return make("add", make("mul", x, constant(high, I32)), make("shift_right", rest, constant(count, I32)))


def cast(x: Term, dtype: np.dtype) -> Term:
    if x.dtype == dtype:
        return x
    if x.op == "constant" and x.dtype.kind != "f":
        return constant(np.array(x.detail, x.dtype), dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _to_integer(x, dtype)
    if is_lossless_cast(x):
        return cast(x.args[0], dtype)
    return _term("cast", dtype, x, span=None if dtype == BOOL else _rounded(x.span, dtype))


def _term(op: str, dtype: np.dtype, *args: Term, span: Span | None = None) -> Term:
    whole = whole_span(dtype)
    reads = frozenset().union(*[arg.reads for arg in args])
    return Term(op, dtype, span if span and span.within(whole) else whole, args, reads=reads)


def is_lossless_cast(x: Term) -> bool:
    return x.op == "cast" and x.dtype.kind in "iu" and x.args[0].span.within(whole_span(x.dtype))


def _offset(x: Term, amount: int) -> Term:
    """`x + amount`. One layer adds its zero point and the next takes it off, so offsets merge, across casts too."""
    inner = x.args[0] if is_lossless_cast(x) else x
    if inner.op == "add" and inner.args[1].op == "constant" and inner.dtype.kind == "i":
        base, earlier = inner.args[0], inner.args[1].detail
        exact = [Span(base.span.low + step, base.span.high + step) for step in (earlier, earlier + amount)]
        if all(span.within(whole_span(inner.dtype)) for span in exact):
            return cast(_offset(base, earlier + amount), x.dtype)
    if amount == 0:
        return x
    step = constant(np.array(amount % 2**64, np.uint64), x.dtype)
    return _term("add", x.dtype, x, step, span=_span("add", x.span, step.span))


def _to_integer(x: Term, dtype: np.dtype) -> Term:
    if not x.span.within(CONVERTIBLE) or not Span(x.span.low, x.span.high).within(whole_span(dtype)):
        return _term("saturate", dtype, x)
    span = Span(math.floor(x.span.low), math.ceil(x.span.high))
    op, source = ("round_to_int", x.args[0]) if x.op == "round_even" and x.dtype == F32 else ("cast", x)
    if x.span.nan:
        span = _hull(span, Span(0, 0))
        source = _term("nan_to_zero", x.dtype, source, span=span)
    return cast(_term("truncate" if op == "cast" else op, I32, source, span=span), dtype)


def _hull(a: Span, b: Span) -> Span:
    return Span(min(a.low, b.low), max(a.high, b.high), a.nan or b.nan)


def _rounded(span: Span, dtype: np.dtype) -> Span:
    """The span after conversion: rounding to a float may move a bound outwards."""
    if dtype.kind != "f":
        return span
    with np.errstate(over="ignore"):
        return Span(float(dtype.type(span.low)), float(dtype.type(span.high)), span.nan)


def _span(op: str, *spans: Span) -> Span | None:
    a, b = spans[0], spans[-1]
    nan = a.nan or b.nan
    if op in ("minimum", "maximum"):
        pick = min if op == "minimum" else max
        return Span(pick(a.low, b.low), pick(a.high, b.high), nan)
    if not all(map(math.isfinite, (a.low, a.high, b.low, b.high))):
        return None
    if op in ROUNDINGS:
        whole = getattr(np, op.removesuffix("_even"))
        return Span(float(whole(a.low)), float(whole(a.high)), nan)
    if op == "shift_right" and 0 <= b.low <= b.high < 64:
        ends = [int(x) >> int(count) for x in a[:2] for count in b[:2]]
        return Span(min(ends), max(ends))
    if op not in ("add", "sub", "mul"):
        return None
    corners = [x + y if op == "add" else x - y if op == "sub" else x * y for x in a[:2] for y in b[:2]]
    low, high = min(corners), max(corners)
    if isinstance(low, int) and isinstance(high, int):
        return Span(low, high)
    slack = 1e-6 * max(-low, high) + 1e-37  # for float32 rounding
    return Span(low - slack, high + slack, nan) if max(-low, high) < 1e38 else None

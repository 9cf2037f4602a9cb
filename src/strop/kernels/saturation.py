"""Cheaper forms of a requantisation, chosen once a kernel's whole expression is known."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strop.kernels import terms
from strop.kernels.terms import CONVERTIBLE, F32, I32, Span, Term, whole_span

U8 = np.dtype(np.uint8)
MARGIN = 2**16  # for zero points
ROOM = Span(CONVERTIBLE.low + MARGIN, CONVERTIBLE.high - MARGIN)
SIGN_BLIND = ("add", "sub", "mul", "minimum", "maximum")  # a zero's sign changes at most that of a zero result


def with_packs(term: Term) -> Term:
    return terms.rewritten(term, lambda each: _saturating(_byte_positions(_rounded_once(each))))


# table[i] -> table[int32(narrow(i))], for a table of bytes
def _byte_positions(term: Term) -> Term:
    if term.op != "gather" or term.dtype.itemsize != 1 or not term.args[0].span.within(whole_span(U8)):
        return term
    return replace(term, args=(terms.cast(_saturating(terms.cast(term.args[0], U8)), term.args[0].dtype),))


# round_to_int(f(float(round_to_int(x)))) -> round_to_int(f(round_even(x)))
def _rounded_once(term: Term) -> Term:
    def visit(x: Term, depth: int) -> Term:
        if x.op == "cast" and x.dtype == F32 and x.args[0].op == "round_to_int":
            return replace(x.args[0], op="round_even", dtype=F32)
        if x.op not in SIGN_BLIND or depth == 0:
            return x
        args = tuple(visit(arg, depth - 1) for arg in x.args)
        return x if args == x.args else replace(x, args=args)

    return replace(term, args=(visit(term.args[0], 6),)) if term.op == "round_to_int" else term


# cast(clamp(x) + c) -> narrow(x, c), where narrowing instructions do the clamp
def _saturating(term: Term) -> Term:
    if term.op != "cast" or term.dtype.kind not in "iu" or term.dtype.itemsize > 2:
        return term
    held, offset = _constant_step(term.args[0], "add", 0)
    held = held.args[0] if terms.is_lossless_cast(held) else held
    if held.dtype != I32:
        return term
    x, span = _unclamped(held), Span(held.span.low + offset, held.span.high + offset)
    if x is held or not span.within(whole_span(term.dtype)) or abs(offset) >= MARGIN:
        return term
    if term.dtype.itemsize == 1:
        inner, more = _constant_step(x, "add", 0)
        x, offset = (inner, offset + more) if inner.span.within(ROOM) and abs(more) <= 255 else (x, offset)
        return Term("narrow", term.dtype, span, (x,), offset, x.reads)
    return terms.cast(_clamp(terms.make("add", x, terms.constant(offset, I32)), span), term.dtype)


def _unclamped(held: Term) -> Term:
    """An int32 that gives `held` when it is clamped to the span of that, and has room for an offset."""
    rounded = held.op == "round_to_int"
    floored, high = _constant_step(held.args[0] if rounded else held, "minimum", 0.5)
    x, low = _constant_step(floored, "maximum", 0.5)
    if low % 1 or high % 1 or not x.span.within(ROOM):
        return held
    return terms.cast(terms.make("round_even", x), I32) if rounded else x


def _constant_step(term: Term, op: str, default: float) -> tuple[Term, float]:
    is_step = term.op == op and term.args[1].op == "constant"
    return (term.args[0], term.args[1].detail) if is_step else (term, default)


def _clamp(x: Term, span: Span) -> Term:
    low, high = (terms.constant(bound, x.dtype) for bound in span[:2])
    return terms.make("minimum", terms.make("maximum", x, low), high)

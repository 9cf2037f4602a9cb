"""Cheaper forms of a requantisation, chosen once a kernel's whole expression is known."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strop.kernels import terms
from strop.kernels.terms import CONVERTIBLE, F32, I32, Span, Term, whole_span

I16 = np.dtype(np.int16)
SIGN_BLIND = ("add", "sub", "mul", "minimum", "maximum")  # a zero's sign changes at most that of a zero result


def narrowed(term: Term) -> Term:
    return terms.rewritten(term, lambda each: _saturating(_rounded_once(each)))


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


# narrow(round_to_int(clamp(x)) + c) -> narrow(clamp(round_to_int(x) + c)), where narrowing instructions do the clamp
def _saturating(term: Term) -> Term:
    if term.op != "cast" or term.dtype.kind not in "iu" or term.dtype.itemsize > 2:
        return term
    rounded, offset = _constant_step(term.args[0], "add", 0)
    if rounded.op != "round_to_int" or not term.args[0].span.within(whole_span(term.dtype)):
        return term
    floored, high = _constant_step(rounded.args[0], "minimum", 0.5)
    x, low = _constant_step(floored, "maximum", 0.5)
    room = Span(CONVERTIBLE.low + 2**16, CONVERTIBLE.high - 2**16)
    if (
        low % 1
        or high % 1
        or not x.span.within(room)
        or not Span(low, high).within(Span(-(2**14), 2**14) if term.dtype.itemsize == 1 else room)
    ):
        return term
    whole = terms.cast(terms.make("round_even", x), I32)
    span = Span(int(low) + offset, int(high) + offset)
    if term.dtype.itemsize == 2 or not Span(offset, offset).within(whole_span(I16)):
        return terms.cast(_clamp(terms.make("add", whole, terms.constant(offset, I32)), span), term.dtype)
    return Term("narrow", term.dtype, span, (whole,), offset, whole.reads)


def _constant_step(term: Term, op: str, default: float) -> tuple[Term, float]:
    is_step = term.op == op and term.args[1].op == "constant"
    return (term.args[0], term.args[1].detail) if is_step else (term, default)


def _clamp(x: Term, span: Span) -> Term:
    low, high = (terms.constant(bound, x.dtype) for bound in span[:2])
    return terms.make("minimum", terms.make("maximum", x, low), high)

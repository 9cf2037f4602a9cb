"""Each operation of a term, in the vector language."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from strop.kernels.terms import Term, whole_span
from strop.simd import Vec, maths, select

COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": Vec.max,
    "min": Vec.min,
}
_MATHS = frozenset(vars(maths))


def compute(term: Term, args: list[Vec]) -> Vec:
    op, x = term.op, args[0]
    target = x.fn.target
    match op:
        case "cast" | "truncate":
            return x.to(term.dtype, fits=term.args[0].span.within(whole_span(term.dtype)))
        case "bitcast":
            return x.bits(term.dtype)
        case "narrow":
            return target.narrow(x, term.detail, term.dtype, int(term.span.low), int(term.span.high))
        case "saturate":
            return _saturate(x, term.dtype)
        case "minimum" | "maximum" if x.dtype.kind == "f":
            return _extreme(op[:3], term, *args)
        case "div" | "rem" if x.dtype.kind != "f":
            return _divide(op, term, *args)
        case "floor" | "ceil" | "trunc" | "round_even":
            return target.round(x, op.replace("_", ""))
        case "mul_shift" if x.dtype == np.int32 and args[2].number == 31 and term.args[1].span.low >= 2**30:
            return target.high_product(x, args[1])
        case "round_to_int" | "sqrt" | "from_half" | "to_half" | "mul_shift":
            return getattr(target, op)(*args)
        case "shift_left" | "shift_right":
            return _shift(op, term, *args)
    return (_PLAIN.get(op) or getattr(maths, op))(*args)


def cost(term: Term) -> int:
    """Roughly how many instructions a vector of this term takes."""
    return sum(15 if each.op in _MATHS else 1 for each in term.walk() if each.op not in ("constant", "scalar"))


def _extreme(kind: str, term: Term, a: Vec, b: Vec) -> Vec:
    if term.args[1].span.nan:
        a, b = b, a
    lanes = max(a.lanes, b.lanes)
    return a.fn.target.extreme(kind, a.splat(lanes), b.splat(lanes), not all(arg.span.nan for arg in term.args))


def _saturate(x: Vec, dtype: np.dtype) -> Vec:
    span = np.iinfo(dtype)
    over = x >= float(span.max + 1)
    held = select(over | x.is_nan(), 0.0, x.max(float(span.min)))
    return select(over, span.max, held.to(dtype if dtype.itemsize >= 4 else np.int32).to(dtype, fits=True))


def _divide(op: str, term: Term, a: Vec, b: Vec) -> Vec:
    """The hardware traps on a zero divisor, and on the lowest integer over -1."""
    divide = operator.truediv if op == "div" else operator.mod
    if b.number is not None and b.number > 0:
        return divide(a, b)
    b = b.fn.pure(f"freeze {b}", b.dtype, b.lanes)
    minus_one = b.equals(-1) if b.dtype.kind == "i" else b.fn.constant(False, bool)
    result = divide(a, select(b.equals(0) | minus_one, 1, b))
    return select(b.equals(0), 0, select(minus_one, -result, result))


def _shift(op: str, term: Term, x: Vec, count: Vec) -> Vec:
    shift, bits = operator.lshift if op == "shift_left" else operator.rshift, 8 * x.dtype.itemsize
    if term.args[1].span.low >= 0 and term.args[1].span.high < bits:
        return shift(x, count)
    unsigned = count.to(f"u{x.dtype.itemsize}")
    result = shift(x, unsigned.min(bits - 1).to(x.dtype))
    return result if op == "shift_right" and x.dtype.kind == "i" else select(unsigned < bits, result, 0)


_PLAIN: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "mul_add": Vec.mul_add,
    "neg": operator.neg,
    "absolute": abs,
    "minimum": Vec.min,
    "maximum": Vec.max,
    "equal": Vec.equals,
    "not_equal": Vec.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "bit_not": operator.invert,
    "leading_zeros": lambda x: x.intrinsic("ctlz", extra=", i1 0"),
    "where": select,
    "nan_to_zero": lambda x: select(x.is_nan(), 0.0, x),
}

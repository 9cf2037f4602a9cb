"""Which of two sizes that meet in a broadcast is the 1, when that depends on the call.

Sizes are taken to be equal, unless one is an expression that comes to 1, such as the length of `x[t - 1 :]` or the
`-1` of a reshape. Then guards say that it is 1, and one plan still serves every `t`.
"""

from __future__ import annotations

from strop.ir import Dim, Expr, NeedsFacts
from strop.ir.dims import bounds, evaluate, symbols_of
from strop.operators.tape import assume_equal, current, holds, pinned_size, presume

ORDINARY_SIZES = (37, 64, 203)


def broadcast_size(a: Dim, b: Dim, problem: str) -> Dim:
    """The size that two different sizes, neither plainly 1, broadcast to."""
    if stretches(a, b):
        return b
    if stretches(b, a):
        return a
    low, high = bounds(a - b)
    may_be_one = [dim for dim in (a, b) if isinstance(dim, Expr) and dim.bounds[0] <= 1]
    if may_be_one and not low <= 0 <= high:  # they are never equal, so one of them had better be 1
        raise NeedsFacts(symbols_of(may_be_one), may_be_one if len(may_be_one) == 1 else ())
    return assume_equal(a, b, problem, broadcasts=True)


def stretches(dim: Dim, other: Dim) -> bool:
    """Whether to go on as if `dim` were 1, where it meets `other`."""
    if not isinstance(dim, Expr) or dim.name or dim == other:
        return False
    if current().context.facts.expressions.get(dim) == 1:
        return pinned_size(dim) == 1
    if is_one(dim):
        return True
    return _is_ordinarily_one(dim) and not _is_ordinarily_one(other) and presume(dim - 1) and presume(1 - dim)


def is_one(dim: Dim) -> bool:
    """Whether the guards so far make `dim` 1."""
    return holds(dim - 1) and holds(1 - dim)


def _is_ordinarily_one(dim: Dim) -> bool:
    names = sorted(symbols_of([dim]))
    return all(evaluate(dim, {name: size + 2 * i for i, name in enumerate(names)}) == 1 for size in ORDINARY_SIZES)

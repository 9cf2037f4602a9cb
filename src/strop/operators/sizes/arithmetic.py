"""What integer and logical primitives mean on dimensions. A truth is a dimension that is 0 or 1.

No function here asks for a symbol's value. Where the algebra has no answer it gives `None`: the node is then computed
at the start of the call, and its result is one more symbol.
"""

from __future__ import annotations

from collections.abc import Callable

from strop.ir.dims import Dim, Expr, dim_max, dim_min, evaluate, symbol
from strop.operators.tape import holds, presume

FEW = 16  # elements in a tensor of sizes
LARGE = 1 << 20


def is_natural(dim: Dim) -> bool:
    """Whether to go on as if `dim >= 0`: it is, or it is at all but the smallest sizes, like a layer's `t - 7`."""
    if holds(dim) or not isinstance(dim, Expr):
        return holds(dim)
    names = sorted(dim.symbols)
    points = [{name: LARGE * (i + 2) for i, name in enumerate(order)} for order in (names, names[::-1])]
    points.append(dict.fromkeys(names, LARGE))
    return all(evaluate(dim, point) >= 64 for point in points) and presume(dim)


def quotient(a: Dim, b: Dim) -> Dim | None:
    """Division that truncates."""
    if b == 0:
        return 0
    if holds(-b - 1):
        return quotient(-a, -b)
    if not is_natural(b - 1):
        return None
    if is_natural(a):
        return a // b
    return -(-a // b) if is_natural(-a) else dim_max(a, 0) // b - dim_max(-a, 0) // b


def remainder(a: Dim, b: Dim) -> Dim | None:
    """The remainder of `quotient`, with the dividend's sign."""
    whole = quotient(a, b)
    return 0 if b == 0 else None if whole is None else a - whole * b


def smaller(a: Dim, b: Dim) -> Dim:
    return a if holds(b - a) else b if holds(a - b) else dim_min(a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return a if holds(a - b) else b if holds(b - a) else dim_max(a, b)


def less(a: Dim, b: Dim) -> Dim:
    if holds(b - a - 1):
        return 1
    if holds(a - b) or (b == 0 and is_natural(a)) or (a == 0 and is_natural(-b)):
        return 0
    return dim_min(larger(b - a, 0), 1)


def differs(a: Dim, b: Dim) -> Dim:
    if holds(a - b - 1) or holds(b - a - 1) or (b == -1 and is_natural(a)):  # exporters look for a -1 in every shape
        return 1
    return dim_min(larger(a - b, b - a), 1)


def select(truth: Dim, a: Dim, b: Dim) -> Dim:
    if not isinstance(truth, Expr):
        return a if truth else b
    if holds(a - b) and truth == dim_min(a - b, 1):  # as in `t + pad if pad > 0 else t`
        return a
    if holds(b - a) and truth == 1 - dim_min(b - a, 1):
        return b
    return b + truth * (a - b)


def alternates(truth: Dim) -> bool:
    """Whether a condition keeps changing as sizes grow, as a test of a remainder does. One like `t > 512` settles."""
    if not isinstance(truth, Expr):
        return False
    return _has_quotient(evaluate(truth, {name: symbol(name, least=LARGE) for name in truth.symbols}))


def _has_quotient(dim: Dim) -> bool:
    atoms = [atom for term in dim.terms for atom in term if atom.kind != "symbol"] if isinstance(dim, Expr) else []
    return any(atom.kind == "floor" or _has_quotient(atom.first) or _has_quotient(atom.second) for atom in atoms)


LOGIC: dict[str, Callable[..., Dim]] = {
    "bit_and": dim_min,
    "bit_or": dim_max,
    "bit_xor": differs,
    "bit_not": lambda a: 1 - a,
}

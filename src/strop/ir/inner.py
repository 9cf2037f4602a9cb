"""Inner sizes: symbols that generated code defines as it runs, such as the length of a tensor that a loop extends.

The arena is laid out before they are known. So a tensor gets the most that its shape allows, or else `LOOP_CAPACITY`
bytes. Code stops if a tensor outgrows those, or if an assumption about an inner size fails, and the runtime retries.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from strop.ir.dims import Atom, Dim, Expr, Term, at_least, dim_max, dim_min, symbol, symbols_of
from strop.ir.names import DataName, InnerName

LOOP_CAPACITY = symbol(DataName("#capacity"))


class Retry(str):
    """The problem of a check that is not the input's fault."""

    __slots__ = ()


OVER_CAPACITY = Retry("a tensor in a loop has outgrown its memory")
MISJUDGED = Retry("the sizes in a loop do not fit together")


def is_retry(error: Exception) -> bool:
    return any(isinstance(problem, Retry) for problem in error.args)


def inner_symbols(dims: Iterable[Dim]) -> set[str]:
    return {name for name in symbols_of(dims) if isinstance(name, InnerName)}


def overflow_margins(dim: Expr) -> list[Dim]:
    """Dimensions that are non-negative if no product of inner sizes in `dim` can overflow."""
    margins: list[Dim] = []
    for term in dim.terms:
        factors = [factor for atom in term if inner_symbols([factor := Expr({(atom,): 1})])]
        if len(factors) > 1:
            margins += [(1 << 56 // len(factors)) - dim_max(factor, -factor) for factor in factors]
    return [margin for margin in margins if not at_least(margin, 0)]


def upper_bound(dim: Dim) -> Dim | None:
    """A dimension with no inner sizes that is never less than `dim`, if there is one."""
    if not isinstance(dim, Expr) or not inner_symbols([dim]):
        return dim
    total: Dim = 0
    for term, factor in dim.terms.items():
        if (most := _term_bound(term, factor)) is None:
            return None
        total += most
    return total


def _term_bound(term: Term, factor: int) -> Dim | None:
    atoms = [Expr({(atom,): 1}) for atom in term]
    if not inner_symbols(atoms):
        return Expr({term: factor}) if term else factor
    if not all(at_least(atom, 0) for atom in atoms):
        return None
    if factor < 0:
        return 0
    most: Dim = factor
    for atom, dim in zip(term, atoms):
        if (each := _atom_bound(atom) if inner_symbols([dim]) else dim) is None:
            return None
        most *= each
    return most


def _atom_bound(atom: Atom) -> Dim | None:
    if atom.kind not in ("min", "max", "floor"):
        return None
    first, second = upper_bound(atom.first), upper_bound(atom.second)
    if atom.kind == "min":
        bounded = [each for each in (first, second) if each is not None]
        return reduce(dim_min, bounded) if bounded else None
    if first is None or second is None:
        return None
    if atom.kind == "max":
        return dim_max(first, second)
    return first // second if isinstance(atom.second, int) else None

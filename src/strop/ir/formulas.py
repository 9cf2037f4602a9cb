"""Many dimensions evaluated at once, as straight-line Python: a call at a new size must not interpret expressions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Self

from strop.ir.dims import Atom, Dim, Expr, Term

# As in generated code, a divisor of 0, which only an empty tensor gives, counts as 1.
_SOURCES = {"floor": "{0} // ({1} or 1)", "min": "{0} if {0} < {1} else {1}", "max": "{0} if {0} > {1} else {1}"}


class Formulas(partial[tuple[Any, ...]]):
    """`formulas(sizes)` is `dims`, nested sequences of dimensions, as tuples with numbers for expressions.

    `derived` defines further symbols, each from those before it. As a `partial`, it is called with no Python between.
    """

    source: tuple[list[Any], Mapping[str, Dim]]

    def __new__(cls, dims: Iterable[Any], derived: Mapping[str, Dim] | None = None) -> Self:
        source = list(dims), derived or {}
        self = super().__new__(cls, _Writer().function(*source))
        self.source = source
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Formulas, self.source


class _Writer:
    """Gives each distinct factor, sum and tuple a variable. Symbols' names are data, and never reach the source."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.variables: dict[Hashable, str] = {}
        self.names: list[str] = []

    def function(self, dims: list[Any], derived: Mapping[str, Dim]) -> Any:
        for name, dim in derived.items():
            self.variables[name] = self.value(dim)
        result = self.value(dims)
        scope: dict[str, Any] = {"names": self.names}
        exec("\n ".join(["def formulas(sizes):", *self.lines, f"return {result}"]), scope)
        return scope.pop("formulas")

    def value(self, dim: Any) -> str:
        if isinstance(dim, list | tuple):
            source = f"({''.join(f'{self.value(item)}, ' for item in dim)})"
            self.assign(("tuple", source), source)  # a decoder's many caches have one shape
            return self.variables["tuple", source]
        if not isinstance(dim, Expr):
            return str(int(dim))
        if dim.text not in self.variables:
            self.assign(dim.text, " + ".join(self.term(term, factor) for term, factor in dim.terms.items()))
        return self.variables[dim.text]

    def term(self, term: Term, factor: int) -> str:
        factors = [self.atom(atom) for atom in term]
        return "*".join(factors if factor == 1 and term else [str(factor), *factors])

    def atom(self, atom: Atom) -> str:
        if atom.text not in self.variables:
            if atom.kind == "symbol":
                self.names.append(atom.first)
                self.assign(atom.text, f"sizes[names[{len(self.names) - 1}]]")
            else:
                self.assign(atom.text, _SOURCES[atom.kind].format(self.value(atom.first), self.value(atom.second)))
        return self.variables[atom.text]

    def assign(self, key: Hashable, source: str) -> None:
        if key not in self.variables:
            self.variables[key] = f"v{len(self.lines)}"
            self.lines.append(f"{self.variables[key]} = {source}")

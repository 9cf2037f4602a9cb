"""Many dimensions evaluated at once, as straight-line Python: a call at a new size must not interpret expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from strop.ir.dims import Atom, Dim, Expr

# As in generated code, a divisor of 0, which only an empty tensor gives, counts as 1.
_SOURCES = {"floor": "{0} // ({1} or 1)", "min": "{0} if {0} < {1} else {1}", "max": "{0} if {0} > {1} else {1}"}


class Formulas:
    """`formulas(sizes)` is `dims`, nested sequences of dimensions, as tuples with numbers for expressions.

    `derived` defines further symbols, each from those before it.
    """

    def __init__(self, dims: Iterable[Any], derived: Mapping[str, Dim] | None = None) -> None:
        self.dims, self.derived = list(dims), derived or {}
        self._function: Callable[[Mapping[str, int]], tuple[Any, ...]] | None = None

    def __call__(self, sizes: Mapping[str, int]) -> tuple[Any, ...]:
        if self._function is None:
            self._function = _Writer().function(self.dims, self.derived)
        return self._function(sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Formulas, (self.dims, self.derived)


class _Writer:
    """Gives each distinct factor and sum a variable. Symbols' names are data, and never reach the source."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.variables: dict[str, str] = {}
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
            return f"({''.join(f'{self.value(item)}, ' for item in dim)})"
        if not isinstance(dim, Expr):
            return str(int(dim))
        if dim.text not in self.variables:
            terms = [
                [str(factor)] * (factor != 1 or not term) + [*map(self.atom, term)]
                for term, factor in dim.terms.items()
            ]
            self.assign(dim.text, " + ".join(map("*".join, terms)))
        return self.variables[dim.text]

    def atom(self, atom: Atom) -> str:
        if atom.text not in self.variables:
            if atom.kind == "symbol":
                self.names.append(atom.first)
                self.assign(atom.text, f"sizes[names[{len(self.names) - 1}]]")
            else:
                self.assign(atom.text, _SOURCES[atom.kind].format(self.value(atom.first), self.value(atom.second)))
        return self.variables[atom.text]

    def assign(self, key: str, source: str) -> None:
        if key not in self.variables:
            self.variables[key] = f"v{len(self.lines)}"
            self.lines.append(f"{self.variables[key]} = {source}")

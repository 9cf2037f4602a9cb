"""Which compiled variant of a model a call needs: the most general one, with as few facts pinned as will do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Expr, Shape, symbol
from strop.ir.dims import bounds, symbols_of
from strop.ir.facts import CAUTIOUS, input_fact, shape_fact
from strop.ir.inner import UNROLLED
from strop.runtime.binding import Spec, measure
from strop.runtime.plan import MissingFacts


@dataclass(frozen=True)
class Cause:
    """Why a call needs another variant."""

    inputs: tuple[str, ...]
    node: str
    reason: str

    def __str__(self) -> str:
        names = ", ".join(map(repr, self.inputs[:3])) + f" and {len(self.inputs) - 3} more" * (len(self.inputs) > 3)
        inputs = f"input{'s' * (len(self.inputs) > 1)} {names}" if names else "the call"
        return f"{inputs}{f' at node {self.node!r}' * bool(self.node)}: {self.reason}"


def usual_sizes(specs: Sequence[Spec], declared: Mapping[str, int]) -> dict[str, int]:
    """The sizes that get a faster variant of their own: those that the file declares for its open axes.

    A converter writes 1 where it knows none. That is likely for a batch, but an image of one pixel may not even run.
    """
    if any(declared.get(name) == 1 for name in symbols_of(dim for spec in specs for dim in spec.shape[1:])):
        return {}
    names = symbols_of(dim for spec in specs for dim in spec.shape)
    return {name: size for name, size in declared.items() if name in names}


def is_usual(sizes: Mapping[str, int], usual: Mapping[str, int]) -> bool:
    return bool(usual) and usual.items() <= sizes.items()


class Search:
    """The facts of one call. `found` has all that is known of it, and `facts` what is pinned."""

    def __init__(
        self, specs: Sequence[Spec], arrays: Sequence[np.ndarray], pinned: Mapping[str, Any], usual: Mapping[str, int]
    ) -> None:
        self.specs, self.facts, self.usual = specs, dict(pinned), usual
        self.demand: MissingFacts | None = None
        self.new: dict[str, Any] = {}  # the facts that met it
        self.by_data = False  # the same shapes and pinned inputs may need other facts
        sizes = measure(specs, arrays)
        self.sizes = sizes if sizes is not None and all(spec.ranked for spec in specs) else self._name_axes(arrays)
        if 0 in self.sizes.values():  # most symbols are at least 1
            axes = {str(dim) for i in range(len(specs)) for dim in self._shape(i) if bounds(dim)[0] > 0}
            self.facts |= {name: 0 for name, size in self.sizes.items() if size == 0 and name in axes}
        if is_usual(self.sizes, usual):
            self.facts |= usual
        self.arrays, self.found = arrays, dict[str, Any](self.sizes)

    def _name_axes(self, arrays: Sequence[np.ndarray]) -> dict[str, int]:
        """Give symbols of their own to axes that the file does not declare, or wrongly names alike."""
        sizes: dict[str, int] = {}
        names: dict[Any, str] = {}
        for i, (spec, array) in enumerate(zip(self.specs, arrays)):
            shape = list(spec.shape) if spec.ranked else [symbol(f"input{i}[{axis}]") for axis in range(array.ndim)]
            for axis, (dim, size) in enumerate(zip(shape, array.shape)):
                if isinstance(dim, Expr) and sizes.setdefault(str(dim), size) != size:
                    shape[axis] = symbol(name := names.setdefault((dim, size), f"input{i}[{axis}]"))
                    sizes[name] = size
            if not spec.ranked or tuple(shape) != spec.shape:
                self.facts[shape_fact(i)] = tuple(shape)
        return sizes

    def meet(self, demand: MissingFacts) -> None:
        """Pin the first of the demand's choices that is not pinned yet."""
        names = next((names for names in demand.choices if not names <= self.facts.keys()), None)
        if names is None:
            raise ModelError("their shapes do not suit the model")
        given = {input_fact(i): array for i, array in enumerate(self.arrays)}
        self.new = {name: given[name].copy() if name in given else self.found.get(name, True) for name in sorted(names)}
        self.facts |= self.new
        self.demand = demand
        self.by_data |= not demand.symbols <= self.sizes.keys() | given.keys()

    def cause(self) -> Cause:
        """What the last fact was pinned for."""
        if (demand := self.demand) is None:
            if empty := {name for name in self.sizes if self.facts.get(name) == 0}:
                return Cause(self._inputs(empty), "", "an axis is empty")
            named = tuple(spec.name for i, spec in enumerate(self.specs) if self._shape(i) != spec.shape)
            if named:
                return Cause(named, "", "its axes are not as the file declares them")
            return Cause(self._inputs(set(self.sizes)), "", "its sizes are not those compiled for at load")
        values = ", ".join(_describe(name, value) for name, value in self.new.items())
        return Cause(self._inputs(demand.origins), demand.node, f"the code depends on {values}")

    def _shape(self, position: int) -> Shape:
        return self.facts.get(shape_fact(position), self.specs[position].shape)

    def _inputs(self, names: frozenset[str] | set[str]) -> tuple[str, ...]:
        specs = enumerate(self.specs)
        return tuple(spec.name for i, spec in specs if names & {input_fact(i), *symbols_of(self._shape(i))})


def _describe(name: str, value: Any) -> str:
    if name == UNROLLED:
        return "sizes in a loop that are empty, broadcast or out of range"
    if name == CAUTIOUS:
        return "a size that is unusually small or large"
    text = np.array2string(np.asarray(value), threshold=8)
    return f"the value {text}" if "#" in name else f"{name} = {text}"

"""What a caller of generated code must know. Loading from the cache needs this module and no other of the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from strop.ir import Dim, TensorType, Variable, symbol
from strop.ir.dims import evaluate, product, round_up
from strop.ir.formulas import Formulas

CANCELLED = -1


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    symbols: tuple[str, ...]  # in the order of the entry's `dims`
    variables: tuple[Variable, ...]  # in the order of its `state`
    problems: tuple[str, ...]  # what status 1, 2, ... mean
    arena: Dim
    derived: Mapping[str, Dim]  # further symbols in `arena`, each defined by those before it
    macs: Dim
    threads: int = 1  # the most that any step is shared among
    in_place: tuple[tuple[int, int], ...] = ()  # inputs and outputs that may share memory, which saves a copy

    @cached_property
    def measure(self) -> Formulas:
        """`measure(sizes)` gives the entry's `dims`, the shapes of the inputs and outputs, and the arena's bytes."""
        shapes = [type.shape for type in self.inputs + self.outputs]
        return Formulas([[symbol(name) for name in self.symbols], shapes, self.arena], self.derived)

    @cached_property
    def extents(self) -> Formulas:
        """`extents(sizes)` gives the distinct lengths of the inputs' and outputs' axes, and numbers of elements."""
        shapes = [(1,), *[type.shape for type in self.inputs + self.outputs]]
        return Formulas([list({dim for shape in shapes for dim in shape}), list(set(map(product, shapes)))])

    @cached_property
    def output_bytes(self) -> Formulas:
        return Formulas([product(type.shape) * type.dtype.itemsize for type in self.outputs])

    def with_derived(self, sizes: Mapping[str, int]) -> dict[str, int]:
        values = dict(sizes)
        for name, dim in self.derived.items():
            values[name] = evaluate(dim, values)
        return values

    def arena_bytes(self, sizes: Mapping[str, int]) -> int:
        return evaluate(self.arena, self.with_derived(sizes))


def state_offsets(variables: Sequence[Variable]) -> list[int]:
    """Where each variable starts in the state block, then the block's size."""
    offsets = [0]
    for variable in variables:
        offsets.append(int(round_up(offsets[-1] + variable.initial.nbytes, 16)))
    return offsets

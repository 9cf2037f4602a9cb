"""Facts: what one compilation of a model takes as fixed."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strop.ir.dims import Dim, Expr, Shape


@dataclass(frozen=True)
class Contents:
    """The elements of a tensor: of the input at a position, or of an inner tensor that has been given a name."""

    tensor: int | str

    def __str__(self) -> str:
        return f"the contents of {'input' if isinstance(self.tensor, int) else 'tensor'} {self.tensor}"


@dataclass(frozen=True)
class InputShape:
    """The rank of the input at a position, and the size or symbol of each of its axes."""

    position: int

    def __str__(self) -> str:
        return f"the shape of input {self.position}"


class Mode(enum.Enum):
    """A plainer way to lower a model, for calls that the usual way does not suit. The value says which those are."""

    CAUTIOUS = "a size that is unusually small or large"  # presume nothing of sizes
    UNROLLED = "sizes in a loop that are empty, broadcast or out of range"  # use no inner sizes


# Something that can be pinned. A string is a symbol's name.
Fact: TypeAlias = str | Expr | Contents | InputShape | Mode


@dataclass(frozen=True, eq=False)
class Facts:
    sizes: Mapping[str, Dim] = field(default_factory=dict)  # symbols, which vanish from the graph
    expressions: Mapping[Expr, int] = field(default_factory=dict)  # whose symbols stay open, under a guard
    contents: Mapping[int | str, np.ndarray] = field(default_factory=dict)
    shapes: Mapping[int, Shape] = field(default_factory=dict)
    modes: frozenset[Mode] = frozenset()

    def __bool__(self) -> bool:
        return any((self.sizes, self.expressions, self.contents, self.shapes, self.modes))

    def __contains__(self, fact: Fact) -> bool:
        if isinstance(fact, Contents):
            return fact.tensor in self.contents
        if isinstance(fact, InputShape):
            return fact.position in self.shapes
        return fact in self.sizes or fact in self.expressions or fact in self.modes

    def pinning(self, values: Mapping[Any, Any]) -> Facts:
        """These facts and more: a value for each `Fact`. That of a mode is ignored."""
        sizes, expressions, contents = dict(self.sizes), dict(self.expressions), dict(self.contents)
        shapes, modes = dict(self.shapes), set(self.modes)
        for fact, value in values.items():
            if isinstance(fact, str):
                sizes[fact] = value
            elif isinstance(fact, Expr):
                expressions[fact] = value
            elif isinstance(fact, Contents):
                contents[fact.tensor] = value
            elif isinstance(fact, InputShape):
                shapes[fact.position] = value
            else:
                modes.add(fact)
        return Facts(sizes, expressions, contents, shapes, frozenset(modes))

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Plain data that is equal for equal facts, in any process."""
        return (
            *sorted((str(name), size) for name, size in self.sizes.items()),
            *sorted((dim.text, size) for dim, size in self.expressions.items()),
            *sorted((str(name), x.dtype.name, x.shape, x.tobytes()) for name, x in self.contents.items()),
            *sorted((position, str(shape)) for position, shape in self.shapes.items()),
            *sorted(mode.name for mode in self.modes),
        )


NO_FACTS = Facts()


def size_facts(dims: Iterable[Expr]) -> list[str | Expr]:
    """What to pin for the values of these sizes. A bare symbol is pinned by its name, which removes it everywhere."""
    return [dim.name or dim for dim in dims]


class Guard(NamedTuple):
    """Why a dimension must be non-negative."""

    node: str  # the one that assumed so
    optional: bool = False  # it only keeps the code simple, and the cautious plan does without
    sides: tuple[Dim, ...] = ()  # two sizes that were taken for equal
    broadcasts: bool = False  # whether either of those may be 1 instead

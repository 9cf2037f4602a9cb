"""Facts: what one compilation of a model takes as fixed. They are the values of symbols and of sizes, and these."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from strop.ir.dims import Dim

CAUTIOUS = "#cautious"  # presume nothing of sizes: one variant for all that are unusually small or large


class Guard(NamedTuple):
    """What assumed a dimension to be non-negative. `sides` are two that it took for equal, though 1 may broadcast."""

    node: str
    optional: bool = False  # it only keeps expressions simple
    sides: tuple[Dim, ...] = ()


def input_fact(position: int) -> str:
    """The name under which the contents of a graph input are pinned."""
    return f"#input{position}"


def shape_fact(position: int) -> str:
    """The name under which the whole shape of a graph input is pinned."""
    return f"#shape{position}"


def fact_key(facts: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(
        (name, (fact.dtype.name, fact.shape, fact.tobytes()) if isinstance(fact, np.ndarray) else fact)
        for name, fact in sorted(facts.items())
    )

"""Facts: what one compilation of a model takes as fixed. They are symbols' values, and these two kinds."""

from collections.abc import Mapping
from typing import Any

import numpy as np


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

"""Where each element of a small tensor comes from, so that a shape which is partly data keeps what is known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir import Dim, Value
from strop.operators.registry import PRIMITIVES
from strop.operators.sizes.follow import known

SMALL = 64  # elements in an integer tensor that may be a shape
DEPTH = 12  # nodes to look back through


@dataclass(frozen=True)
class Element:
    """`value.flat[index] + offset`, which only a run can tell."""

    value: Value
    index: int
    offset: Dim = 0


def sources(x: Value, depth: int = DEPTH, seen: dict[Value, np.ndarray] | None = None) -> np.ndarray:
    """An object array like `x`, of numbers, dimensions and `Element`s."""
    seen = {} if seen is None else seen
    if (data := known(x)) is not None:
        return data.astype(object)
    if x not in seen:
        seen[x] = result = np.array([Element(x, i) for i in range(int(x.size))], object).reshape(x.shape)
        if depth and (node := x.producer) and node.op in PRIMITIVES and all(map(_may_be_sizes, node.inputs)):
            operands = [sources(value, depth - 1, seen) for value in node.inputs]
            traced = np.array(_through(x, operands), object)
            np.copyto(result, traced, where=traced != np.array(None))
    return seen[x]


def _may_be_sizes(x: Value) -> bool:
    return x.dtype.kind in "ibf" and isinstance(x.size, int) and 0 < x.size <= SMALL


def _through(x: Value, operands: list[np.ndarray]) -> Any:
    """The result of the node that gives `x`, with `None` for elements that are new."""
    assert x.producer
    primitive, attrs = PRIMITIVES[x.producer.op], x.producer.attrs
    kinds = {value.dtype.kind for value in (x, *x.producer.inputs)}
    if x.op == "cast":
        return operands[0] if x.dtype.itemsize >= 4 and kinds == {"i"} else None
    if primitive.family == "movement" and operands and "starts" not in attrs:
        return primitive.compute(*operands, **attrs)
    if x.op == "slice" and all(isinstance(start, int) for start in attrs["starts"]):
        return primitive.compute(*operands, **attrs)

    def element(*items: Any) -> Any:
        first, last = items[0], items[-1]
        if x.op == "where" and isinstance(first, int):
            return items[1] if first else last
        if x.op in ("add", "sub") and isinstance(first, Element) and not isinstance(last, Element):
            return Element(first.value, first.index, first.offset + (last if x.op == "add" else -last))
        if x.op == "add" and isinstance(last, Element) and not isinstance(first, Element):
            return element(last, first)
        if primitive.on_dims is None or any(isinstance(item, Element) for item in items):
            return None
        return (primitive.on_dims(*[np.array(item, object) for item in items]) or [None])[0]

    return (
        np.frompyfunc(element, len(operands), 1)(*operands)
        if primitive.family == "elementwise" and "f" not in kinds
        else None
    )

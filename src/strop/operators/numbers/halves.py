"""16-bit floats are a way to store numbers: operators compute in float32, and hand that on to the next operator.

An operator takes its inputs through `unrounded` and gives its results through `stored_as`. A result has the file's
type, and remembers the float32 behind it. So the rounding runs only where the 16 bits are needed: at an output, in
state, or in a value that a loop or a branch returns. `narrow_types.convert` always rounds.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.ir import Node, Value
from strop.operators.numbers.narrow_types import convert
from strop.operators.registry import PRIMITIVES, apply
from strop.operators.tape import SideTable, current

UNROUNDED = SideTable(dict[Value, Value])  # the float32 value behind a 16-bit one


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


def stored_as(x: Value, dtype: DTypeLike) -> Value:
    """`x` in `dtype`. If that has 16 bits, later operators still get the float32."""
    if x.dtype != np.float32 or not is_half(np.dtype(dtype)):
        return convert(x, dtype)
    half = convert(x, dtype)
    result = Value(half.type, data=half.data)  # its own value, or an explicit cast of `x` would share the memory
    if node := half.producer:
        current().append(Node(node.op, node.inputs, [result], node.attrs, node.name))
    UNROUNDED.get()[result] = x
    return result


def unrounded(x: Any) -> Any:
    """A 16-bit float as float32, with the digits that it was computed with. Anything else, `None` too, as it is."""
    if x is None or not is_half(x.dtype):
        return x
    wide = _moved_again(x)
    return convert(x, np.float32) if wide is None else wide


def _moved_again(x: Value) -> Value | None:
    """The float32 behind `x`, through whatever has only moved or selected elements since; `None` if there is none."""
    originals, found, pending = UNROUNDED.get(), current().known, [x]
    while pending:  # not by recursion, since an unrolled loop makes long chains
        value = pending[-1]
        parts = [] if value in originals else _moved_from(value)
        if missing := [part for part in parts if ("unrounded", part) not in found]:
            pending += missing
            continue
        wide = originals.get(value)
        if (node := value.producer) and any(found["unrounded", part] for part in parts):
            wides = {part: (found["unrounded", part] or [convert(part, np.float32)])[0] for part in parts}
            wide = apply(node.op, *[wides.get(each, each) for each in node.inputs], **node.attrs)
        found["unrounded", pending.pop()] = [] if wide is None else [wide]
    return next(iter(found["unrounded", x]), None)


def _moved_from(x: Value) -> list[Value]:
    node = x.producer
    if node is None or node.op not in PRIMITIVES or node.op == "annotate":
        return []
    moves = PRIMITIVES[node.op].family in ("movement", "gather") or node.op == "where"
    return [part for part in node.inputs if part.dtype == x.dtype] if moves else []

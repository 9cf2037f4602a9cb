"""Sizes that generated code finds with no cut: inside loops, or where a bound is known. See `ir.inner`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from strop.ir import Dim, Expr, Value, symbol
from strop.ir.dims import dim_min
from strop.ir.names import InnerName
from strop.operators.primitives.elementwise import cast, clamp
from strop.operators.primitives.movement import reshape
from strop.operators.registry import record
from strop.operators.tape import current


@contextmanager
def looping() -> Iterator[None]:
    """While the body of a loop is recorded, sizes from data are inner ones, if the lowering allows those."""
    context = current().context
    outer, context.looping = context.looping, context.measures
    try:
        yield
    finally:
        context.looping = outer


def new_size(least: int = 0) -> Expr:
    context = current().context
    context.inner_sizes.append(name := InnerName(f"#inner{len(context.inner_sizes)}"))
    return symbol(name, least)


def measure(scalar: Value, least: int) -> Expr:
    """An int64 scalar, which is at least `least`, as a size."""
    record("measure", [scalar], [], {"name": str(size := new_size(least))})
    return size


def size_up_to(count: Value, most: Dim, least: int = 0) -> Dim:
    """A size from `count` to `most`, for work that need only cover `count`: as near it as the lowering can tell."""
    if not current().context.measures or most == least:
        return most
    scalar = clamp(cast(reshape(count, ()), np.int64), least, most)
    return dim_min(measure(scalar, least) if scalar.data is None else int(scalar.data), most)

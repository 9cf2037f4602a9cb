"""While loops of any kind: native where the carried tensors keep their types, else unrolled or run by Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import NeedsFacts, TensorType, Value
from strop.operators import primitives as p
from strop.operators.replay import compute
from strop.operators.tape import Context, current, recording

Body = Callable[..., Sequence[Value]]
MAX_UNROLLED = 64


def while_loop(running: Value, body: Body, carried: Sequence[Value], fixed: Sequence[Value] = ()) -> list[Value]:
    """While `running`: `running, *carried = body(*carried, *fixed)`. Returns the carried values.

    Carried values may change shape. `body` must get every value that it uses as an argument or a constant.
    """
    context = current().context
    names, guards = context.names, dict(context.guards)
    if not context.folds_all:
        with suppress(p.NeedsCut):
            return p.loop_while(running, lambda _, *values: body(*values, *fixed), carried)
    context.names, context.guards = names, guards
    for _ in itertools.count() if context.folds_all else range(MAX_UNROLLED):
        if running.data is None:
            break
        if not running.data.item():
            return list(carried)
        running, *carried = body(*carried, *fixed)
    return _in_python(running, body, carried, fixed)


def _in_python(running: Value, body: Body, carried: Sequence[Value], fixed: Sequence[Value]) -> list[Value]:
    rounding, count = current().context.rounding, len(carried)
    if _has_state(body, [*carried, *fixed]):
        raise ModelError("a loop whose tensors change shape cannot use variables or random numbers")

    def loop(again: np.ndarray, *arrays: np.ndarray) -> Sequence[Any]:
        values = list(arrays[:count])
        while again.item():
            again, *values = compute(body, *values, *arrays[count:], rounding=rounding)
        return values

    types = [TensorType(x.dtype, [p.unknown_size() for _ in x.shape]) for x in carried]
    return p.host(loop, [running, *carried, *fixed], types)


def _has_state(body: Body, values: Sequence[Value]) -> bool:
    """Whether a trial of the body, as far as it gets without running, meets a variable."""
    outer = current().context
    with recording(Context(outer.rounding, outer.facts, inputs=outer.inputs, tables=dict(outer.tables))) as tape:
        with suppress(NeedsFacts):
            body(*[x if x.data is not None else Value(x.type) for x in values])
        return bool(tape.variables())

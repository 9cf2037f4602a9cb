"""Primitives that reach outside the flow of tensors: state, run-time checks, sizes from data, and Python calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir import Dim, NeedsFacts, TensorType, Value, Variable, symbol
from strop.ir.dims import evaluate, symbols_of
from strop.ir.facts import input_fact
from strop.operators.primitives.elementwise import cast, less_equal
from strop.operators.primitives.movement import reshape
from strop.operators.primitives.reduction import reduce
from strop.operators.registry import known, record
from strop.operators.tape import assume_at_least, assume_equal, current, live_nodes

SMALL = 64  # elements in an integer input that is worth specialising on


class NeedsCut(Exception):
    """The body of a loop or branch would have to stop and ask Python, which generated code cannot do."""


def read_state(variable: Variable) -> Value:
    return record("read_state", [], [variable.type], {"variable": variable})[0]


def write_state(variable: Variable, x: Value) -> None:
    problem = f"variable {variable.name!r} holds {variable.type}, not {x.type}"
    if x.dtype != variable.initial.dtype:
        raise ModelError(problem)
    assume_equal(x.size, variable.initial.size, problem)
    record("write_state", [reshape(x, variable.initial.shape)], [], {"variable": variable})


def check(condition: Value, problem: str) -> None:
    """Raise `InputError` at run time unless every element is true; `ModelError` now, if that is already known."""
    holds, tape = reduce(condition, "min", keepdims=False), current()
    if holds.data is not None and holds.data:
        return
    if holds.data is not None and not tape.depth:
        raise (InputError if tape.context.folds_all else ModelError)(problem)
    layer = tape.context.layer
    record("check", [holds], [], {"problem": f"{layer}: {problem}" if layer else problem})


def static(x: Value) -> np.ndarray:
    """The contents of `x` now, for what decides a rank, an axis or a type.

    If only a run can tell, the model is specialised on the contents when it meets them.
    """
    name, data = current().context.fresh_name(), known(x)
    if data is not None:
        if data.dtype == object:
            raise NeedsFacts(symbols_of(data.flat))
        return data
    if name in current().context.facts:
        return np.asarray(current().context.facts[name])
    if sources := _small_sources(x):
        raise NeedsFacts(sources)
    _bind(x, name)
    raise NeedsFacts([name])


def static_dims(x: Value) -> list[Dim]:
    """The elements of an integer tensor as dimensions, symbolic where they come from shapes; else as `static`."""
    data = known(x)
    if data is None:
        return static(x).ravel().tolist()
    current().context.fresh_name()  # as `static` does, so that later names do not depend on what is known
    return data.ravel().tolist()


def size_from(count: Value) -> Dim:
    """An integer scalar as a dimension. The graph is cut here, and what follows gets it as a symbol."""
    name, data = current().context.fresh_name(), known(count)
    if data is not None:
        assume_at_least(data.item(), 0, f"a size of {data.item()} is negative")
        return data.item()
    if name in current().context.facts:
        return int(current().context.facts[name])
    check(less_equal(0, count), "a size is negative")
    _bind(cast(reshape(count, ()), np.int64), name)
    return symbol(name, least=0)


def unknown_size() -> Dim:
    """A dimension for the result of `host` that only the call will tell."""
    name = current().context.fresh_name()
    return evaluate(symbol(name, least=0), current().context.facts)


def host(function: Callable[..., Any], inputs: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    """Call `function(*arrays)`, which returns one array for each type. This is the only step that runs in Python."""
    if current().depth:
        raise NeedsCut
    return record("host", inputs, types, {"function": function})


def _bind(x: Value, name: str) -> None:
    if current().depth:
        raise NeedsCut
    record("bind", [x], [], {"name": name})


def _small_sources(x: Value) -> set[str]:
    """The inputs and symbols that decide `x`, if they are few enough to specialise on; pinning them needs no run."""
    positions: dict[Value, int] = current().context.shared.get("inputs", {})
    if x in positions:
        return {input_fact(positions[x])}
    nodes = [node for node in live_nodes(current().nodes, [x]) if node.outputs]
    if x.producer not in nodes or any(node.op in ("read_state", "host") or node.subgraphs for node in nodes):
        return set()
    made = {value for node in nodes for value in node.outputs}
    leaves = {value for node in nodes for value in node.inputs if value.data is None} - made
    if not all(
        v in positions and v.dtype.kind in "iub" and isinstance(v.size, int) and v.size <= SMALL for v in leaves
    ):
        return set()
    dims = [dim for node in nodes for dim in (*node.attrs.get("dims", ()), *node.output.shape)]
    return {input_fact(positions[value]) for value in leaves} | symbols_of(dims)

"""Primitives that reach outside the flow of tensors: state, run-time checks, sizes from data, and Python calls."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir import Dim, Expr, NeedsFacts, TensorType, Value, Variable, symbol
from strop.ir.dims import dim_max, evaluate, product, symbols_of
from strop.ir.facts import Contents, Fact
from strop.ir.inner import LOOP_CAPACITY, inner_symbols
from strop.ir.names import DataName
from strop.operators.primitives.elementwise import cast, clamp, less_equal
from strop.operators.primitives.inner import measure
from strop.operators.primitives.movement import annotate, reshape, take_slice
from strop.operators.primitives.reduction import reduce
from strop.operators.registry import constant, record
from strop.operators.sizes.follow import known
from strop.operators.sizes.sources import SMALL, Element, sources
from strop.operators.tape import assume_at_least, assume_equal, current, holds, live_nodes, pinned_size

HUGE = 1 << 40  # beyond any tensor's size, and far from overflowing
LONG_TEXT = 600  # characters in one factor of a size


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

    If only a run can tell, the contents are pinned when a call brings them.
    """
    name, data = current().context.fresh_name(), known(x)
    if data is not None:
        if data.dtype != object:
            return data
        dims = [pinned_size(dim) for dim in data.flat]
        if asked := [dim for dim in dims if isinstance(dim, Expr)]:
            raise NeedsFacts(symbols_of(asked), asked)
        return np.array(dims).astype(x.dtype).reshape(data.shape)
    if name in current().context.facts.contents:
        return current().context.facts.contents[name]
    if names := _small_sources(x):
        raise NeedsFacts(names)
    _bind(x, Contents(name))
    raise NeedsFacts([Contents(name)])


def static_dims(x: Value) -> list[Dim]:
    """The elements of an integer tensor as dimensions. Those that only a run can tell are symbols, of either sign."""
    if (data := known(x)) is None and (x.dtype.kind != "i" or x.size > SMALL):
        return static(x).ravel().tolist()
    name = current().context.fresh_name()  # as `static` does, so that later names do not depend on what is known
    return [pinned_size(dim) for dim in data.ravel().tolist()] if data is not None else _measured(x, name, -HUGE)


def size_from(count: Value) -> Dim:
    """An integer scalar as a dimension. The graph is cut here, and what follows gets it as a symbol."""
    name, data = current().context.fresh_name(), known(count)
    if data is not None:
        assume_at_least(data.item(), 0, f"a size of {data.item()} is negative")
        return data.item()
    check(less_equal(0, count), "a size is negative")
    (size,) = _measured(cast(reshape(count, ()), np.int64), name, 0)
    return size if holds(size) else dim_max(size, 0)


def _measured(x: Value, name: str, least: int) -> list[Dim]:
    """The elements of `x` as sizes that a run finds.

    Elements that differ by a known amount share a symbol, so that sizes which are equal look equal.
    """
    tape, items = current(), sources(x).ravel().tolist()
    unknown = {(item.value, item.index): i for i, item in enumerate(items) if isinstance(item, Element)}
    # All are computed before the first is bound, which makes one cut of them.
    scalars = {key: _element(x, i) for key, i in unknown.items() if ("size", *key) not in tape.known}
    for key, scalar in scalars.items():
        size = _symbol_for(scalar, f"{name}[{unknown[key]}]", least)
        tape.known["size", *key] = [size - items[unknown[key]].offset]
    return [tape.known["size", x.value, x.index][0] + x.offset if isinstance(x, Element) else x for x in items]


def _element(x: Value, index: int) -> Value:
    return clamp(cast(reshape(take_slice(reshape(x, [-1]), [index], [1]), ()), np.int64), -HUGE, HUGE)


def _symbol_for(scalar: Value, name: str, least: int) -> Dim:
    """A symbol for an int64 scalar."""
    if current().context.looping:
        return measure(scalar, least)
    if name in current().context.facts.sizes:
        return current().context.facts.sizes[name]
    _bind(scalar, DataName(name))
    return symbol(DataName(name), least)


def across_cut(values: Sequence[Value]) -> list[Value]:
    """The values with ordinary symbols for their inner sizes. Each crosses the cut at the start of a larger array."""
    name, results = current().context.fresh_name(), list(values)
    sizes = {(i, axis): dim for i, x in enumerate(values) for axis, dim in enumerate(x.shape) if inner_symbols([dim])}
    scalars = {place: constant(dim, np.int64) for place, dim in sizes.items()}
    for i in (moved := dict.fromkeys(i for i, _ in sizes)):
        dtype = values[i].dtype
        (results[i],) = record("spill", [values[i]], [TensorType(dtype, [LOOP_CAPACITY // dtype.itemsize])], {})
    named = {(i, axis): _symbol_for(scalar, f"{name}[{i}][{axis}]", 0) for (i, axis), scalar in scalars.items()}
    for i in moved:
        shape = [named.get((i, axis), dim) for axis, dim in enumerate(values[i].shape)]
        results[i] = reshape(take_slice(results[i], [0], [product(shape)]), shape)
    return results


def with_short_sizes(x: Value) -> Value:
    """`x` with a symbol for each size whose expression has grown long, as one does that doubles with every layer."""
    context = current().context
    if not context.may_cut or current().depth or not any(map(_is_long, x.shape)):
        return x
    sizes = tuple(_named(dim) if _is_long(dim) else dim for dim in x.shape)
    attrs = {"starts": (0,) * x.rank, "sizes": sizes, "steps": (1,) * x.rank}
    return annotate(record("slice", [x], [TensorType(x.dtype, sizes)], attrs)[0], x.quantization)


def _is_long(dim: Dim) -> bool:
    """A sum of many short terms is not: it grows only as the model does."""
    if not isinstance(dim, Expr) or len(dim.text) <= LONG_TEXT or inner_symbols([dim]):
        return False
    return any(len(atom.text) > LONG_TEXT for term in dim.terms for atom in term)


def _named(dim: Dim) -> Dim:
    """A symbol that the start of a call computes. Its name follows from `dim`, so it means the same in every plan."""
    tape, name = current(), f"#size{hashlib.sha256(str(dim).encode()).hexdigest()[:16]}"
    if ("named", name) not in tape.known:
        tape.known["named", name] = [_symbol_for(constant(dim, np.int64), name, 0)]
    return tape.known["named", name][0]


def unknown_size() -> Dim:
    """A dimension for the result of `host` that only the call will tell."""
    name = current().context.fresh_name()
    return evaluate(symbol(DataName(name), least=0), current().context.facts.sizes)


def host(function: Callable[..., Any], inputs: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    """Call `function(*arrays)`, which returns one array for each type. This is the only step that runs in Python."""
    if current().depth:
        raise NeedsCut
    return record("host", inputs, types, {"function": function})


def _bind(x: Value, name: DataName | Contents) -> None:
    if current().depth:
        raise NeedsCut
    record("bind", [x], [], {"name": name})


def _small_sources(x: Value) -> set[Fact]:
    """The inputs and symbols that decide `x`, if they are few enough to pin, which needs no run."""
    positions = current().context.inputs
    if x in positions:
        return {Contents(positions[x])}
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
    return {*[Contents(positions[value]) for value in leaves], *symbols_of(dims)}

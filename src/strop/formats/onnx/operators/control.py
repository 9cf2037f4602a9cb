"""If, Loop and Scan. A node's last `captured` inputs are the outer values that its subgraphs take after their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.lists import Packing, TensorList
from strop.formats.onnx.operators.sequences import container_operator
from strop.ir import Dim, Graph, Value
from strop.ir.dims import dim_max, symbols_of
from strop.operators import primitives as p
from strop.operators.primitives.control import FOREVER
from strop.operators.primitives.effects import HUGE
from strop.operators.primitives.inner import looping
from strop.operators.replay import call
from strop.operators.sizes.arithmetic import FEW
from strop.operators.tape import assume_at_least, assume_equal, assume_shape, current, recording
from strop.operators.tensors import shapes
from strop.operators.tensors.loops import MAX_UNROLLED, while_loop

MAX_SEQUENCE_TRIPS = 10_000
NAMES_WHEN_COMPILED = 8  # more unknowns than a compiled loop ever names


def _are_tensors(values: Sequence[Value]) -> bool:
    return all(value.type.ranked for value in values)


@container_operator
def If(condition: Value, *outer: Value, then_branch: Graph, else_branch: Graph, captured: int) -> list[Value]:
    depth, packing, is_looping = current().depth, Packing(), current().context.looping

    def branch(graph: Graph, number: int) -> list[Value]:
        results = call(graph, outer, number)
        if current().depth == depth:  # the condition is known
            packing.forms.clear()
        elif is_looping:
            return packing.tensors(results)
        elif not _are_tensors(results):
            raise p.NeedsCut
        return results

    results = packing.settle(lambda: p.cond(condition, lambda: branch(then_branch, 0), lambda: branch(else_branch, 1)))
    return packing.values(results, len(then_branch.outputs))


@container_operator
def Loop(*inputs: Any, body: Graph, captured: int) -> list[Value]:
    own, outer = inputs[: len(inputs) - captured], inputs[len(inputs) - captured :]
    (limit, condition), carried = (*own, None, None)[:2], list(own[2:])
    if limit is None and condition is None:
        raise ModelError("with neither a trip count nor a condition, it would never end")
    running = p.constant(True) if condition is None else p.reshape(condition, ())
    limit = p.constant(FOREVER) if limit is None else p.maximum(p.reshape(limit, ()), 0)

    def compiled(captured: Sequence[Value]) -> list[Value]:
        loop = _Loop(body, captured, condition is not None)
        return loop.packing.settle(lambda: loop.compiled(running, limit, carried))

    _pack_for_lookup(outer)
    with suppress(p.NeedsCut):
        # Only the runtime can stop to read shapes. Others do better to unroll.
        return _with_captured_sizes(outer, compiled, may_cut=current().context.may_cut)
    return _Loop(body, outer, condition is not None).unrolled(running, int(p.static(limit)), carried)


def _pack_for_lookup(values: Sequence[Value]) -> None:
    for value in values:
        if isinstance(value, TensorList) and value.twin is None and not current().depth:
            with suppress(p.NeedsCut):
                value.twin = value.packed(form) if (form := value.form) else None


@dataclass
class _Loop:
    body: Graph
    outer: Sequence[Value]
    conditional: bool  # if not, the condition that the body gives is ignored
    packing: Packing = field(default_factory=Packing)

    def step(self, i: Value, *carried: Value) -> list[Value]:
        """The next (running, *carried), then a row for each stacked output."""
        again, *results = call(self.body, [i, p.constant(True), *carried, *self.outer])
        return [p.reshape(again, ()) if self.conditional else p.constant(True), *results]

    def compiled(self, running: Value, limit: Value, carried: list[Value]) -> list[Value]:
        count = len(carried)

        def step(i: Value, *tensors: Value) -> list[Value]:
            again, *results = self.step(i, *self.packing.values(tensors, count))
            if not _are_tensors(results[count:]):
                raise p.NeedsCut
            return [again, *self.packing.tensors(results[:count]), *results[count:]]

        first, stacks = self.packing.tensors(carried), len(self.body.outputs) - 1 - count
        last = _stacking(running, limit, step, first) if stacks else p.loop_while(running, step, first, limit)
        return self.packing.values(last, count)

    def unrolled(self, running: Value, limit: int, carried: list[Value]) -> list[Value]:
        """For what changes rank or type, and wherever inner sizes are not allowed."""
        rows: list[list[Value]] = []
        count = len(carried)
        while len(rows) < limit:
            if rows and (running.data is None or len(rows) >= MAX_UNROLLED) and _are_tensors([*carried, *self.outer]):
                stacks = [shapes.stack(column) for column in zip(*rows)]
                return self.finish(running, p.constant(len(rows)), limit, carried, stacks)
            if not p.static(running):
                break
            if len(rows) == MAX_SEQUENCE_TRIPS:
                raise ModelError(f"a loop over sequences is unrolled, and may run at most {MAX_SEQUENCE_TRIPS} times")
            running, *results = self.step(p.constant(len(rows)), *carried)
            carried = results[:count]
            rows.append(results[count:])
        if not rows and len(self.body.outputs) > 1 + count:
            return carried + [row[None][:0] for row in self.step(p.constant(0), *carried)[1 + count :]]
        return carried + [shapes.stack(column) for column in zip(*rows)]

    def finish(self, running: Value, done: Value, limit: int, carried: list[Value], stacks: list[Value]) -> list[Value]:
        """The remaining trips, as a loop in which the stacks grow."""
        count, end = len(carried), len(carried) + len(stacks)

        def grow(i: Value, *values: Value) -> list[Value]:
            again, *results = replace(self, outer=values[end:]).step(i, *values[:count])
            if not _are_tensors(results):
                raise p.NeedsCut
            grown = [p.concat([stack, row[None]], 0) for stack, row in zip(values[count:end], results[count:])]
            return [again & (i + 1 < limit), i + 1, *results[:count], *grown]

        return while_loop(running, grow, [done, *carried, *stacks], self.outer)[1:]


def _stacking(running: Value, limit: Value, step: Callable[..., list[Value]], first: list[Value]) -> list[Value]:
    """A loop whose steps also give rows. Their stacks grow with it, unless its length is known before it starts."""
    context, count = current().context, len(first)
    earlier = len(context.inner_sizes)
    with recording(context, current().depth + 1) as trial, looping():
        again, *results = step(*[Value(value.type) for value in (limit, *first)])
    if any(symbols_of(row.shape) & {*context.inner_sizes[earlier:]} for row in results[count:]):
        raise p.NeedsCut

    def growing(i: Value, *values: Value) -> list[Value]:
        again, *results = step(i, *values[:count])
        return [again, *results[:count], *[p.concat([a, b[None]], 0) for a, b in zip(values[count:], results[count:])]]

    def counting(i: Value, _: Value, *values: Value) -> list[Value]:
        again, *results = step(i, *values)
        return [again, i + 1, *results[:count]]

    steady = [x.shape for x in first] == [x.shape for x in results[:count]]  # or the trial may not tell of later turns
    if again.data and steady:
        trips = p.where(running, limit, 0)
    elif context.measures:
        empty = [p.full((0, *row.shape), 0, row.dtype) for row in results[count:]]
        return p.loop_while(running, growing, first + empty, limit)
    else:  # with no inner sizes, the loop runs once more, to find the length
        positions = {variable: p.read_state(variable) for variable in trial.variables()}
        trips = p.loop_while(running, counting, [p.constant(0, np.int64), *first], limit)[0]
        for variable, position in positions.items():  # the second run must draw the same random numbers
            p.write_state(variable, position)
    return p.repeat(p.size_from(trips), lambda *values: step(*values)[1:], first)


@container_operator
def Scan(*inputs: Any, body: Graph, num_scan_inputs: int, captured: int, opset: int, **layout: Any) -> list[Value]:
    own, outer = inputs[: len(inputs) - captured], inputs[len(inputs) - captured :]
    if not _are_tensors([x for x in own if x is not None]):
        raise ModelError("takes tensors, not sequences or empty optionals")
    _pack_for_lookup(outer)
    if opset >= 9:
        return _scan(body, own, outer, num_scan_inputs, **layout)
    # Opset 8 gives every input and output a batch axis.
    lengths, own = own[0], own[1:]
    if lengths is not None:
        raise ModelError("sequence_lens is not supported; convert the model to opset 9 or later")

    def one_item(i: Value) -> list[Value]:
        items = [p.take(x, i) for x in own]
        return _scan(body, items, outer, num_scan_inputs, scan_input_directions=layout.get("directions", ()))

    return p.repeat(_common_length(own), one_item, [])


def _scan(
    body: Graph,
    own: Sequence[Value],
    outer: Sequence[Value],
    scanned: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def layouts(values: Sequence[Value], axes: Sequence[int], directions: Sequence[int]) -> Any:
        steps = [-1 if direction else 1 for direction in directions or [0] * len(values)]
        return zip(values, axes or [0] * len(values), steps, strict=True)

    states = len(own) - scanned
    given = layouts(own[states:], scan_input_axes, scan_input_directions)
    series = [shapes.moveaxis(x, axis, 0)[::step] for x, axis, step in given]
    results = _scan_series(body, own[:states], series, outer)
    made = layouts(results[states:], scan_output_axes, scan_output_directions)
    return results[:states] + [shapes.moveaxis(x[::step], 0, axis) for x, axis, step in made]


def _scan_series(body: Graph, first: Sequence[Value], series: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
    """The last states and the stacked outputs, for series along their first axes."""
    length = _common_length(series)

    def step(captured: Sequence[Value], i: Value, *states: Value) -> list[Value]:
        results = call(body, [*states, *[p.take(x, i) for x in series], *captured])
        if not _are_tensors(results):
            raise ModelError("its body must give tensors, not sequences or empty optionals")
        return [*map(_shaped_like, results, states), *results[len(states) :]]

    with suppress(p.NeedsCut):
        return _with_captured_sizes(outer, lambda captured: p.repeat(length, partial(step, captured), first))
    count, states, rows = int(p.static(p.constant(length))), list(first), []
    if count > MAX_SEQUENCE_TRIPS:
        raise ModelError(f"its body's shapes depend on data, so it is unrolled: at most {MAX_SEQUENCE_TRIPS} times")
    for i in range(count):
        results = step(outer, p.constant(i), *states)
        states = results[: len(first)]
        rows.append(results[len(first) :])
    return states + [shapes.stack(column) for column in zip(*rows)]


def _shaped_like(x: Value, state: Value) -> Value:
    """The next value of a state, which cannot change shape, though its sizes may go by other names."""
    assume_shape(x.shape, state.shape, f"a state of {state.type} cannot become {x.type}")
    return p.reshape(x, state.shape)


def _with_captured_sizes(
    outer: Sequence[Value], compile: Callable[[Sequence[Value]], list[Value]], may_cut: bool = True
) -> list[Value]:
    """`compile(outer)`. If its loop cannot find some shape as it runs, what may be shapes is read before it starts."""
    context = current().context
    names, guards = context.names, dict(context.guards)
    with suppress(p.NeedsCut):
        return compile(outer)
    # Pinning a symbol may change which way is taken, so no two must share the name of an unknown.
    context.names, context.guards = names + NAMES_WHEN_COMPILED, dict(guards)
    if may_cut and any(map(_may_be_shape, outer)):
        with suppress(p.NeedsCut):
            return compile([_as_sizes(x) if _may_be_shape(x) else x for x in outer])
    context.names, context.guards = names + 2 * NAMES_WHEN_COMPILED + len(outer), guards
    raise p.NeedsCut


def _may_be_shape(x: Value) -> bool:
    is_small = x.type.ranked and x.rank <= 1 and isinstance(x.size, int) and x.size <= FEW
    return is_small and x.dtype == np.int64 and p.known(x) is None


def _as_sizes(x: Value) -> Value:
    """`x` as symbols, unless it holds a number that is too large for a size, which a symbol would clamp."""
    dims, most = p.static_dims(x), HUGE // 2
    if any(isinstance(dim, int) and abs(dim) > most for dim in dims):
        return x
    for dim in dims:  # if this fails, the number is pinned, and meets the test above
        assume_at_least(most, dim_max(dim, -dim), f"{dim} is too large for a size")
    return p.reshape(p.constant(dims, np.int64), x.shape)


def _common_length(values: Sequence[Value]) -> Dim:
    for value in values:
        assume_equal(value.shape[0], values[0].shape[0], f"{value.type} and {values[0].type} differ in length")
    return values[0].shape[0]

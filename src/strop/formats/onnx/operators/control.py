"""If, Loop and Scan. A node's last `captured` inputs are the outer values that its subgraphs take after their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import exact_operator
from strop.formats.onnx.operators.sequences import container_operator
from strop.ir import Dim, Graph, Value
from strop.operators import primitives as p
from strop.operators import shapes
from strop.operators.overloads import END
from strop.operators.replay import call
from strop.operators.tape import assume_equal, current

Step = Callable[..., list[Value]]  # (iteration, *carried) to (running, *carried, *stacked)


class _MayStop(Exception):
    """A loop's condition is not always true."""


def _tensors_inside(values: Sequence[Value], depth: int) -> list[Value]:
    """`values`, unless a sequence or an optional would have to pass through generated control flow."""
    if current().depth > depth and not all(value.type.ranked for value in values):
        raise p.NeedsCut
    return list(values)


@container_operator
def If(condition: Value, *outer: Value, then_branch: Graph, else_branch: Graph, captured: int) -> list[Value]:
    depth = current().depth
    return p.cond(
        condition,
        lambda: _tensors_inside(call(then_branch, outer, 0), depth),
        lambda: _tensors_inside(call(else_branch, outer, 1), depth),
    )


@container_operator
def Loop(*inputs: Any, body: Graph, captured: int) -> list[Value]:
    own, outer = inputs[: len(inputs) - captured], inputs[len(inputs) - captured :]
    limit, condition, *carried = (*own, None, None)[: max(len(own), 2)]
    if limit is None and condition is None:
        raise ModelError("with neither a trip count nor a condition, it would never end")
    always, context, depth = p.constant(True), current().context, current().depth
    running = always if condition is None else p.reshape(condition, ())
    limit = None if limit is None else p.maximum(p.reshape(limit, ()), 0)

    def step(i: Value, *values: Value) -> list[Value]:
        again, *results = call(body, [i, always, *values, *outer])
        return _tensors_inside([always if condition is None else again, *results], depth)

    names, guards = context.names, dict(context.guards)
    if all(value.type.ranked for value in carried):
        try:
            return _compiled_loop(step, running, limit, carried, stacks=len(body.outputs) > len(carried) + 1)
        except p.NeedsCut:
            context.names, context.guards = names, guards
    return _unrolled_loop(step, running, limit, carried, len(body.outputs) - 1)


def _compiled_loop(step: Step, running: Value, limit: Value | None, carried: list[Value], stacks: bool) -> list[Value]:
    if not stacks:
        return p.loop_while(running, step, carried, limit)

    def counted(i: Value, *values: Value) -> list[Value]:
        again, *results = step(i, *values)
        if again.data is None or not again.data.all():
            raise _MayStop
        return results

    def counting(i: Value, _: Value, *values: Value) -> list[Value]:
        again, *results = step(i, *values)
        return [again, i + 1, *results[: len(carried)]]

    if limit is not None and (limit.data is None or limit.data < END):
        try:
            p.repeat(0, counted, carried)  # only traced, to learn whether the body can end the loop
            return p.repeat(p.size_from(p.where(running, limit, 0)), counted, carried)
        except _MayStop:
            pass
    # Stacks need their length first, so the loop runs once to find it.
    trips = p.loop_while(running, counting, [p.constant(0, np.int64), *carried], limit)[0]
    return p.repeat(p.size_from(trips), lambda *values: step(*values)[1:], carried)


def _unrolled_loop(step: Step, running: Value, limit: Value | None, carried: list[Value], outputs: int) -> list[Value]:
    """For sequences, and for tensors that change shape: the model is specialised on the number of trips."""
    rows: list[list[Value]] = []
    for i in count() if limit is None else range(int(p.static(limit))):
        if not p.static(running):
            break
        running, *results = step(p.constant(i, np.int64), *carried)
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    if not rows and outputs > len(carried):
        rows = [step(p.constant(0, np.int64), *carried)[1 + len(carried) :]]
        return carried + [value[None][:0] for value in rows[0]]
    return carried + [shapes.stack(column) for column in zip(*rows)]


@exact_operator
def Scan(*inputs: Any, body: Graph, num_scan_inputs: int, captured: int, opset: int, **layout: Any) -> list[Value]:
    own, outer = inputs[: len(inputs) - captured], inputs[len(inputs) - captured :]
    if opset >= 9:
        return _scan(body, own, outer, num_scan_inputs, **layout)
    # Opset 8 gives every input and output a batch axis.
    lengths, *own = own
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
    results = p.repeat(
        _common_length(series),
        lambda i, *state: call(body, [*state, *[p.take(x, i) for x in series], *outer]),
        own[:states],
    )
    made = layouts(results[states:], scan_output_axes, scan_output_directions)
    return results[:states] + [shapes.moveaxis(x[::step], 0, axis) for x, axis, step in made]


def _common_length(values: Sequence[Value]) -> Dim:
    for value in values:
        assume_equal(value.shape[0], values[0].shape[0], f"{value.type} and {values[0].type} differ in length")
    return values[0].shape[0]

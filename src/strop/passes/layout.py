"""Sink transposes and reshapes towards the outputs, where they meet their inverses and cancel.

A channels-first model, whose convolutions come wrapped in transposes, so runs channels-last throughout, and no
reshape parts a layer from its elementwise tail. With T the move to channels last, T' its inverse, and a bias b:

    as read                  conv(T(relu(T'(conv(T(x))) + b)))
    past the addition        conv(T(relu(T'(conv(T(x)) + T(b)))))       T(b) is a constant, and folds
    past the activation      conv(T(T'(relu(conv(T(x)) + T(b)))))
    T and T' cancel          conv(relu(conv(T(x)) + T(b)))

Slices, pads and reductions are passed in the same way, with their axes renumbered.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.ir import Dim, Graph, Node, Shape, TensorType, Value
from strop.ir.dims import estimate
from strop.ir.reshapes import axis_groups
from strop.operators import primitives as p
from strop.operators.registry import apply, record
from strop.passes.rewrite import is_elementwise, made_by, rewrite

PER_AXIS = ("starts", "sizes", "steps", "pads", "shape")  # attributes that have an entry for each axis
ALIASES = ("reshape", "transpose", "slice", "broadcast_to")
REPEATS = 64  # of a constant for each channel, where a reshape cuts wider pixels into narrower ones
DEEPEST = 6  # moves that one node passes; more than that are not about to cancel


def sink_layout(graph: Graph, keeps_marks: bool = False, elementwise: Container[str] = ()) -> Graph:
    """Move transposes and reshapes towards the outputs, where they cancel.

    Only writers need `annotate`'s marks. With them, the format's own operators that are named `elementwise` are passed.
    """
    return rewrite(graph, lambda _: partial(_rule_with_marks, elementwise) if keeps_marks else _rule)


def _rule_with_marks(elementwise: Container[str], node: Node, inputs: list[Value]) -> Value | None:
    if node.op in elementwise and not any(x.quantization and not x.quantization.per_tensor for x in node.inputs):
        return _elementwise(node, inputs, node.output.shape)
    if node.op != "annotate":
        return _rule(node, inputs)
    mark = node.output.quantization
    return _elementwise(node, inputs, node.output.shape) if mark and mark.per_tensor else None


def _rule(node: Node, inputs: list[Value]) -> Value | None:
    if node.op == "annotate":
        return inputs[0]
    if node.op == "transpose":
        return _transpose(inputs[0], node.attrs["order"])
    if node.op == "reshape":
        return _reshape_under_transpose(inputs[0], node.attrs["shape"])
    if is_elementwise(node):
        return None if _stays(node, inputs) else _elementwise(node, inputs, node.output.shape)
    if node.op in ("slice", "pad", "broadcast_to", "reduce", "concat", "gather") and inputs[0].rank == node.output.rank:
        return _by_axis(node, inputs)
    return None


def _stays(node: Node, inputs: list[Value]) -> bool:
    """A quick test that an elementwise node has no move to pass, no mark to lose, and nothing to fold."""
    if node.output.quantization or all(x.data is not None or x.op == "dims" for x in inputs):
        return False
    return not any(x.op in ("transpose", "reshape") for x in inputs)


def _reshape(x: Value, shape: Sequence[Dim]) -> Value:
    earlier = made_by(x, "reshape")
    return p.reshape(earlier.inputs[0] if earlier else x, shape)


def _transpose(x: Value, order: Sequence[int]) -> Value:
    if earlier := made_by(x, "transpose"):
        return _transpose(earlier.inputs[0], [earlier.attrs["order"][axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return _reshape(x, [x.shape[axis] for axis in order]) if moved == sorted(moved) else p.transpose(x, order)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _is_computed(x: Value) -> bool:
    """Whether a kernel makes `x`. A view of an input is better read in place."""
    while alias := made_by(x, *ALIASES):
        x = alias.inputs[0]
    return x.producer is not None


def _sinkable(candidates: Sequence[Value], op: str) -> Node | None:
    return next((x.producer for x in candidates if x.op == op and _is_computed(x)), None)


def _aligned(x: Value, rank: int) -> Value:
    return _reshape_under_transpose(x, (1,) * (rank - x.rank) + x.shape)


# f(transpose(x), y) -> transpose(f(x, untranspose(y))), and likewise for a reshape
def _elementwise(node: Node, inputs: list[Value], shape: Shape, lead: int | None = None, depth: int = 0) -> Value:
    """The node below its operands' moves. Once one operand leads, only its own sink: the others' would undo them."""
    whole = [x for i, x in enumerate(inputs) if x.shape == shape and lead in (None, i) and depth < DEEPEST]
    if moved := _sinkable(whole, "transpose"):
        back, lead = _inverse(moved.attrs["order"]), inputs.index(moved.output)
        operands = [x if x.rank == 0 else _transpose(_aligned(x, len(shape)), back) for x in inputs]
        return _transpose(_elementwise(node, operands, moved.inputs[0].shape, lead, depth + 1), moved.attrs["order"])
    if moved := _sinkable(whole, "reshape"):
        before, lead = moved.inputs[0].shape, inputs.index(moved.output)
        moved_back: list[Any] = [before_reshape(x, before, shape) for x in inputs]
        if all(x is not None for x in moved_back):
            return _reshape(_elementwise(node, moved_back, before, lead, depth + 1), shape)
    if is_elementwise(node) or node.op == "annotate":
        return apply(node.op, *inputs, **node.attrs)
    return record(node.op, inputs, [TensorType(node.output.dtype, shape, node.output.quantization)], node.attrs)[0]


def before_reshape(x: Value, before: Shape, after: Shape) -> Value | None:
    """An operand that broadcasts against `after`, made to broadcast against `before`. A small constant may repeat."""
    if x.shape == after or x.size == 1:
        return _reshape(x, before if x.shape == after else ())
    own = (1,) * (len(after) - x.rank) + x.shape
    if not (groups := axis_groups(before, after)):
        return None
    if x.data is not None and x.size == own[-1] != 0 and before[-1] % own[-1] == 0 and before[-1] != own[-1]:
        repeats = before[-1] // own[-1]
        return p.constant(np.tile(x.data.ravel(), repeats)) if isinstance(repeats, int) and repeats <= REPEATS else None
    spanned = [(olds, news) for olds, news in groups if any(own[axis] != 1 for axis in news)]
    if any(own[axis] != after[axis] for _, news in spanned for axis in news):
        return None
    return _reshape(x, [dim if any(axis in olds for olds, _ in spanned) else 1 for axis, dim in enumerate(before)])


# reshape(transpose(x)) -> transpose(reshape(x)), if the axes that merge were neighbours in x
def _reshape_under_transpose(x: Value, shape: Shape) -> Value:
    """`x` reshaped, below its transpose. If a copy is due anyway, a channels-first image is made channels-last."""
    moved = _sinkable([x], "transpose") if x.shape != shape else None
    groups = moved and axis_groups(x.shape, shape)
    if not moved or not groups:
        return _reshape(x, shape)
    base, order = moved.inputs[0], moved.attrs["order"]
    places = {axis: i for i, axis in enumerate(axis for axis, dim in enumerate(base.shape) if dim != 1)}
    runs = [[places[order[axis]] for axis in olds] for olds, _ in groups]
    place_of_new = {axis: min(run) for run, (_, news) in zip(runs, groups) for axis in news}
    for axis in range(len(shape)):  # a new axis of length 1 follows the one before it
        place_of_new.setdefault(axis, place_of_new.get(axis - 1, -1))
    stored = sorted(range(len(shape)), key=lambda axis: (place_of_new[axis], axis))
    if any(run != list(range(run[0], run[0] + len(run))) for run in runs):
        if stored != [0, 2, 3, 1]:
            return _reshape(x, shape)
        long = list(places)
        base = _transpose(
            base, [*sorted(set(order) - set(long)), *[long[i] for run in sorted(runs, key=min) for i in run]]
        )
    return _transpose(_reshape(base, [shape[axis] for axis in stored]), _inverse(stored))


# slice(transpose(x)) -> transpose(slice(x)), and so on, with the attributes renumbered
def _by_axis(node: Node, inputs: list[Value]) -> Value | None:
    tensors = inputs if node.op == "concat" else inputs[:1]
    moved = _sinkable([max(tensors, key=lambda x: (x.op == "transpose", estimate(x.size)))], "transpose")
    if not moved:
        return None
    order = moved.attrs["order"]
    back = _inverse(order)
    attrs = {
        name: tuple(attr[axis] for axis in back) if name in PER_AXIS else attr for name, attr in node.attrs.items()
    }
    if "axis" in attrs:
        attrs["axis"] = order[attrs["axis"]]
    if "axes" in attrs:
        attrs["axes"] = tuple(sorted(order[axis] for axis in attrs["axes"]))
    operands = [_transpose(x, back) for x in tensors] + inputs[len(tensors) :]
    return _transpose(apply(node.op, *operands, **attrs), order)

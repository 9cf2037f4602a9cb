"""Which rows of its operands a node reads for some rows of its result.

A "row" is a position along a logical axis, such as a sequence's tokens, which reshapes and transposes may move, merge
or spread over several axes. With 3 sequences of 10 tokens:

    shape             the tokens of a sequence     all 30 tokens
    [3, 10, 64]       Rows((1,))                   Rows((0, 1))
    [30, 64]          Rows((0,), outer=3)          Rows((0,))
    [3, 4, 10, 16]    Rows((2,))                   Rows((0, 2))

When `count` rows are selected, the last of the axes gets the size `outer * count`, and the others 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import mul

from strop.ir import Dim, Node, Shape, Value
from strop.ir.dims import exact_quotient, product
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.rewrite import is_elementwise


@dataclass(frozen=True)
class Rows:
    """`axes` has none of size 1, and the most significant first. With `spread`, the value must first be broadcast to
    that shape, because it lacks some of the axes."""

    axes: tuple[int, ...]
    outer: Dim = 1
    spread: Shape | None = None

    @staticmethod
    def along(shape: Shape, *axes: int) -> Rows:
        return Rows(tuple(axis for axis in axes if shape[axis] != 1))

    def moved(self, place: Callable[[int], int]) -> Rows:
        return replace(self, axes=tuple(map(place, self.axes)))

    def selected_shape(self, shape: Shape, count: Dim) -> Shape:
        sizes = dict.fromkeys(self.axes, 1) | {self.axes[-1]: self.outer * count}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

    def select(self, x: Value, pick: Callable[[Value, int], Value]) -> Value:
        """`pick` takes the rows from a value that has them along the given axis."""
        x = x if self.spread is None else p.broadcast_to(x, self.spread)
        together = p.transpose(x, self._order(x.rank))
        first, last = min(self.axes), min(self.axes) + len(self.axes)
        length = product(x.shape[axis] for axis in self.axes) // self.outer
        outer = () if self.outer == 1 else (self.outer,)
        flat = p.reshape(together, (*together.shape[:first], *outer, length, *together.shape[last:]))
        picked = pick(flat, first + len(outer))
        return self._apart(picked, self.selected_shape(x.shape, picked.shape[first + len(outer)]))

    def _order(self, rank: int) -> list[int]:
        """A transposition that brings the axes together."""
        others = [axis for axis in range(rank) if axis not in self.axes]
        return [*others[: min(self.axes)], *self.axes, *others[min(self.axes) :]]

    def _apart(self, x: Value, shape: Shape) -> Value:
        order = self._order(len(shape))
        return p.transpose(p.reshape(x, [shape[axis] for axis in order]), [*map(order.index, range(len(shape)))])

    def restore(self, selected: Value, shape: Shape, place: Callable[[Value, int], Value]) -> Value:
        """The way back from `select`, where `outer` is 1. `place` gives all the rows from the selected ones."""
        together, first = p.transpose(selected, self._order(len(shape))), min(self.axes)
        flat = p.reshape(together, together.shape[:first] + together.shape[first + len(self.axes) - 1 :])
        return self._apart(place(flat, first), shape)


Reads = Sequence[Rows | None]  # for each operand; `None` if all rows read the whole of it


def rows_read(node: Node, rows: Rows) -> Reads | None:
    """`None` unless each of these rows of the result depends only on the same row of the operands."""
    if len(node.outputs) != 1 or ((scales := node.output.quantization) and not scales.per_tensor):
        return None
    shape, attrs, inputs = node.output.shape, node.attrs, node.inputs
    if is_elementwise(node) or node.op in ("annotate", "broadcast_to"):
        return [_broadcast(x.shape, shape, rows) for x in inputs]
    match node.op:
        case "transpose":
            return [rows.moved(attrs["order"].__getitem__)]
        case "reshape":
            before = _before_reshape(inputs[0].shape, shape, rows)
            return [before] if before else None
        case "contract":
            return _contraction(node, rows)
        case "gather":
            return _gather(node, rows)
    worked = _worked_axes(node)
    if worked is None or not set(worked).isdisjoint(rows.axes):
        return None
    return [rows if x.rank else None for x in inputs]


def on_selected(node: Node, inputs: Sequence[Value], shape: Shape) -> Value:
    """The node again, on some rows of its operands. `shape` is that of its result then."""
    match node.op:
        case "reshape":
            return p.reshape(inputs[0], shape)
        case "broadcast_to":
            return p.broadcast_to(inputs[0], shape)
        case "slice":
            return p.take_slice(inputs[0], node.attrs["starts"], shape, node.attrs["steps"])
    return apply(node.op, *inputs, **node.attrs)


def _worked_axes(node: Node) -> Sequence[int] | None:
    """The axes that a node works along, if it treats all others alike."""
    attrs = node.attrs
    match node.op:
        case "reduce":
            return attrs["axes"]
        case "concat" | "scan":
            return [attrs["axis"]]
        case "sort" | "dequantize":
            return [node.output.rank - 1]
        case "pad":
            return [axis for axis, pads in enumerate(attrs["pads"]) if tuple(pads) != (0, 0)]
        case "slice":
            cuts = zip(attrs["starts"], attrs["sizes"], attrs["steps"], node.inputs[0].shape)
            return [
                axis for axis, (start, size, step, whole) in enumerate(cuts) if (start, size, step) != (0, whole, 1)
            ]
    return None


def _broadcast(own: Shape, shape: Shape, rows: Rows) -> Rows | None:
    """The rows of an operand that broadcasts against `shape`."""
    lacking = len(shape) - len(own)
    ranked = (*[1] * lacking, *own)
    if all(ranked[axis] == 1 for axis in rows.axes):
        return None
    if all(ranked[axis] == shape[axis] for axis in rows.axes):
        return rows.moved(lambda axis: axis - lacking)
    return replace(rows, spread=tuple(shape[axis] if axis in rows.axes else size for axis, size in enumerate(ranked)))


def _contraction(node: Node, rows: Rows) -> Reads | None:
    (x, weights), shape = node.inputs, node.output.shape
    if min(x.rank, weights.rank) < 2 or len(shape) - 1 in rows.axes:
        return None
    of_weights = _broadcast((*weights.shape[:-2], 1, 1), shape, rows)
    if of_weights and (of_weights.spread or len(shape) - 2 in rows.axes):
        return None
    return [_broadcast(x.shape, shape, rows), of_weights]


def _gather(node: Node, rows: Rows) -> Reads | None:
    first, count = node.attrs["axis"], node.inputs[1].rank
    among_indices = [first <= axis < first + count for axis in rows.axes]
    if all(among_indices):
        return [None, rows.moved(lambda axis: axis - first)]
    if any(among_indices):
        return None
    return [rows.moved(lambda axis: axis if axis < first else axis - count + 1), None]


def _before_reshape(old: Shape, new: Shape, rows: Rows) -> Rows | None:
    if all(a < b and product(new[a + 1 : b]) == 1 for a, b in pairwise(rows.axes)):
        return _between(old, product(new[: rows.axes[0]]) * rows.outer, product(new[: rows.axes[-1] + 1]))
    axes: list[int] = []
    for axis in rows.axes:
        if not (part := _between(old, product(new[:axis]), product(new[: axis + 1]))) or part.outer != 1:
            return None
        axes += part.axes
    return Rows(tuple(axes))


def _between(shape: Shape, before: Dim, through: Dim) -> Rows | None:
    """The rows that follow so many elements' worth of axes, and with them make up `through`."""
    sizes: list[Dim] = list(accumulate(shape, mul, initial=1))
    if through not in sizes or (end := sizes.index(through)) == 0:
        return None
    if before in sizes[:end]:
        return Rows.along(shape, *range(sizes.index(before), end))
    outer = exact_quotient(before, sizes[end - 1])
    return None if outer is None else Rows((end - 1,), outer)

"""Find attention among primitives, however a file spells it.

    queries @ keys -> scales, a soft cap, masks, biases -> softmax -> NaN to 0 -> @ values

Reshapes may come between any two of these. Keys and values that were repeated for groups of heads are found unrepeated.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from strop.ir import Dim, Node, Shape, Value
from strop.ir.dims import exact_quotient, product
from strop.operators import primitives as p
from strop.passes.attention_masks import Masks, number_in
from strop.passes.layout import before_reshape
from strop.passes.rewrite import made_by


@dataclass
class Attention:
    """One attention, as matched in a graph.

    Operands are [..., heads, positions, depth]. A score is `product * scale` or `cap * tanh(product * scale)`.
    """

    queries: Value
    keys: Value
    values: Value
    masks: Masks
    scale: float
    cap: float
    zeroes_nan: bool


def attention_ending_in(
    node: Node, inputs: list[Value], users: dict[Value, list[Node]], outputs: Sequence[Value]
) -> Attention | None:
    """The attention whose product with the values is `node`. Its operands are found from `inputs`, the rebuilt ones."""
    if node.op != "contract" or node.output.dtype != np.float32 or not (old := _Path.to(node.inputs[0])):
        return None
    inside = {node, *old.nodes}
    if any(each.output in outputs or not inside.issuperset(users[each.output]) for each in old.nodes):
        return None  # the scores are wanted for something else
    path = _Path.to(inputs[0])
    return _attention(path, inputs[1]) if path else None


@dataclass
class _Path:
    """The nodes from a product of queries and keys to the weights. `changes` are those before the softmax, in order."""

    nodes: list[Node] = field(default_factory=list)
    changes: list[tuple[Node, int]] = field(default_factory=list)  # with the place of the scores among its operands
    zeroes_nan: bool = False

    @classmethod
    def to(cls, weights: Value) -> _Path | None:
        path = cls()
        scores = path.before_softmax(path.before_nan_test(weights))
        while scores is not None and scores.producer and scores.dtype == np.float32:
            scores = path.unshaped(scores)
            if path.take(scores, "contract"):
                return path
            if not (node := path.take(scores, "add", "mul", "div", "where", "tanh")):
                break
            if (place := _place_of_scores(node)) is None:
                break
            path.changes.insert(0, (node, place))
            scores = node.inputs[place]
        return None

    @property
    def reshapes(self) -> bool:
        return any(node.op == "reshape" for node in self.nodes)

    def take(self, x: Value, *ops: str) -> Node | None:
        if node := made_by(x, *ops):
            self.nodes.append(node)
        return node

    def unshaped(self, x: Value) -> Value:
        while x.producer and x.op == "reshape" and x.producer.inputs[0].shape[-1:] == x.shape[-1:]:
            self.nodes.append(x.producer)
            x = x.producer.inputs[0]
        return x

    def before_nan_test(self, weights: Value) -> Value:
        weights = self.unshaped(weights)
        if (choice := self.take(weights, "where")) and (test := self.take(choice.inputs[0], "not_equal")):
            self.zeroes_nan = test.inputs == [choice.inputs[2]] * 2 and number_in(choice.inputs[1]) == 0
            return self.unshaped(choice.inputs[2]) if self.zeroes_nan else weights
        return weights

    def before_softmax(self, weights: Value) -> Value | None:
        if not (share := self.take(weights, "mul", "div")):
            return None
        powers, total = share.inputs
        if share.op == "mul":
            if not (inverse := self.take(total, "div")) or number_in(inverse.inputs[0]) != 1:
                return None
            total = inverse.inputs[1]
        if not (exp := self.take(powers, "exp")) or not (shift := self.take(exp.inputs[0], "sub")):
            return None
        scores, peak = shift.inputs
        return scores if self.reduces(total, "sum", powers) and self.reduces(peak, "max", scores) else None

    def reduces(self, result: Value, kind: str, x: Value) -> bool:
        self.take(result, "reduce")
        return reduces_last_axis(result, kind, x)


def reduces_last_axis(result: Value, kind: str, x: Value) -> bool:
    """Whether `result` is the "sum" or the "max" of each row of `x`."""
    node = made_by(result, "reduce")
    return bool(node and node.inputs == [x] and (node.attrs["kind"], node.attrs["axes"]) == (kind, (x.rank - 1,)))


def _spans(shape: Shape, whole: Shape) -> bool:
    """Whether `shape` need not be broadcast to `whole`. Sizes that are equal may have different names."""
    return [dim == 1 for dim in shape] == [dim == 1 for dim in whole]


def _place_of_scores(node: Node) -> int | None:
    """The operand that is as large as the result, and the fewest elementwise steps from a product."""
    level = [(i, x) for i, x in enumerate(node.inputs) if _spans(x.shape, node.output.shape)]
    for _ in range(8):
        if found := [i for i, x in level if x.op == "contract"]:
            return found[0]
        steps = [(i, made_by(x, "add", "mul", "div", "where", "tanh", "reshape")) for i, x in level]
        level = [
            (i, x)
            for i, step in steps
            if step
            for x in step.inputs
            if step.op == "reshape" or _spans(x.shape, step.output.shape)
        ]
    return None


def _attention(path: _Path, values: Value) -> Attention | None:
    """The attention that a matched path spells. The scores take the longest shape that any bias meets them in."""
    first, last = path.nodes[-1].output.shape, path.nodes[0].output.shape
    shapes = [node.output.shape for node, _ in path.changes if node.op in ("add", "where")]
    shape = max([*shapes[::-1], first], key=len) if path.reshapes else first
    (queries, scale), (keys, other) = map(_unscaled, path.nodes[-1].inputs)
    if not _spans(queries.shape[:-1], first[:-1]) or not (scoring := _scoring(path, shape, scale * other)):
        return None
    keys, shape = p.transpose(keys, (*range(keys.rank - 2), -1, -2)), scoring[0].shape
    shared = [_by_head(x, rows, shape, path.reshapes) for x, rows in ((keys, first), (values, last))]
    if shared[0] is None or shared[1] is None or shared[0].shape[-3] != shared[1].shape[-3]:
        return None
    queries = p.reshape(queries, (*shape[:-1], queries.shape[-1])) if path.reshapes else _with_heads(queries, first)
    return Attention(queries, shared[0], shared[1], *scoring, path.zeroes_nan)


def _with_heads(x: Value, scores: Shape) -> Value:
    """`x` with an axis of one head, if the scores are of so low a rank that they have none."""
    return x[..., None, :, :] if len(scores) < 4 and x.rank >= min(len(scores), 3) else x


def _factor(node: Node, place: int) -> float | None:
    """The moderate number by which the node multiplies that operand, if that is what it does."""
    number = number_in(node.inputs[1 - place]) if node.op == "mul" or (node.op == "div" and place == 0) else None
    if number is None or not 1e-6 < abs(number) < 1e6:
        return None
    return number if node.op == "mul" else 1 / number


def _unscaled(x: Value) -> tuple[Value, float]:
    if (node := made_by(x, "mul", "div")) and node.inputs[0].shape == x.shape and (factor := _factor(node, 0)):
        return node.inputs[0], factor
    return x, 1.0


def _scoring(path: _Path, shape: Shape, scale: float) -> tuple[Masks, float, float] | None:
    masks, cap = Masks((*shape[:-2], 1, *shape[-2:]) if len(shape) < 4 else shape), 0.0
    for node, place in path.changes:
        if node.op in ("add", "where"):
            old = node.output.shape if path.reshapes else shape
            others = [_for_shape(x, old, shape) for i, x in enumerate(node.inputs) if i != place]
            operands = [_with_heads(x, shape) for x in others if x is not None]
            if None in others or not (
                masks.add(operands[0]) if node.op == "add" else masks.fill(operands[0], operands[1], place == 1)
            ):
                return None
        elif not masks.is_empty or (node.op == "tanh" and cap):
            return None
        elif node.op == "tanh":
            cap = 1.0
        elif factor := _factor(node, place):
            scale, cap = (scale, cap * factor) if cap else (scale * factor, cap)
        else:
            return None
    return masks, scale, cap


def _for_shape(x: Value, old: Shape, new: Shape) -> Value | None:
    """An operand that broadcasts against `old`, made to broadcast against `new`."""
    return x if old == new or x.rank == 0 else before_reshape(x, new, old)


def _by_head(x: Value, rows: Shape, shape: Shape, reshapes: bool) -> Value | None:
    """Keys or values, whose batch broadcasts against that of `rows`, as [..., shared heads, positions, depth]."""
    if x.rank > len(rows):  # they would broadcast the result beyond the scores
        return None
    batch = [*[1] * (len(rows) - x.rank), *x.shape[:-2]]
    while batch and batch[-1] == 1:  # these serve several heads
        batch.pop()
    if not _spans(tuple(batch), rows[: len(batch)]):
        return None
    once = _unrepeated(x) if len(rows) > 3 or reshapes else x
    outer = (
        x.shape[:-3] if x.rank == len(shape) == len(rows) and not reshapes and len(batch) >= x.rank - 3 else shape[:-3]
    )
    heads = exact_quotient(product(once.shape[:-2]), product(outer))
    if not isinstance(heads, int) or not isinstance(shape[-3], int) or heads == 0 or shape[-3] % heads:
        return None
    return p.reshape(once, (*outer, heads, *x.shape[-2:]))


def _unrepeated(x: Value) -> Value:
    """The matrices of `x`, if each of them only comes several times in a row."""
    source, matrix = x, x.shape[-2:]
    order = list(range(x.rank))
    while (node := made_by(source, "transpose")) and node.inputs[0].rank == x.rank:
        order, source = [node.attrs["order"][axis] for axis in order], node.inputs[0]
    if order != sorted(order):
        return x
    while (node := made_by(source, "reshape")) and node.inputs[0].shape[-2:] == matrix:
        source = node.inputs[0]
    if not (node := made_by(source, "broadcast_to")) or source.rank < 3:
        return x
    once: list[Dim] = [*source.shape[:-3], 1, *matrix]
    return node.inputs[0] if list(node.inputs[0].shape) == once else x

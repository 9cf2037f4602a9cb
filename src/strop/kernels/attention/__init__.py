"""Scaled dot-product attention in one kernel, which reads keys and values where they lie.

Keys are taken a block at a time, and a running maximum and sum rescale what the earlier blocks gave, so the scores
never reach memory. For one query, with blocks of two keys:

    block  scores  values  peak  factor      total                    weighted sum
    1      1  3    a  b    3                 t = exp(1 - 3) + 1       s = exp(1 - 3) a + b
    2      5  2    c  d    5     exp(3 - 5)  factor t + 1 + exp(-3)   factor s + c + exp(-3) d

The result is the last weighted sum over the last total, which is `softmax([1, 3, 5, 2]) @ [a, b, c, d]`.

`many` puts queries in the lanes of its vectors, and `few` the depth; one call may use both.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.ir import Node, Shape, TensorType
from strop.ir.dims import product
from strop.kernels.attention import few, many
from strop.kernels.attention.int16 import Int16Tile
from strop.kernels.attention.softmax import BIAS, F32, KEYS, QUERIES, VALUES, Axes, Scoring
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.step import Step
from strop.kernels.views import broadcast_strides
from strop.simd.target import Target

DEEPEST = 256  # features of a head; a block of queries and of results lies on the stack
INT16_SHARE = 0.6  # of the cycles in float32, that the same attention takes on int16


def score_cycles(depth: int, features: int, lanes: int) -> float:
    """The cycles for one query and one key: two dot products, and an exponential."""
    return (depth + features + 20) / 2 / lanes


@dataclass(frozen=True)
class Attention(Kernel):
    """Operands, of which each key and value head serves a group of neighbouring query heads:

        queries [..., heads, queries, depth]    keys [..., shared heads, keys, depth]    values, like the keys
        bias [..., heads or 1, queries or 1, keys], if `scoring` has one
        bool [..., shared heads, 1, 1], if it is `gated`: the results of heads that are false are left unwritten
        int32 first and end [..., 1, queries or 1, 1], if it is `ranged`: the keys outside them are not read

    The result is [..., queries, heads, depth of the values].
    """

    scoring: Scoring
    rows: int  # queries in a tile
    depth: int
    gated: bool = False

    fixed_axes = 3
    takes_tail = False

    def result_type(self, queries: TensorType, keys: TensorType, values: TensorType, *_: TensorType) -> TensorType:
        *batch, heads, count, _depth = queries.shape
        return TensorType(F32, (*batch, count, heads, values.shape[-1]))

    def reference(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        keys, values = (np.repeat(x, queries.shape[-3] // x.shape[-3], -3).astype(float) for x in (keys, values))
        weights = self.scoring.reference(queries @ keys.swapaxes(-1, -2), *rest)
        if self.scoring.ranged:
            places = np.arange(keys.shape[-2])[:, None]
            values = np.where(
                (places >= rest[-2].min(-2, keepdims=True)) & (places < rest[-1].max(-2, keepdims=True)), values, 0
            )
        return (weights @ values).swapaxes(-2, -3)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        """The space is (..., shared head, head in its group, query, feature of a value), and inside (key, depth)."""
        queries, keys, values = node.inputs[:3]
        *batch, heads, count, _ = queries.shape
        group, pack = int(heads) // int(keys.shape[-3]), F32.itemsize // queries.dtype.itemsize
        step.start(self, (*batch, keys.shape[-3], group, count, values.shape[-1]), (keys.shape[-2], self.depth))
        strides: Shape
        for view_number, value in enumerate(node.inputs, QUERIES):
            view = step.dense(value, value.rank - 1)
            *outer, head, row, _ = broadcast_strides(view.strides, value.shape, queries.rank)
            if view_number == QUERIES:
                strides = (head * group, head, row, 0, 0, 1)
            elif view_number == KEYS:
                strides = (head, 0, 0, 0, row, 1)
            elif view_number == VALUES:
                strides = (head, 0, 0, 1, row // pack, 0)
            elif self.gated and view_number == self._gate_view:
                strides = (head, 0, 0, 0, 0, 0)
            else:  # the bias has a number for each key, and the ranges have one for all
                strides = (head * group, head, row, 0, 1 if self.scoring.biased and view_number == BIAS else 0, 0)
            step.add(view, (*outer, *strides))

        def arrange(strides: Shape) -> Shape:
            *outer, row, head, feature = strides
            return (*outer, head * group, head, row, feature)

        return arrange

    @property
    def _gate_view(self) -> int:
        return BIAS + 1 if self.scoring.biased else BIAS

    def generate(self, at: Cursor) -> None:
        for head in at.nest(range(Axes.of(at.step).group)):
            with at.fn.when(head.places[self._gate_view].load() if self.gated else True):
                self.attend(head)

    def attend(self, head: Cursor) -> None:
        """All the queries that share one head of keys and values."""
        done = many.attend(head, self.scoring, many.Tile, head.fn.target.lanes(F32) // 2)
        few.attend(head, self.scoring, done)

    def granule(self, step: Step, axis: int) -> int:
        """A decoder's step has one query, so threads share heads if there are any to share."""
        axes = Axes.of(step)
        if axis == axes.query:
            return 1 if step.estimate(product(step.space[:axis])) == 1 else self.rows
        return int(step.space[axis]) if axis == axes.feature else 1

    def cycles(self, step: Step, target: Target) -> float:
        keys, depth = step.inner
        scores = step.estimate(product(step.space[:-1]) * keys)
        return scores * score_cycles(int(depth), int(step.space[-1]), target.lanes(F32))

    def describe(self, step: Step, target: Target) -> str:
        return f"{step.views[1].dtype.name}_attention_{self.rows}x{self.depth}"


@dataclass(frozen=True)
class Int16Attention(Attention):
    """Attention on queries, keys and values as the module `int16` describes them. Results are in the values' steps."""

    def reference(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        """The result, but for the rounding of the weights."""
        start = self.depth // 2 + 1
        queries, keys = (x[..., : self.depth] * x.view(F32)[..., start : start + 1] for x in (queries, keys))
        pairs = np.stack([values.astype(np.int16), values >> 16], -2)
        values = pairs.reshape(*values.shape[:-2], -1, values.shape[-1])[..., : keys.shape[-2], :]
        return super().reference(queries, keys, values, *rest)

    def attend(self, head: Cursor) -> None:
        many.attend(head, self.scoring, Int16Tile, 1)

    def cycles(self, step: Step, target: Target) -> float:
        return INT16_SHARE * super().cycles(step, target)

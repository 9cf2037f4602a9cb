"""Attention over sequences that lie end to end, with no padding between them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from strop.ir import Node, Shape, symbol
from strop.ir.names import LocalName
from strop.kernels.attention import Attention
from strop.kernels.attention.softmax import BIAS, F32, Axes
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Strides
from strop.kernels.step import Step
from strop.simd.target import Target

SEGMENTS = BIAS + 1  # the view
LENGTH = LocalName("#length")


@dataclass(frozen=True)
class PackedAttention(Attention):
    """Queries, keys, values and the result have a batch of 1, and all the sequences' tokens along one axis.

    After the bias comes int32 [sequences, 1, 1, 2], with where each sequence starts and its length. The bias and the
    ranges keep their axis of sequences, and count positions from each sequence's start.
    """

    def reference(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        (bias, segments, *ranges), parts = rest, []
        for i, (start, length) in enumerate(segments[:, 0, 0]):
            own = [x[:, :, start : start + length] for x in (queries, keys, values)]
            masks = [x[i : i + 1, :, :length, :length] for x in (bias, *ranges)]
            parts += [super().reference(*own, *masks)] if length else []
        return np.concatenate(parts, 1).astype(F32)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        """The space is that of the padded batch, of which each sequence uses the start."""
        arrange, (queries, keys, values, bias, *_) = super().lay_out(step, node), node.inputs
        sequences, longest, shared = bias.shape[0], bias.shape[-1], keys.shape[1]
        space = (sequences, shared, queries.shape[1] // shared, longest, values.shape[-1])
        step.start(self, space, (longest, self.depth))

        def with_no_batch(strides: Shape) -> Shape:
            return (0, *arrange(strides)[1:])

        return with_no_batch

    def attend(self, head: Cursor) -> None:
        fn, step, axes = head.fn, head.step, Axes.of(head.step)
        start, length = ((head.places[SEGMENTS] + i).load().to(fn.target.index) for i in (0, 1))
        moved = head.at([(axes.query, start), (axes.key, start)])
        fn.sizes[LENGTH], size = length, symbol(LENGTH)
        own = replace(step, space=(*step.space[: axes.query], size, step.space[-1]), inner=(size, self.depth))
        with fn.when(length > 0):
            super().attend(Cursor(fn, own, moved.places[:BIAS] + head.places[BIAS:]))

    def granule(self, step: Step, axis: int) -> int:
        return 1 << 30 if axis == Axes.of(step).query else super().granule(step, axis)

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_packed"

"""The tokens of a batch that are kept, end to end, and the ways between that order and the padded one.

kept      1 1 0 1 | 0 1 0 0
packed    0 1 3 5                  their places in the padded batch
order     0 1 3 0 | 1 0 0 0        each sequence's own, closed up
segments  (0, 3)    (3, 1)         where each sequence starts among them, and how many it has
"""

from __future__ import annotations

import numpy as np

from strop.codegen.select.workload import KEPT_TOKENS
from strop.ir import Value, symbol
from strop.ir.dims import dim_min
from strop.operators import primitives as p
from strop.operators.registry import record
from strop.operators.tensors import indexing, shapes


class Packing:
    """`kept` is bool [sequences, tokens]."""

    def __init__(self, kept: Value) -> None:
        (self.sequences, self.length), self.kept = kept.shape, shapes.ravel(kept)
        self.ranks = p.scan(p.cast(kept, np.int32), "sum", 1)  # how many each sequence keeps, up to each token
        lengths = self.ranks[:, -1:]
        ends = p.scan(lengths, "sum", 0)
        self.segments = p.reshape(p.concat([ends - lengths, lengths], 1), (self.sequences, 1, 1, 2))
        self.slots = shapes.ravel(ends - lengths + self.ranks - 1)
        self.rows = p.iota(self.sequences)[:, None, None, None]
        closed = shapes.ravel(p.where(kept, self.rows[:, 0, 0] * self.length + self.ranks - 1, -1))
        positions = shapes.ravel(p.broadcast_to(p.iota(self.length), kept.shape))
        self.order = p.reshape(p.put(p.full([kept.size], 0, np.int32), closed, positions), kept.shape)
        places = indexing.first_positions(self.kept, kept.size)
        record("measure", [p.maximum(p.cast(ends[-1, 0], np.int64), 1)], [], {"name": KEPT_TOKENS})
        self.count = dim_min(symbol(KEPT_TOKENS), kept.size)
        self.places = shapes.slice_axis(places, 0, 0, self.count)

    def pack(self, x: Value, axis: int) -> Value:
        return p.take(x, self.places, axis)

    def unpack(self, x: Value, axis: int) -> Value:
        """With zeros for the tokens that are not kept."""
        return p.where(shapes.along(self.kept, axis, x.rank), p.take(x, self.slots, axis), p.constant(0, x.dtype))

    def closed_up(self, x: Value, by_key: bool = True) -> Value:
        """[sequences, heads, queries, keys], with the kept queries and keys of each sequence first."""
        count, heads, queries, keys = x.shape
        places = p.iota(heads)[:, None, None] + self.rows * (0 if count == 1 else heads)
        places = places if queries == 1 else places * queries + self.order[:, None, :, None]
        if not by_key:
            return p.take(shapes.ravel(x), places)
        return p.take(shapes.ravel(x), p.cast(places, np.int64) * keys + p.cast(self.order, np.int64)[:, None, None])

    def closed_up_bound(self, bound: Value) -> Value:
        """The first or the end of each query's keys, counted among the kept ones."""
        own = p.minimum(self.closed_up(bound, by_key=False), self.length)
        return p.where(own > 0, p.take(shapes.ravel(self.ranks), self.rows * self.length + own - 1), 0)

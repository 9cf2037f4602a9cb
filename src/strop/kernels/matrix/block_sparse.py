"""The matrix kernel that follows a list, made from its constant weights, of the steps along the depth to take.

Steps whose weights are all zero are left out. For a product that adds a few bytes in 16 bits before it widens them, the
list links only steps whose sum cannot overflow whatever the input, and takes a step twice where once would.
Zero times NaN or infinity is NaN, so a float tile that reads one also takes the other steps, which end its list.

For one block of channels whose five steps of depth hold A, zeros, B, zeros and C, with a group of 4:

    weights  A B C
    list     3 3 | 0 8 16     three entries, and where in the inputs each starts; for floats, 4 and 12 follow

With a linked product, if A and C fit 16 bits together and B is too large even alone, it is cut into B1 + B2:

    weights  A C B1 B2
    list     2 4 | 0 16 8 8   two entries that go as a pair, then two that go alone
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from strop.ir import Node, Value
from strop.kernels.accumulate import SOURCE, WEIGHTS
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Strides
from strop.kernels.long_sums import Blocks
from strop.kernels.matrix.costs import Size
from strop.kernels.matrix.prefetch import Prefetch
from strop.kernels.matrix.tiled import Matrix
from strop.kernels.step import Step
from strop.kernels.views import broadcast_strides
from strop.operators import primitives as p
from strop.simd import Index, Pointer, Var
from strop.simd.products import Product
from strop.simd.target import Target

LISTS = 3  # the view with, for each block and tap, a header and then the offsets of the steps
UNUSUAL = 4  # for floats, the view with a NaN for each pixel that reads what is not finite
HEADER = 2  # the number of linked steps, which come first, and of all steps
ALONE = 0.65  # the cost of a step with no partner, over that of a pair
LIST_CYCLES = 12  # what a list's unknown length costs a tile
ENTRY_COST = 1.05  # of a step whose place comes from a list, over one in a plain loop
ROUNDS = 16  # of looking for partners


@dataclass(frozen=True)
class BlockSparse(Matrix):
    uses_per_step: float = field(default=1.0, compare=False)  # of the product, on average over the lists
    most_blocks = 1  # each has a list of its own
    tables = 2

    def lay_out(self, step: Builder, node: Node) -> Strides:
        arrange = super().lay_out(step, node)
        for unusual in node.inputs[1 + self.tables :]:
            view = step.dense(unusual, unusual.rank)
            strides = arrange(broadcast_strides(view.strides, unusual.shape, node.output.rank))
            step.add(view, (*strides, *[0] * (3 if "size" in node.attrs else 1)))
        return arrange

    def total_cycles(self, target: Target, size: Size) -> float:
        tiles = -(-size.estimate(size.channels) // self.block) * -(-size.planned_pixels // 8)
        return super().total_cycles(target, size) * self.uses_per_step * ENTRY_COST + LIST_CYCLES * tiles * size.taps

    def describe(self, step: Step, target: Target) -> str:
        return f"{super().describe(step, target)}_sparse"

    def sum_depth(self, rows: Sequence[Cursor], totals: list[list[Var]], prefetch: Prefetch, blocks: Blocks) -> None:
        fn, kind, places = rows[0].fn, self.product, rows[0].places
        stride = fn.size(rows[0].stride(SOURCE, len(rows[0].step.extents) - 1)) if kind.depth == 1 else 1

        def sources(first: Index, links: int) -> list[list[Pointer]]:
            listed = places[LISTS] + first + HEADER
            offsets = [(listed + link).load().to(fn.target.index) * stride for link in range(links)]
            return [[row.places[SOURCE] + offset for offset in offsets] for row in rows]

        end: Index = 0
        for run, links in enumerate(dict.fromkeys([kind.links, 1])):
            begin, end = end, (places[LISTS] + run).load().to(fn.target.index)
            for low, high in blocks.runs(end - begin):
                for first in fn.loop(begin + high, begin + low, links):
                    prefetch.advance(links * self.step_weights * 9 // 8)  # lists are stored with room to spare
                    self.accumulate(totals, sources(first, links), [places[WEIGHTS] + first * self.step_weights])
        if kind.total.kind == "f":
            with fn.when(reduce(operator.add, [row.places[UNUSUAL].load() for row in rows]).is_nan(), rarely=True):
                for first in fn.loop(fn.size(rows[0].step.inner[-1]), end):
                    for (source,), sums in zip(sources(first, 1), totals):
                        for total in sums:
                            total.set(total.get() + source.load() * 0)

    def pack(self, weights: Value) -> list[Value]:
        steps = self.steps(weights)
        packed, lists = self.lists(steps.reshape(-1, *steps.shape[-3:]))
        # A view strides by channels, so what belongs to a block must be a multiple of it.
        lists, leading = np.pad(lists, ((0, 0), (0, -lists.shape[1] % self.block))), steps.shape[:-3]
        return [
            p.constant(packed.reshape(*leading, -1, *steps.shape[-2:])),
            p.constant(lists.reshape(*leading, -1, 1, 1)),
        ]

    def unpack(self, depth: int, *tables: np.ndarray) -> np.ndarray:
        packed, lists = tables[0], tables[1][..., 0, 0]
        steps = np.zeros(
            (*packed.shape[:-3], -(-depth // self.group), *packed.shape[-2:]), np.result_type(packed, "i2")
        )
        for owner in np.ndindex(lists.shape[:-1]):
            count = lists[owner][HEADER - 1]
            np.add.at(steps[owner], lists[owner][HEADER : HEADER + count] // self.group, packed[owner][:count])
        return super().unpack(depth, steps)

    def steps(self, weights: Value) -> np.ndarray:
        """Constant weights in the dense kernel's order."""
        return p.static(super().pack(weights)[0])

    def lists(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[lists, depth, block, group] to weights [lists, steps taken, block * group] and the lists."""
        kind, (count, depth) = self.product, steps.shape[:2]
        pieces, origins = _pieces(steps.reshape(count * depth, -1), kind)
        owners = origins // depth
        pairs, alone = _link(pieces, owners, kind.limit) if kind.links > 1 else (origins[:0], np.arange(len(pieces)))
        order = np.concatenate([pairs, alone])
        order = order[np.argsort(owners[order], kind="stable")]
        lengths = np.bincount(owners, minlength=count)
        is_used = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        weights, offsets = np.zeros((*is_used.shape, pieces.shape[1]), kind.b), np.zeros(is_used.shape, np.int32)
        _as_items(weights)[is_used], offsets[is_used] = _as_items(pieces)[order], origins[order] % depth * kind.depth
        if kind.total.kind == "f":
            offsets = np.argsort(~steps.any((2, 3)), 1, kind="stable").astype(np.int32)
        linked = np.bincount(owners[pairs], minlength=count) if kind.links > 1 else lengths
        return weights, np.column_stack([linked, lengths, offsets]).astype(np.int32)

    def list_length(self, lists: np.ndarray) -> float:
        """The mean cost of a list, in whole uses of the product."""
        linked, total = lists[:, :HEADER].mean(0)
        return linked / self.product.links + (total - linked) * ALONE


def _pieces(steps: np.ndarray, kind: Product) -> tuple[np.ndarray, np.ndarray]:
    """The steps that are not zero, as sums of pieces within the product's limit, and the step that each is from."""
    pieces, origins, rest = [steps[:0].astype(kind.b)], [np.arange(0)], np.arange(len(steps))
    while (live := _any_in_rows(steps != 0)).any():
        if not live.all():
            steps, rest = steps.compress(live, 0), rest[live]
        piece = _within(steps, kind.limit) if kind.limit else steps
        pieces.append(piece.astype(kind.b))
        origins.append(rest)
        steps = steps - piece if kind.limit else steps[:0]
    return np.concatenate(pieces), np.concatenate(origins)


def _within(steps: np.ndarray, limit: int) -> np.ndarray:
    """As much of each two neighbouring int16 as a product may take at once. The first has precedence."""
    piece = steps.clip(-limit, limit - 1)
    first = (piece.view("<u4") << 16).view(np.int16)  # in the second's place, with zero in its own
    np.minimum(piece, limit - first.clip(1, limit), out=piece)
    return np.maximum(piece, -limit - first.clip(-limit, 0), out=piece)


def _link(pieces: np.ndarray, owners: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Pieces that go in pairs, each from one list and with sums within the limit, and those that found no partner."""
    loads = _loads(pieces)
    rng, left, pairs = np.random.default_rng(0), np.argsort(owners, kind="stable"), []
    for _ in range(ROUNDS):
        lengths = np.bincount(owners[left])
        rank = np.arange(len(left)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        at = np.flatnonzero((rank[:-1] & 1 == 0) & (rank[1:] > 0))
        at = at[~_any_in_rows(loads.take(left[at], 0) > limit - loads.take(left[at + 1], 0))]
        pairs.append(np.column_stack([left[at], left[at + 1]]))
        left = np.delete(left, [at, at + 1])
        left = left[np.argsort(owners[left] + rng.random(len(left)))]
    linked = np.vstack(pairs)
    return linked[np.argsort(linked[:, 0])].ravel(), np.sort(left)


def _loads(pieces: np.ndarray) -> np.ndarray:
    """For each two neighbouring int8, two bytes: the sum of the positive ones, and the size of the negative ones'."""
    positive = pieces.clip(0, 127)
    above, below = positive.view("<u2"), (positive - pieces).view("<u2")
    return ((above * 0x0101 >> 8) | (below * 0x0101 & 0xFF00)).view(np.uint8)


def _any_in_rows(truths: np.ndarray) -> np.ndarray:
    """`truths.any(1)`, which NumPy is slow at for short rows."""
    words = np.ascontiguousarray(truths).view(f"u{math.gcd(truths.shape[1], 8)}")
    return reduce(operator.or_, words.T) != 0


def _as_items(rows: np.ndarray) -> np.ndarray:
    """A view with one element for each row, which NumPy moves faster."""
    return rows.view(f"V{rows.shape[-1] * rows.itemsize}")[..., 0]

"""Matrix products with weights of 2 to 8 bits, which are unpacked in registers. `block_layout` says how they lie.

The space is (rows..., channels) and the inner axis is the blocks of the depth, each of which has its own scale.

A float product scales the weights and sums as usual. An integer product takes a source that is in blocks too: it sums
each block exactly, starting from minus the zero point times the block's sum, and scales that. An offset adds itself
times the block's real sum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir import Node, TensorType
from strop.ir.dims import product
from strop.kernels.accumulate import SOURCE, WEIGHTS, Tail
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.matrix.block_layout import WORD, BlockLayout
from strop.kernels.matrix.prefetch import AHEAD, LINE
from strop.kernels.matrix.tiled import BYTE_CYCLES
from strop.kernels.step import Step, View
from strop.kernels.tiling import vector_pieces
from strop.operators.numbers.block_quantized import PLANES
from strop.simd import Index, Pointer, Var, Vec, select
from strop.simd.function import floor_div
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32, I32

SOURCE_SCALES, SOURCE_STARTS, SOURCE_SUMS = 3, 4, 5  # the further views of an integer product; the last is for offsets
STEPS = 8  # that are written out in the inner loop
CHAINS = 4  # of float sums, which keep the multipliers as busy as the unpacking lets them be
TWO_23 = 0x4B000000  # the float32 whose lowest bit counts ones


@dataclass(frozen=True)
class BlockMatrix(Kernel):
    """The codes are the product's `a`, and the source its `b`. A tile has at most `rows` rows."""

    product: Product
    lanes: int
    rows: int
    layout: BlockLayout
    fixed_axes = 1
    weights_view = WEIGHTS

    @property
    def width(self) -> int:
        return self.layout.width

    @property
    def is_integer(self) -> bool:
        return self.product.total != F32

    @property
    def lowered_by(self) -> int:
        """What is taken from each code, for a product of signed bytes."""
        return 128 if self.layout.bits == 8 and self.product.a == np.int8 else 0

    def result_type(self, x: TensorType, *_: TensorType, channels: int) -> TensorType:
        return TensorType(F32, (*x.shape[:-1], channels))

    def reference(self, x: np.ndarray, table: np.ndarray, *by_block: np.ndarray, channels: int) -> np.ndarray:
        source = x * by_block[0].repeat(self.layout.block, -1) if self.is_integer else x
        return (source @ self.layout.unpack(table, x.shape[-1] // self.layout.block)[:channels].T).astype(F32)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        x, table, *by_block = node.inputs
        blocks = int(x.shape[-1]) // self.layout.block
        step.start(self, node.output.shape, [blocks])
        source = step.dense(x, x.rank - 1)
        step.add(source, (*source.strides[:-1], 0, self.layout.block))
        words, channel_bytes = step.dense(table), self.layout.panel_bytes(blocks) // self.width
        step.add(
            View(words.buffer, np.dtype(np.uint8), words.offset * WORD, ()), (*[0] * (x.rank - 1), channel_bytes, 0)
        )
        for view in (step.dense(each, each.rank) for each in by_block):
            step.add(view, (*view.strides[:-1], 0, view.strides[-1]))
        return tuple

    def last_run(self, view: int) -> int:
        return self.layout.block if view == SOURCE else 1

    def granule(self, step: Step, axis: int) -> int:
        """Threads do not share rows whose number varies, since it is often one."""
        if axis == len(step.space) - 1:
            return self.width
        return 1 if isinstance(step.space[axis], int) else self.rows

    def describe(self, step: Step, target: Target) -> str:
        return f"{self.product.b.name}_q{self.layout.bits}_gemm_{self.rows}x{self.width}"

    def cycles(self, step: Step, target: Target) -> float:
        return self.total_cycles(*map(step.estimate, (product(step.space[:-1]), step.space[-1], step.inner[0])))

    def total_cycles(self, rows: int, channels: int, blocks: int) -> float:
        kind, vectors = self.product, blocks * -(-channels // self.lanes)
        steps = self.layout.block / kind.depth
        per_row = steps * kind.cycles / kind.links ** (1.5 if kind.limit else 1) + (1.5 if self.is_integer else 0)
        unpacking = steps * (0.4 if self.is_integer else 0.8) * -(-rows // self.rows)
        loading = self.layout.block_bytes / self.width * self.lanes * BYTE_CYCLES
        return vectors * max(rows * per_row + unpacking, loading)

    def generate(self, at: Cursor) -> None:
        fn, last = at.fn, len(at.step.space) - 1
        whole, rest = divmod(int(at.step.space[last]), self.width)
        for start in fn.loop(whole * self.width, step=self.width):
            self.panel(at.moved(last, start), self.width)
        if rest:
            self.panel(at.moved(last, whole * self.width), rest)

    def panel(self, at: Cursor, channels: int) -> None:
        axis = len(at.step.space) - 2
        if axis < 0:
            return _Tile(self, [at], None, channels).run(0, 1)
        for outer in at.nest(range(axis)):
            self.pass_rows(outer, axis, at.fn.size(at.step.space[axis]), channels)

    def pass_rows(self, at: Cursor, axis: int, length: Index, channels: int) -> None:
        """The panel stays in the cache while all rows pass."""
        for start, size in _row_tiles(at, length, self.rows):
            rows = [at.moved(axis, start).moved(axis, i) for i in range(size)]
            _Tile(self, rows, axis, channels).run(start, length)


def _row_tiles(at: Cursor, length: Index, most: int) -> Iterator[tuple[Index, int]]:
    """(start, size), with the largest tiles first. Two of four rows are quicker than one of six and one of two."""
    done: Index = 0
    for size in [most, *[each for each in (4, 2, 1) if each < most]]:
        end: Any = length - (length - done) % size
        if size == 6:
            is_uneven = (end > 0) & (length - end > 1) & (length - end < 4)
            if isinstance(end, Vec):
                end -= select(is_uneven, size, 0)
            elif is_uneven:
                end -= size
        for start in at.fn.loop(end, done, size):
            yield start, size
        done = end


class _Tile:
    """Some rows times one panel."""

    def __init__(self, kernel: BlockMatrix, rows: Sequence[Cursor], axis: int | None, channels: int) -> None:
        self.kernel, self.layout, self.lanes, self.product = kernel, kernel.layout, kernel.lanes, kernel.product
        self.rows, self.axis, self.channels, self.fn = rows, axis, channels, rows[0].fn
        self.vectors = range(-(-channels // self.lanes))
        self.totals = self.float_sums()

    def float_sums(self) -> list[list[Var]]:
        return [[self.fn.var(self.fn.constant(0, F32, self.lanes)) for _ in self.vectors] for _ in self.rows]

    def run(self, start: Index, length: Index) -> None:
        """The tile's rows begin at `start`, among so many."""
        fn, layout, at = self.fn, self.layout, self.rows[0]
        last, blocks = len(at.step.space) - 1, int(at.step.inner[0])
        ahead, pace = self.prefetch_share(start, length, blocks)
        for group in fn.loop(blocks // layout.group):
            self.header = at.places[WEIGHTS] + group * layout.group_bytes
            self.units = {name: self.field(name, 0) for name in ("scale_units", "offset_units") if layout.has(name)}
            for i in fn.loop(layout.group):
                block = group * layout.group + i
                for offset in range(0, layout.group_bytes // layout.group, LINE):
                    fn.target.prefetch(ahead + block * pace + offset)
                add = self.add_integers if self.kernel.is_integer else self.add_floats
                add([row.moved(last + 1, block) for row in self.rows], i)
        pieces = vector_pieces(self.channels, last, self.lanes, fn.target.joins_freely)
        totals = [[total.get() for total in row] for row in self.totals]
        Tail(at, [self.axis], pieces, self.lanes).store(self.rows, totals)

    def prefetch_share(self, start: Index, length: Index, blocks: int) -> tuple[Pointer, Index]:
        """Where to start fetching, and by how many bytes to go on with each block.

        A panel's only tile fetches what it is about to read. Several each fetch their share of the next panel.
        """
        size, count, length = self.layout.panel_bytes(blocks), len(self.rows), self.fn.index(length)
        share = size + floor_div(start * size, length)
        ahead = self.rows[0].places[WEIGHTS] + select(length.equals(count), AHEAD, share)
        return ahead, floor_div(size // blocks * count, length)

    def field(self, name: str, block: Index) -> list[Vec]:
        field, start = self.layout.places[name]
        place = (self.header + start).to(field.dtype) + block * self.layout.width
        return [field.encoding.widen((place + v * self.lanes).load(self.lanes)) for v in self.vectors]

    def reals(self, name: str, unit: str, block: Index) -> list[Vec]:
        """A block's scales or offsets; nothing if it has none."""
        numbers = [each.to(F32) for each in self.field(name, block)] if self.layout.has(name) else []
        return [*map(Vec.__mul__, numbers, self.units[unit])] if unit in self.units else numbers

    def zeros(self, block: Index) -> list[Vec]:
        if self.layout.zero is None:
            return [each.to(I32) for each in self.field("zeros", block)]
        return [self.fn.constant(self.layout.zero, I32) for _ in self.vectors]

    def add_floats(self, rows: Sequence[Cursor], block: Index) -> None:
        """Each block is summed apart, so a long sum does not drift; a few rows in several chains, for speed."""
        chains = [self.float_sums() for _ in range(max(CHAINS // (len(rows) * len(self.vectors)), 1))]
        scales, offsets = self.reals("scales", "scale_units", block), self.reals("offsets", "offset_units", block)
        zeros = [(each | TWO_23).bits(F32) for each in self.zeros(block)]
        for first, steps in self.turns(block):
            for i, codes in enumerate(steps):
                whole = [(each | TWO_23).bits(F32) - zero for each, zero in zip(codes, zeros)]
                weights = [*map(Vec.mul_add, whole, scales, offsets)] if offsets else [*map(Vec.__mul__, whole, scales)]
                for row, sums in zip(rows, chains[i % len(chains)]):
                    x = (row.places[SOURCE] + first + i).load()
                    for weight, part in zip(weights, sums):
                        part.set(weight.mul_add(x, part.get()))
        for chain in chains:
            for total, part in zip(itertools.chain(*self.totals), itertools.chain(*chain)):
                total.set(total.get() + part.get())

    def add_integers(self, rows: Sequence[Cursor], block: Index) -> None:
        fn, kind, links = self.fn, self.product, linked_steps(self.product, self.layout.bits)
        sums = [[fn.var(start) for start in self.first_sums(row, block)] for row in rows]
        for first, steps in self.turns(block):
            for start in range(0, self.unrolled, links):
                codes = list(itertools.islice(steps, links))
                for row, own in zip(rows, sums):
                    places = [row.places[SOURCE] + first + (start + i) * kind.depth for i in range(len(codes))]
                    xs = [place.load_unaligned(I32, 1).splat(self.lanes) for place in places]
                    for total, weights in zip(own, zip(*codes)):
                        total.set(fn.target.dot_linked(kind, total.get(), weights, xs))
        scales, offsets = self.reals("scales", "scale_units", block), self.reals("offsets", "offset_units", block)
        for row, own, totals in zip(rows, sums, self.totals):
            source_scale = row.places[SOURCE_SCALES].load()
            for part, total, scale in zip(own, totals, scales):
                total.set(part.get().to(F32).mul_add(scale * source_scale, total.get()))
            for total, offset in zip(totals, offsets):
                total.set(offset.mul_add(row.places[SOURCE_SUMS].load(), total.get()))

    def first_sums(self, row: Cursor, block: Index) -> list[Vec]:
        """What the zero points take off. Where all are the same, the source's starts have been multiplied by it."""
        if self.layout.zero == self.kernel.lowered_by:
            return [self.fn.constant(0, I32, self.lanes) for _ in self.vectors]
        start = row.places[SOURCE_STARTS].load().splat(self.lanes)
        if self.layout.zero is not None:
            return [start for _ in self.vectors]
        return [start * (self.kernel.lowered_by - zero) for zero in self.zeros(block)]

    @property
    def unrolled(self) -> int:
        """Steps in a turn of the loop over a block: those of a whole number of words in each plane."""
        least = math.lcm(*[32 // bits // self.product.depth for bits in PLANES[self.layout.bits]])
        steps = self.layout.block // self.product.depth
        return max(n for n in range(least, max(STEPS, least) + 1, least) if steps % n == 0)

    def turns(self, block: Index) -> Iterator[tuple[Index, Iterator[list[Vec]]]]:
        """A loop over a block. Each turn has its place in the depth, and for each of its steps the vectors of codes."""
        layout, size = self.layout, self.unrolled * self.product.depth
        words = (self.header + layout.header_bytes + block * layout.block_bytes).to(np.uint32)
        for turn in self.fn.loop(layout.block // size):
            planes = [
                self.plane(words + sum(layout.words[:i]) * layout.width + turn * (size * bits // 32 * layout.width), i)
                for i, bits in enumerate(PLANES[layout.bits])
            ]
            yield turn * size, ([self.joined(parts) for parts in zip(*step)] for step in zip(*planes))

    def plane(self, words: Pointer, plane: int) -> Iterator[list[Vec]]:
        """For each step of a turn, this plane's bits of its codes, in their places."""
        bits, depth, lowest = PLANES[self.layout.bits][plane], self.product.depth, 4 * plane
        mask = sum((1 << bits) - 1 << int(shift) + lowest for shift in self.layout.shifts(bits)[:depth])
        for i in range(self.unrolled * depth * bits // 32):
            vectors = [(words + i * self.layout.width + v * self.lanes).load(self.lanes) for v in self.vectors]
            for shift in range(-lowest, 32 // depth - lowest, bits):
                yield [(word >> shift if shift >= 0 else word << -shift) & mask for word in vectors]

    def joined(self, parts: Sequence[Vec]) -> Vec:
        codes = parts[0] if len(parts) == 1 else parts[0] | parts[1]
        return (codes ^ 0x80808080 if self.kernel.lowered_by else codes).bits(I32)


def linked_steps(kind: Product, bits: int) -> int:
    """How many steps the product can take at once. Small codes let one with a limit take more, and large ones none."""
    return min(255 * kind.limit // (2 * 127 * ((1 << bits) - 1)), STEPS) if kind.limit else 1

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
I16 = np.dtype(np.int16)
TWO_23 = 0x4B000000  # the float32 whose lowest bit counts ones

Steps = Iterator[tuple[Index, list[Vec]]]  # for each step, its place in the block and its vectors of codes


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
        if 4 < size < 8:
            is_uneven = (end > 0) & (length - end >= 8 - size) & (length - end < 4)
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
        # Where a block's sums need most of the registers, the totals stay in memory.
        is_crowded = kernel.is_integer and 2 * len(rows) * len(self.vectors) >= self.fn.target.registers
        self.totals = self.zero_sums(F32, self.lanes, spilled=is_crowded)

    def zero_sums(self, dtype: np.dtype, lanes: int, spilled: bool = False) -> list[list[Var]]:
        zero = self.fn.constant(0, dtype, lanes)
        if not spilled:
            return [[self.fn.var(zero) for _ in self.vectors] for _ in self.rows]
        sums = [[self.fn.spilled(zero) for _ in self.vectors] for _ in self.rows]
        for each in itertools.chain(*sums):
            each.set(zero)
        return sums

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
        chains = [self.zero_sums(F32, self.lanes) for _ in range(max(CHAINS // (len(rows) * len(self.vectors)), 1))]
        scales, offsets = self.reals("scales", "scale_units", block), self.reals("offsets", "offset_units", block)
        zeros = [(each | TWO_23).bits(F32) for each in self.zeros(block)]
        for steps in self.turns(block):
            for chain, (depth, codes) in zip(itertools.cycle(chains), steps):
                whole = [(each | TWO_23).bits(F32) - zero for each, zero in zip(codes, zeros)]
                weights = [*map(Vec.mul_add, whole, scales, offsets)] if offsets else [*map(Vec.__mul__, whole, scales)]
                for row, sums in zip(rows, chain):
                    x = (row.places[SOURCE] + depth).load()
                    for weight, part in zip(weights, sums):
                        part.set(weight.mul_add(x, part.get()))
        for chain in chains:
            for total, part in zip(itertools.chain(*self.totals), itertools.chain(*chain)):
                total.set(total.get() + part.get())

    def add_integers(self, rows: Sequence[Cursor], block: Index) -> None:
        sums = self.narrow_sums(rows, block) if self.product.limit else self.wide_sums(rows, block)
        scales, offsets = self.reals("scales", "scale_units", block), self.reals("offsets", "offset_units", block)
        for row, own, totals in zip(rows, sums, self.totals):
            source_scale = row.places[SOURCE_SCALES].load()
            source_sum = row.places[SOURCE_SUMS].load() if offsets else None
            for v, total in enumerate(totals):
                value = own[v].to(F32).mul_add(scales[v] * source_scale, total.get())
                total.set(offsets[v].mul_add(source_sum, value) if offsets else value)

    def wide_sums(self, rows: Sequence[Cursor], block: Index) -> list[list[Vec]]:
        """A block's sums, by a product that adds each step in 32 bits."""
        sums = [[self.fn.var(start) for start in self.first_sums(row, block)] for row in rows]
        for steps in self.turns(block):
            for total, weights, x in self.operands(rows, sums, steps):
                total.set(self.fn.target.dot(self.product, total.get(), weights, x))
        return [[total.get() for total in own] for own in sums]

    def narrow_sums(self, rows: Sequence[Cursor], block: Index) -> list[list[Vec]]:
        """A block's sums, by a product with a limit, which adds in 16 bits as many steps as cannot overflow."""
        target, links = self.fn.target, linked_steps(self.product, self.layout.bits)
        sums = self.zero_sums(I32, self.lanes)
        for steps in self.turns(block):
            for _ in range(0, self.turn_steps, links):
                halves = self.zero_sums(I16, 2 * self.lanes)
                for half, weights, x in self.operands(rows, halves, itertools.islice(steps, links)):
                    half.set(half.get() + target.narrow_dot(weights, x))
                for total, half in zip(itertools.chain(*sums), itertools.chain(*halves)):
                    total.set(target.add_pairs(total.get(), half.get()))
        starts = [self.first_sums(row, block) for row in rows]
        return [[total.get() + start for total, start in zip(*pair)] for pair in zip(sums, starts)]

    def operands(self, rows: Sequence[Cursor], sums: list[list[Var]], steps: Steps) -> Iterator[tuple[Var, Vec, Vec]]:
        """Each sum with its codes and its inputs. All take one step before the next, so few codes need registers."""
        for depth, codes in steps:
            for row, own in zip(rows, sums):
                x = (row.places[SOURCE] + depth).load_unaligned(I32, 1).splat(self.lanes)
                for total, weights in zip(own, codes):
                    yield total, weights, x

    def first_sums(self, row: Cursor, block: Index) -> list[Vec]:
        """What the zero points take off. Where all are the same, the source's starts have been multiplied by it."""
        if self.layout.zero == self.kernel.lowered_by:
            return [self.fn.constant(0, I32, self.lanes) for _ in self.vectors]
        start = row.places[SOURCE_STARTS].load().splat(self.lanes)
        if self.layout.zero is not None:
            return [start for _ in self.vectors]
        return [start * (self.kernel.lowered_by - zero) for zero in self.zeros(block)]

    @property
    def word_steps(self) -> int:
        """The fewest steps that take a whole number of words from each plane."""
        return math.lcm(*[32 // bits // self.product.depth for bits in PLANES[self.layout.bits]])

    @property
    def turn_steps(self) -> int:
        """The steps in a turn of the loop over a block."""
        least, steps = self.word_steps, self.layout.block // self.product.depth
        return max(n for n in range(least, max(STEPS, least) + 1, least) if steps % n == 0)

    @property
    def unrolled(self) -> int:
        """The steps of a turn that are written out. LLVM would regroup several rows' long 16-bit sums, and spill."""
        is_one_sum = linked_steps(self.product, self.layout.bits) >= self.turn_steps > 1
        return self.word_steps if is_one_sum and len(self.rows) > 1 else self.turn_steps

    def turns(self, block: Index) -> Iterator[Steps]:
        """A loop over a block, which gives the steps of each turn."""
        layout, pieces = self.layout, self.turn_steps // self.unrolled
        words = (self.header + layout.header_bytes + block * layout.block_bytes).to(np.uint32)
        for turn in self.fn.loop(layout.block // (self.turn_steps * self.product.depth)):
            yield (step for i in self.fn.loop(pieces) for step in self.piece(words, turn * pieces + i))

    def piece(self, words: Pointer, number: Index) -> Steps:
        """One of the unrolled runs of steps in a block whose codes are at `words`."""
        layout, size = self.layout, self.unrolled * self.product.depth
        planes = [
            self.plane(words + sum(layout.words[:i]) * layout.width + number * (size * bits // 32 * layout.width), i)
            for i, bits in enumerate(PLANES[layout.bits])
        ]
        for i, step in enumerate(zip(*planes)):
            yield number * size + i * self.product.depth, [self.joined(parts) for parts in zip(*step)]

    def plane(self, words: Pointer, plane: int) -> Iterator[list[Vec]]:
        """For each step of a piece, this plane's bits of its codes, in their places."""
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

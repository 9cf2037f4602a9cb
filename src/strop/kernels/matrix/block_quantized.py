"""Matrix products with weights of 2, 4 or 8 bits, which are unpacked in registers.

The space is (rows..., channels) and the inner axis is the blocks of the depth, each of which has its own scale. A
panel of `width` channels is packed as [blocks][words][channel]. A 32-bit word has a slot for each element of the
product's depth, and each slot has a field for each of several steps, so a shift and a mask give one step's operand.
With 4 bits and a product of depth 4, the word's codes 0 to 7 lie thus, from the lowest bits up:

    0 4 | 1 5 | 2 6 | 3 7        word & 0x0F0F0F0F gives 0 1 2 3, and word >> 4 the rest

A float product scales the weights and sums as usual. An integer product takes a source that is in blocks too: it sums
each block exactly, starting from minus the zero point times the block's sum, and scales that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.ir import Node, TensorType, Value
from strop.ir.dims import product, round_up
from strop.kernels.accumulate import SOURCE, WEIGHTS, Tail
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.matrix.tiled import BYTE_CYCLES
from strop.kernels.step import Step
from strop.kernels.tiling import vector_pieces
from strop.operators import primitives as p
from strop.simd import Index, Var, Vec, select
from strop.simd.function import index_min
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.vector import F32, I32

SCALES, ZEROS, OFFSETS = 3, 4, 5  # positions among the views; an integer product has no offsets, but these
SOURCE_SCALES, SOURCE_STARTS = 5, 6
STEPS = 8  # that are written out in the inner loop
CHAINS = 4  # of float sums, which keep the multipliers as busy as the unpacking lets them be
LINE, AHEAD = 64, 4096  # bytes: of the cache's line, and by which a single row fetches ahead
TWO_23 = 0x4B000000  # the float32 whose lowest bit counts ones


@dataclass(frozen=True)
class BlockMatrix(Kernel):
    """The codes are the product's `a`, and the source its `b`."""

    product: Product
    lanes: int
    vectors: int
    rows: int
    bits: int
    block: int
    scale_type: str = "float32"  # or "float16" or "bfloat16", which are stored as uint16
    zero: int | None = None  # if all blocks have the same
    has_offsets: bool = False
    fixed_axes = 1
    weights_view = WEIGHTS

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def words(self) -> int:
        """Of one channel in one block."""
        return self.block * self.bits // 32

    @property
    def is_integer(self) -> bool:
        return self.product.total != F32

    @property
    def lowered_by(self) -> int:
        """What is taken from each code, for a product of signed bytes."""
        return 128 if self.bits == 8 and self.product.a == np.int8 else 0

    @property
    def shifts(self) -> np.ndarray:
        """Where each of a word's codes lies."""
        step, slot = np.divmod(np.arange(32 // self.bits, dtype=np.uint32), self.product.depth)
        return slot * (32 // self.product.depth) + step * self.bits

    def pack(self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, offsets: np.ndarray) -> list[Value]:
        """The tables that the kernel reads, from the operands of `dequantize`. Scalars stay as they are."""
        words = np.ascontiguousarray(codes).view("<u4")
        if self.product.depth > 1 and self.bits * self.product.depth < 32:
            words = _moved_fields(words, self.bits, self.shifts)
        if self.scale_type != "float32":
            half = scales.astype(np.float16).view(np.uint16)
            scales = half if self.scale_type == "float16" else (scales.view(np.uint32) >> 16).astype(np.uint16)
        tables = [words, scales, zeros, *[offsets] * (not self.is_integer)]
        return [p.constant(self._panels(table) if table.ndim else table) for table in tables]

    def _panels(self, table: np.ndarray) -> np.ndarray:
        padded = np.pad(table, ((0, -len(table) % self.width), (0, 0))) if len(table) % self.width else table
        return padded.reshape(-1, self.width, table.shape[1]).swapaxes(1, 2).ravel()

    def result_type(self, x: TensorType, *_: TensorType, channels: int) -> TensorType:
        return TensorType(F32, (*x.shape[:-1], channels))

    def reference(self, x: np.ndarray, *operands: np.ndarray, channels: int) -> np.ndarray:
        tables, panels = operands[: 3 if self.is_integer else 4], -(-channels // self.width)
        words, scales, zeros, *offsets = (
            t.reshape(panels, -1, self.width).swapaxes(1, 2).reshape(panels * self.width, -1, 1) if t.ndim else t
            for t in tables
        )
        if self.scale_type != "float32":
            scales = scales.view(np.float16) if self.scale_type == "float16" else (scales.astype("u4") << 16).view(F32)
        codes = (words >> self.shifts & (1 << self.bits) - 1).reshape(len(words), -1, self.block).astype(F32)
        weights = (codes - zeros) * scales + sum(offsets)
        source = x * operands[3].repeat(self.block, -1) if self.is_integer else x
        return (source @ weights.reshape(len(words), -1)[:channels].T).astype(F32)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        x, *operands = node.inputs
        tables, by_row = (operands[:3], operands[3:]) if self.is_integer else (operands, [])
        step.start(self, node.output.shape, [x.shape[-1] // self.block])
        source = step.dense(x, x.rank - 1)
        step.add(source, (*source.strides[:-1], 0, self.block))
        for table in tables:
            length = table.size // round_up(node.output.shape[-1], self.width) if table.rank else 0
            step.add(step.dense(table), (*[0] * (x.rank - 1), length, length * self.block // x.shape[-1] * self.width))
        for view in (step.dense(each, each.rank) for each in by_row):
            step.add(view, (*view.strides[:-1], 0, view.strides[-1]))
        return tuple

    def last_run(self, view: int) -> int:
        return self.block if view == SOURCE else 1

    def granule(self, step: Step, axis: int) -> int:
        """Threads do not share rows whose number varies, since it is often one."""
        return self.width if axis == len(step.space) - 1 else 1 if isinstance(step.space[axis], int) else self.rows

    def describe(self, step: Step, target: Target) -> str:
        return f"{self.product.b.name}_q{self.bits}_gemm_{self.rows}x{self.width}"

    def cycles(self, step: Step, target: Target) -> float:
        return self.total_cycles(*map(step.estimate, (product(step.space[:-1]), step.space[-1], step.inner[0])))

    def total_cycles(self, rows: int, channels: int, blocks: int) -> float:
        kind, vectors = self.product, blocks * -(-channels // self.lanes)
        steps = self.block / kind.depth
        per_row = steps * kind.cycles / kind.links ** (1.5 if kind.limit else 1) + 1.5 * self.is_integer
        unpacking = steps * (0.4 if self.is_integer else 0.8) * -(-rows // self.rows)
        return vectors * max(rows * per_row + unpacking, self.words * self.lanes * 4 * BYTE_CYCLES)

    def generate(self, at: Cursor) -> None:
        fn, last = at.fn, len(at.step.space) - 1
        whole, rest = divmod(int(at.step.space[last]), self.width)
        for start in fn.loop(whole * self.width, step=self.width):
            self._panel(at.moved(last, start), self.width)
        if rest:
            self._panel(at.moved(last, whole * self.width), rest)

    def _panel(self, at: Cursor, channels: int) -> None:
        """It stays in the cache while all rows pass."""
        axis = len(at.step.space) - 2
        if axis < 0:
            return self._tile([at], None, channels, 0)
        for outer in at.nest(range(axis)):
            for number, start, count in self._row_tiles(outer, axis):
                self._tile([outer.moved(axis, start).moved(axis, i) for i in range(count)], axis, channels, number)

    def _row_tiles(self, at: Cursor, axis: int) -> Iterator[tuple[Index, Index, int]]:
        """(number, start, size). Rows that are left go singly, or if they are many in a tile that overlaps the last."""
        fn, length = at.fn, at.fn.size(at.step.space[axis])
        size = min(self.rows, length) if isinstance(length, int) else self.rows
        rest = length % size
        if isinstance(length, int):
            tiled: Any = length - rest * (2 * rest <= size)
        else:
            tiled = select((length > size) & (rest > size // 2), length, length - rest)
        for start in fn.loop(tiled, step=size):
            yield start // size if isinstance(start, int) else start / size, index_min(start, length - size), size
        for start in fn.loop(length, tiled):
            yield 0, start, 1

    def _tile(self, rows: Sequence[Cursor], axis: int | None, channels: int, number: Index) -> None:
        fn, last = rows[0].fn, len(rows[0].step.space) - 1
        vectors, zero = range(-(-channels // self.lanes)), fn.constant(0, F32, self.lanes)
        totals = [[fn.var(zero) for _ in vectors] for _ in rows]
        for block in fn.loop(int(rows[0].step.inner[0])):
            here = [row.moved(last + 1, block) for row in rows]
            self._prefetch(here[0], len(rows), number)
            (self._add_integers if self.is_integer else self._add_floats)(here, totals)
        pieces = vector_pieces(channels, last, self.lanes, fn.target.joins_freely)
        Tail(rows[0], [axis], pieces, self.lanes).store(rows, [[total.get() for total in row] for row in totals])

    def _prefetch(self, at: Cursor, rows: int, number: Index) -> None:
        """A single row fetches all that it is about to read. Of many, each tile fetches a share of the next panel."""
        size, codes = self.words * self.width * 4, at.places[WEIGHTS].to(np.uint8)
        if rows > 1:
            at.fn.target.prefetch(codes + size * int(at.step.inner[0]) + number * LINE % size)
        for start in range(0, size * (rows == 1), LINE):
            at.fn.target.prefetch(codes + AHEAD + start)

    def _add_floats(self, rows: Sequence[Cursor], totals: list[list[Var]]) -> None:
        """Each block is summed apart, so a long sum does not drift; a few rows in several chains, for speed."""
        at, fn, vectors = rows[0], rows[0].fn, range(len(totals[0]))
        chains = range(max(CHAINS // (len(rows) * len(vectors)), 1))
        sums = [[[fn.var(fn.constant(0, F32, self.lanes)) for _ in vectors] for _ in rows] for _ in chains]
        scales = [self._scales(at, v) for v in vectors]
        zeros = [(self._zeros(at, v) | TWO_23).bits(F32) for v in vectors]
        offsets = [self._load(at, OFFSETS, v) for v in vectors] if self.has_offsets else []
        for first, steps in self._steps(at, len(vectors)):
            for i, codes in enumerate(steps):
                whole = [(each | TWO_23).bits(F32) - zero for each, zero in zip(codes, zeros)]
                weights = [w.mul_add(scales[v], offsets[v]) if offsets else w * scales[v] for v, w in enumerate(whole)]
                for row, own in zip(rows, sums[i % len(sums)]):
                    x = (row.places[SOURCE] + first + i).load()
                    for weight, part in zip(weights, own):
                        part.set(weight.mul_add(x, part.get()))
        for chain in sums:
            for total, part in zip(itertools.chain(*totals), itertools.chain(*chain)):
                total.set(total.get() + part.get())

    def _add_integers(self, rows: Sequence[Cursor], totals: list[list[Var]]) -> None:
        at, fn, kind, vectors = rows[0], rows[0].fn, self.product, range(len(totals[0]))
        factors = [1 if self.zero is not None else self.lowered_by - self._zeros(at, v) for v in vectors]
        starts = [row.places[SOURCE_STARTS].load().splat(self.lanes) for row in rows]
        sums = [[fn.var(start * factor) for factor in factors] for start in starts]
        for first, steps in self._steps(at, len(vectors)):
            for start in range(0, self._unrolled, links := linked_steps(kind, self.bits)):
                codes = [next(steps) for _ in range(min(links, self._unrolled - start))]
                for row, own in zip(rows, sums):
                    places = [row.places[SOURCE] + first + (start + i) * kind.depth for i in range(len(codes))]
                    xs = [place.load_unaligned(I32, 1).splat(self.lanes) for place in places]
                    for total, weights in zip(own, zip(*codes)):
                        total.set(fn.target.dot_linked(kind, total.get(), weights, xs))
        scales = [self._scales(at, v) for v in vectors]
        for row, own, row_totals in zip(rows, sums, totals):
            source_scale = row.places[SOURCE_SCALES].load()
            for part, total, scale in zip(own, row_totals, scales):
                total.set(part.get().to(F32).mul_add(scale * source_scale, total.get()))

    @property
    def _unrolled(self) -> int:
        """Steps in a turn of the loop over a block: those of a whole number of words."""
        fields = 32 // self.bits // self.product.depth
        return fields * max(n for n in range(1, max(STEPS // fields, 1) + 1) if self.words % n == 0)

    def _steps(self, at: Cursor, vectors: int) -> Iterator[tuple[Index, Iterator[list[Vec]]]]:
        """A loop over a block. Each turn has its place in the depth, and for each of its steps a vector of codes."""
        fields = 32 // self.bits // self.product.depth
        mask = sum((1 << self.bits) - 1 << int(shift) for shift in self.shifts[: self.product.depth])

        def steps(first: Index) -> Iterator[list[Vec]]:
            for i in range(self._unrolled // fields):
                place = at.places[WEIGHTS] + first * self.width + i * self.width
                words = [(place + v * self.lanes).load(self.lanes) for v in range(vectors)]
                for field in range(fields):
                    codes = [word >> field * self.bits & mask for word in words]
                    yield [(each ^ 0x80808080 if self.lowered_by else each).bits(I32) for each in codes]

        for word in at.fn.loop(self.words, step=self._unrolled // fields):
            yield word * (32 // self.bits), steps(word)

    def _load(self, at: Cursor, view: int, vector: int) -> Vec:
        varies = at.stride(view, len(at.step.space) - 1) != 0
        return (at.places[view] + vector * self.lanes).load(self.lanes) if varies else at.places[view].load()

    def _zeros(self, at: Cursor, vector: int) -> Vec:
        return self._load(at, ZEROS, vector).to(I32) if self.zero is None else at.fn.constant(self.zero, I32)

    def _scales(self, at: Cursor, vector: int) -> Vec:
        stored = self._load(at, SCALES, vector)
        if self.scale_type == "float32":
            return stored
        return at.fn.target.from_half(stored) if self.scale_type == "float16" else (stored.to(I32) << 16).bits(F32)


def linked_steps(kind: Product, bits: int) -> int:
    """How many steps the product can take at once. Small codes let one with a limit take more, and large ones none."""
    return min(255 * kind.limit // (2 * 127 * ((1 << bits) - 1)), STEPS) if kind.limit else 1


def _moved_fields(words: np.ndarray, bits: int, shifts: np.ndarray) -> np.ndarray:
    result = np.zeros_like(words)
    for start in range(0, len(words), rows := max((1 << 15) // words.shape[1], 1)):  # a part that stays in the cache
        for i, shift in enumerate(shifts):
            result[start : start + rows] |= (words[start : start + rows] >> i * bits & (1 << bits) - 1) << shift
    return result

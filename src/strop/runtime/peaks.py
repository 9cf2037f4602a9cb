"""The most that one core of this machine does in a second, measured with the instructions that kernels use."""

from __future__ import annotations

import functools
import itertools
import timeit
from dataclasses import dataclass

import numpy as np

from strop.devices.native.bridge import call_words
from strop.simd import Function, Module, Pointer, Vec, llvm
from strop.simd.products import Product
from strop.simd.target import Target
from strop.simd.targets import find_target
from strop.simd.tile_products import TileProduct
from strop.storage.memory import aligned_bytes

F32 = np.dtype(np.float32)
ROWS, DEPTH, TURNS = 4, 64, 2000
UNROLL = 8


@dataclass(frozen=True)
class Peaks:
    float_macs: float
    integer_macs: float
    bytes: float  # read and written, in the second-level cache


@functools.cache
def peaks(target: str = "host") -> Peaks:
    chosen = find_target(target)
    integer = max(_mac_rate(chosen, each) for each in chosen.products if each.total.kind == "i")
    return Peaks(
        _mac_rate(chosen, chosen.plain_product(F32, F32)), integer, memory_rate(chosen.l2_bytes // 4, stores=True)
    )


def memory_rate(size: int, stores: bool) -> float:
    """Bytes moved in a second by loading `size` of them over and over, and with `stores` copying them too."""
    fn = Function(find_target("host"))
    source, lanes, turns = fn.pointer_parameter(F32), fn.target.lanes(F32), max((8 << 20) // size, 1)
    destination = source + (size + 2048) // 4  # half a page out of step, so that loads do not wait for stores
    totals = [fn.var(fn.constant(0, F32, lanes)) for _ in range(UNROLL)]
    for _ in fn.loop(turns):
        for start in fn.loop(size // 4, step=UNROLL * lanes):
            for i, total in enumerate(totals):
                vector = (source + start + i * lanes).load(lanes)
                if stores:
                    (destination + start + i * lanes).store(vector)
                else:
                    total.set(total.get() + vector)
    for i, total in enumerate(totals):
        (destination + i * lanes).store(total.get())
    return (2 if stores else 1) * size * turns / _seconds(fn, 2 * size + 4096)


def _mac_rate(target: Target, product: Product) -> float:
    """A register tile over operands that stay in the first-level cache."""
    if isinstance(product, TileProduct):
        return _tile_rate(target, product)
    fn, lanes, links = Function(target), target.lanes(product.total), range(product.links)
    memory, vectors = fn.pointer_parameter(product.total), 2 if product.spare else 3
    totals = [[fn.var(fn.constant(0, product.total, lanes)) for _ in range(vectors)] for _ in range(ROWS)]
    for _, k in fn.nest([TURNS, DEPTH]):
        step = memory + k * lanes
        weights = [
            [(step + (j + link * vectors) * DEPTH * lanes).load(lanes) for link in links] for j in range(vectors)
        ]
        for i, row in enumerate(totals):
            sources = [(step + (1 + i + link * ROWS)).load().splat(lanes) for link in links]
            for total, vector in zip(row, weights):
                total.set(target.dot_linked(product, total.get(), sources, vector))
    for i, total in enumerate(total for row in totals for total in row):
        (memory + i * lanes).store(total.get())
    return TURNS * DEPTH * ROWS * vectors * lanes * product.depth * product.links / _seconds(fn, 1 << 16)


def _tile_rate(target: Target, product: TileProduct) -> float:
    fn, lanes, vectors = Function(target), target.lanes(product.total), 3
    memory, size = fn.pointer_parameter(product.a), product.columns(lanes) * product.depth
    zeros = [[fn.constant(0, product.total, lanes)] * vectors] * 4
    totals = [[fn.var(each) for each in row] for row in product.sums_from(zeros)]
    for _, turn in fn.nest([TURNS, DEPTH]):
        start, sums = memory + turn * size, [[total.get() for total in row] for row in totals]

        def weights(k: int, j: int, start: Pointer = start) -> Vec:
            return product.as_b((start.to(product.b) + (j * product.steps + k) * size).load(size))

        product.multiply(sums, [start + (DEPTH + i) * size for i in range(len(zeros))], weights, product.steps)
        for total, value in zip(itertools.chain(*totals), itertools.chain(*sums)):
            total.set(value)
    for i, total in enumerate(itertools.chain(*totals)):
        (memory.to(product.total) + i * lanes).store(total.get())
    return TURNS * DEPTH * len(zeros) * vectors * lanes * product.depth * product.steps / _seconds(fn, 1 << 16)


def _seconds(fn: Function, size: int) -> float:
    """The fastest of many calls of `fn` on a block of zeros."""
    module = Module(fn.target)
    module.add(fn, "spin", public=True)
    library = llvm.Library(llvm.compile_object(str(module), fn.target), ["spin"])
    block = aligned_bytes(size)
    block[:] = 0
    return min(timeit.repeat(functools.partial(call_words, library["spin"], block.ctypes.data), number=1, repeat=100))

"""The most that one core of this machine does in a second, measured with the instructions that kernels use."""

from __future__ import annotations

import ctypes
import functools
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strop.memory import aligned_bytes
from strop.simd import Function, Module, llvm
from strop.simd.target import Product, Target
from strop.simd.targets import find_target

F32 = np.dtype(np.float32)
ROWS, VECTORS, DEPTH, TURNS = 6, 2, 64, 2000


@dataclass(frozen=True)
class Peaks:
    float_macs: float
    integer_macs: float
    bytes: float  # read and written, from the second-level cache


@functools.cache
def peaks(target: str = "host") -> Peaks:
    chosen = find_target(target)
    return Peaks(
        _mac_rate(chosen, Product(F32, F32, F32)),
        _mac_rate(chosen, chosen.products[0]),
        copy_rate(chosen.l2_bytes // 4),
    )


def copy_rate(size: int) -> float:
    """Bytes read and written in a second when `size` of them are copied."""
    source, destination = aligned_bytes(size), aligned_bytes(size)
    source[:] = 1
    return 2 * size / _fastest(lambda: np.copyto(destination, source))


def _mac_rate(target: Target, product: Product) -> float:
    """A register tile over operands that stay in the first-level cache."""
    fn, lanes = Function(target), target.lanes(product.total)
    memory = fn.pointer_parameter(product.total)
    totals = [[fn.var(fn.constant(0, product.total, lanes)) for _ in range(VECTORS)] for _ in range(ROWS)]
    for _, k in fn.nest([TURNS, DEPTH]):
        weights = [(memory + k * lanes + j * DEPTH * lanes).load(lanes) for j in range(VECTORS)]
        for i, row in enumerate(totals):
            source = (memory + k * lanes + (i + 1)).load().splat(lanes)
            for total, vector in zip(row, weights):
                total.set(target.dot(product, total.get(), source, vector))
    for i, total in enumerate(total for row in totals for total in row):
        (memory + i * lanes).store(total.get())
    module = Module(target)
    module.add(fn, "spin", public=True)
    library = llvm.Library(llvm.compile_object(str(module), target), ["spin"])
    spin, block = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"]), aligned_bytes(1 << 14, zeroed=True)
    return TURNS * DEPTH * ROWS * VECTORS * lanes * product.group / _fastest(lambda: spin(block.ctypes.data))


def _fastest(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, number=1, repeat=100))

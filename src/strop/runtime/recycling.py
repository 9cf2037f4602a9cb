"""Memory for large outputs, which is used again once the caller has dropped them.

The allocator would give each freed array back to the system and fault in a new one, which costs more than filling it.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from strop import system
from strop.codegen.interface import Interface
from strop.storage.memory import RecentSizes, aligned_bytes

LEAST_EACH = 128 << 10  # bytes of an output that is recycled


class Recycler:
    """Gives the calls of one model arrays for their large outputs."""

    def __init__(self) -> None:
        self._outputs: dict[int, _Output] = defaultdict(_Output)

    def wrap(self, interface: Interface, sizes: Mapping[str, int]) -> Callable[..., Any] | None:
        """`call(into, *inputs)`, which gives `into` arrays for the outputs too; or `None`, if those are small."""
        each = interface.output_bytes(sizes)
        if sum(each) < system.FRESH_PAGES or sum(size for size in each if size >= LEAST_EACH) < system.FRESH_PAGES:
            return None
        shapes = interface.measure(sizes)[1]
        inputs = list(shapes[: len(interface.inputs)])
        outputs = [
            (self._outputs[i], shape, np.dtype(type.dtype.type))
            for i, (shape, type) in enumerate(zip(shapes[len(inputs) :], interface.outputs))
        ]

        def call(into: Callable[..., Any], *arrays: Any) -> Any:
            if [getattr(array, "shape", None) for array in arrays] != inputs:
                return None
            return into(*arrays, *[output.array(shape, dtype) for output, shape, dtype in outputs])

        return call


class _Output:
    """The memory of one output. It keeps the last block that no array uses any more."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=1)
        self._recent = RecentSizes()

    def array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray | None:
        count = math.prod(shape)
        if (size := count * dtype.itemsize) < LEAST_EACH:
            return None
        try:
            block = self._spare.pop()  # in one step, since other threads may call too
        except IndexError:
            block = None
        if block is None or not size <= block.size <= 2 * size:
            block = aligned_bytes(size + size // 8)  # with room to grow, as a decoder's cache does
        lease = np.frombuffer(block.data, dtype, count)  # through a memoryview, so that every view has it as its base
        if self._recent.keeps(block.size, size):
            weakref.finalize(lease, self._spare.append, block).atexit = False  # at exit it may still be in use
        return lease.reshape(shape)

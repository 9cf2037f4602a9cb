"""Memory for large outputs whose sizes keep changing, such as a decoder's cache.

The allocator would give each freed array back to the system and fault in a slightly larger one, which costs more than
filling it.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.codegen.interface import Interface
from strop.storage.memory import aligned_bytes

LEAST_EACH = 128 << 10  # bytes of an output
LEAST_IN_ALL = 8 << 20


class Recycler:
    """It keeps for each output the last block that no array uses any more."""

    def __init__(self) -> None:
        self._spare: dict[int, deque[np.ndarray]] = defaultdict(partial(deque, maxlen=1))

    def wrap(self, interface: Interface, sizes: Mapping[str, int]) -> Callable[..., Any] | None:
        """`call(into, *inputs)`, which gives `into` arrays for the outputs too; or `None`, if those are small."""
        if not interface.symbols or sum(each := interface.output_bytes(sizes)) < LEAST_IN_ALL:
            return None
        if sum(size for size in each if size >= LEAST_EACH) < LEAST_IN_ALL:
            return None
        shapes = interface.measure(sizes)[1]
        inputs = list(shapes[: len(interface.inputs)])
        outputs = [(shape, np.dtype(type.dtype.type)) for shape, type in zip(shapes[len(inputs) :], interface.outputs)]

        def call(into: Callable[..., Any], *arrays: Any) -> Any:
            if [getattr(array, "shape", None) for array in arrays] != inputs:
                return None
            return into(*arrays, *[self._array(self._spare[i], *output) for i, output in enumerate(outputs)])

        return call

    def _array(self, spare: deque[np.ndarray], shape: Sequence[int], dtype: np.dtype) -> np.ndarray | None:
        count = math.prod(shape)
        if (size := count * dtype.itemsize) < LEAST_EACH:
            return None
        try:
            block = spare.pop()  # in one step, since other threads may call too
        except IndexError:
            block = None
        if block is None or not size <= block.size <= 2 * size:
            block = aligned_bytes(size + size // 8)
        lease = np.frombuffer(block.data, dtype, count)  # through a memoryview, so that every view has it as its base
        weakref.finalize(lease, spare.append, block).atexit = False  # at exit, the array may still be in use
        return lease.reshape(shape)

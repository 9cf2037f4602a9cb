"""What a method is asked to compute, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from strop.codegen.select.chooser import Candidate
from strop.ir import Dim, TensorType, Value
from strop.ir.dims import estimate, product
from strop.kernels.matrix.costs import Size
from strop.kernels.matrix.encodings import PLAIN, smallest_encoding
from strop.operators import primitives as p
from strop.operators.primitives.contraction import NO_PADS
from strop.passes.exactness import any_channel_sums_exactly
from strop.settings import Settings, Workload
from strop.simd.target import Target

__all__ = ["Candidate", "Convolution", "Problem"]
FEW_ROWS = 96  # a varying number of rows under this is a batch or a sequence, not an image
WEIGHT_BYTES_PER_CYCLE = 4  # a large model's weights come from main memory
PASS_CYCLES = 1.5  # to load a vector, change it and store it


class Convolution(NamedTuple):
    """The attributes of the primitive `convolve`."""

    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: Any = NO_PADS
    groups: int = 1


@dataclass(frozen=True)
class Problem:
    """The primitive `convolve` if there is a window, and else `contract`."""

    x: Value
    weights: Value
    window: Convolution | None
    type: TensorType
    macs: Dim  # of the plain way, for profiles
    target: Target
    settings: Settings
    workload: Workload
    needs_exact_sum: bool = False  # whether the result must be the plain sum
    owns_x: bool = False  # whether nothing else reads `x`

    def estimate(self, dim: Dim) -> int:
        return estimate(dim, self.workload.typical)

    @property
    def is_float(self) -> bool:
        return self.type.dtype == np.float32

    @property
    def groups(self) -> int:
        return self.window.groups if self.window else 1

    @property
    def filter_size(self) -> tuple[int, ...]:
        return tuple(map(int, self.weights.shape[1:3])) if self.window else (1, 1)

    @property
    def geometry(self) -> dict[str, Any]:
        """The window as a kernel's attributes. Its padding is a node of its own."""
        assert self.window
        return {"size": self.filter_size, "strides": self.window.strides, "dilations": self.window.dilations}

    @property
    def is_pointwise(self) -> bool:
        """Whether each result is from one row of `x`, with all its depth, and each row has a result."""
        return not self.window or (
            self.filter_size == (1, 1) and self.window._replace(dilations=(1, 1)) == Convolution()
        )

    @property
    def joins_taps(self) -> bool:
        """Whether the taps of one row are a single run of memory: not dilated, with no other groups between."""
        return self.window is not None and self.groups == 1 and 1 in (self.window.dilations[1], self.filter_size[1])

    @cached_property
    def size(self) -> Size:
        shape, weights = self.type.shape, self.weights.shape
        if not self.window:
            own = (1,) * (len(shape) - len(weights)) + weights[:-2]
            pixels = product(dim for dim, each in zip(shape, own) if each == 1) * shape[-2]
            return Size(pixels, weights[-1], 1, weights[-2], self.workload.typical)
        (height, width), depth = self.filter_size, weights[3]
        taps, depth = (height, width * depth) if self.joins_taps else (height * width, depth)
        return Size(product(shape[:-1]), weights[0] // self.groups, taps, depth, self.workload.typical)

    @property
    def matrices(self) -> int:
        """How many products of that size there are."""
        return self.groups if self.window else self.estimate(product(self.weights.shape[:-2]))

    @cached_property
    def filters(self) -> Value:
        """The weights as [..., channels, taps, depth]."""
        if self.window:
            return p.reshape(self.weights, (self.groups, self.size.channels, self.size.taps, self.size.depth))
        return p.transpose(self.weights, (*range(self.weights.rank - 2), -1, -2))[..., None, :]

    @cached_property
    def may_share_arithmetic(self) -> bool:
        """Whether the float contract lets a method mix or rescale the terms of these constant weights' sums."""
        if self.weights.data is None or not self.is_float or not np.isfinite(self.weights.data).all():
            return False
        by_channel = p.static(self.filters).reshape(-1, self.size.taps * int(self.size.depth))
        return not self.needs_exact_sum and not any_channel_sums_exactly(by_channel)

    @cached_property
    def streams_halves(self) -> bool:
        """Whether a decoder's weights fit 16 bits. Reading half the bytes on each token beats any gain on a prompt."""
        data = self.weights.data
        if not self.workload.decodes or not self.is_float or data is None:
            return False
        return smallest_encoding(self.target, data) != PLAIN

    @property
    def often_has_one_row(self) -> bool:
        """Whether the number of rows varies, and is one often enough to deserve code of its own."""
        rows = self.size.pixels
        return not isinstance(rows, int) and (self.workload.decodes or self.estimate(rows) < FEW_ROWS)

    def pass_cycles(self, elements: Dim) -> float:
        return self.estimate(elements) / self.target.lanes(self.type.dtype) * PASS_CYCLES

    def with_weights(self, cycles: float, bytes_each: float) -> float:
        """The cycles of some arithmetic together with the wait for its weights, which mostly overlap."""
        if self.weights.data is None:  # they were made a moment ago, and are in the cache
            return cycles
        loading = self.estimate(self.weights.size) * bytes_each / WEIGHT_BYTES_PER_CYCLE
        return max(cycles, loading) + min(cycles, loading) / 4

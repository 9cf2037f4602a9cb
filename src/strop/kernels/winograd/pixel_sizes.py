"""The pass that measures a Winograd layer's input, for the check in `checked_transform`."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from strop.ir import Node, TensorType
from strop.ir.dims import product
from strop.kernels.cursor import Cursor
from strop.kernels.kernel import Builder, Kernel, Strides
from strop.kernels.step import Step
from strop.kernels.tiling import sweep, whole_vectors
from strop.simd.target import Target
from strop.simd.vector import F32

GROUPS = 4  # channel `c` is in group `c % GROUPS`


class PixelSizes(Kernel):
    """For each pixel of an image and each group of channels, the sum of `abs(x) * weights`."""

    fixed_axes = 1
    takes_tail = False

    def result_type(self, x: TensorType, weights: TensorType) -> TensorType:
        return TensorType(F32, (*x.shape[:3], GROUPS))

    def reference(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.stack([np.abs(x[..., i::GROUPS]) @ weights[i::GROUPS] for i in range(GROUPS)], -1)

    def lay_out(self, step: Builder, node: Node) -> Strides:
        x, weights = node.inputs
        step.start(self, node.output.shape, x.shape[3:])
        step.add(view := step.dense(x, 3), (*view.strides[:3], 0, 1))
        step.add(step.dense(weights), (0, 0, 0, 0, 1))
        return tuple

    def describe(self, step: Step, target: Target) -> str:
        return "float32_pixel_sizes"

    def cycles(self, step: Step, target: Target) -> float:
        return step.estimate(product(step.space[:-1])) * (int(step.inner[0]) / target.lanes(F32) + 2)

    def granule(self, step: Step, axis: int) -> int:
        return GROUPS if axis == len(step.space) - 1 else 1

    def generate(self, at: Cursor) -> None:
        fn, axis, width = at.fn, len(at.step.space), max(at.fn.target.lanes(F32), GROUPS)
        for pixel in at.nest(range(axis - 1)):
            total = fn.var(fn.constant(0, F32, width))
            for start, lanes in sweep(fn, at.step.inner[0], axis, width, 4 * width, True):
                here = pixel.moved(axis, start)
                sizes = (abs(here.load(1, lanes)) * here.load(2, lanes)).splat(lanes.width)
                total.set(total.get() + reduce(operator.add, whole_vectors(sizes, lanes, width)))
            sums = total.get()
            while sums.lanes > GROUPS:
                sums = operator.add(*sums.split(sums.lanes // 2))
            pixel.places[0].store(sums)

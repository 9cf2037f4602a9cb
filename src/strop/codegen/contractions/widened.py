"""Float convolutions with too few channels to fill a vector: the lanes go along the pixels too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from strop.codegen.contractions import direct
from strop.codegen.contractions.problem import Candidate, Problem
from strop.ir import TensorType, Value
from strop.ir.dims import ceil_div
from strop.kernels.matrix.widened import ABSENT, Widened
from strop.operators import primitives as p

VARIANTS = [str(count) for count in range(2, 17)]  # pixels that become one
UNFUSED = 1.25  # the cost of a widened layer, whose tail is a pass of its own, over that of its products


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Neighbours in a row are computed as the channels of one pixel, by a filter that spans them all."""
    window, type = problem.window, problem.type
    if window and type.dtype.kind == "f" and problem.weights.data is not None and problem.joins_taps:
        for count in range(2, problem.target.lanes(type.dtype) // int(type.shape[3]) + 1):
            inner = direct.cheapest(wide := _widened(problem, count), Widened)
            yield Candidate(str(count), inner.cycles * UNFUSED, partial(_cut_up, inner, wide.type, type))


def _widened(problem: Problem, count: int) -> Problem:
    """The wider problem, with copies of the weights that each move on by the stride. The row is padded to a whole
    number of groups."""
    assert problem.window
    (images, height, width, channels), (down, across) = problem.type.shape, problem.window.strides
    weights = p.static(problem.weights) + 0  # no zero keeps a sign, so none is taken for an absent weight
    gaps = [((0, 0), (0, 0), (i * across, (count - 1 - i) * across), (0, 0)) for i in range(count)]
    filters = np.concatenate([np.pad(weights, gap, constant_values=ABSENT) for gap in gaps])
    groups, (rows, (left, right)) = ceil_div(width, count), problem.window.pads
    pads = (rows, (left, right + (groups * count - width) * across))
    window = problem.window._replace(
        strides=(down, across * count), dilations=(problem.window.dilations[0], 1), pads=pads
    )
    type = TensorType(weights.dtype, (images, height, groups, count * channels))
    return replace(problem, weights=p.constant(filters), window=window, type=type)


def _cut_up(inner: Candidate, wide: TensorType, type: TensorType) -> Value | None:
    if (total := inner.build()) is None:
        return None
    pixels = wide.shape[2] * (wide.shape[3] // type.shape[3])
    return p.take_slice(p.reshape(total, (*type.shape[:2], pixels, type.shape[3])), (0,) * 4, type.shape)

"""Float products with too few channels to fill a vector: each result is a reduction, with its lanes along the depth."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from strop.codegen.contractions.problem import Candidate, Problem
from strop.ir import Value
from strop.operators import primitives as p

FOLD_CYCLES = 4  # to add up the lanes of one result


def candidates(problem: Problem) -> Iterator[Candidate]:
    """The method needs no packed weights, so it also suits one row against weights that are made at run time."""
    size, lanes = problem.size, problem.target.lanes(problem.type.dtype)
    few = size.channels in (1, 2) or (problem.weights.data is None and size.pixels == 1)
    if problem.is_float and problem.is_pointwise and few and lanes > 1:
        each = -(-problem.estimate(size.depth) // lanes) * 0.5 + FOLD_CYCLES
        results = problem.matrices * size.planned_pixels * problem.estimate(size.channels)
        yield Candidate("", problem.with_weights(results * each, 4), partial(_reduced, problem))


def _reduced(problem: Problem) -> Value:
    by_channel = problem.filters[0, :, 0] if problem.window else problem.filters[..., 0, :]
    return p.reduce(problem.x[..., None, :] * by_channel[..., None, :, :], "sum", [-1], keepdims=False)

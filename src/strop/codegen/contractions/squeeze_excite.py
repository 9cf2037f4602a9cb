"""Squeeze-and-excite: a scale for each input channel of a 1x1 layer goes on its weights, which may be fewer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from strop.codegen.contractions import direct
from strop.codegen.contractions.problem import Candidate, Problem
from strop.operators import primitives as p
from strop.passes.rewrite import made_by


# convolve(x * s, w) -> x @ (w * s)
def candidates(problem: Problem) -> Iterator[Candidate]:
    scaled = made_by(problem.x, "mul") if problem.owns_x and problem.window and problem.is_pointwise else None
    if not scaled:
        return
    x, scale = sorted(scaled.inputs, key=lambda each: each.shape != problem.x.shape)
    if x.shape != problem.x.shape or scale.shape != (x.shape[0], 1, 1, x.shape[3]) or not problem.may_share_arithmetic:
        return
    weights = p.transpose(problem.weights[:, 0, 0], (1, 0)) * p.transpose(scale, (0, 1, 3, 2))
    inner = direct.cheapest(replace(problem, x=x, weights=weights, window=None))
    yield Candidate("", problem.with_weights(inner.cycles, 4) - problem.pass_cycles(x.size), inner.build)

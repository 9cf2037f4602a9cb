"""When a float product takes the paired kernel, and the scaling that keeps it precise.

That kernel adds inputs to weights, so both must be of a size. Each input channel, output channel and row of inputs
is scaled by a power of two, which is exact. What rounding then adds to a plain sum's comes from the partial sums of
`x0 * x1` and `w0 * w1`. A row is paired only if that is small beside the least that any of its results' terms can add
up to, which follows from `|x| * |w| >= min(|x|, a) * b - a * max(b - |w|, 0)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from strop.codegen.contractions.problem import Candidate, Problem
from strop.ir import Value
from strop.kernels.normalize_rows import EXTRA, LEVEL, NormalizeRows, pair_count
from strop.kernels.paired import PairedMatrix
from strop.operators import primitives as p
from strop.passes.rewrite import made_by
from strop.simd.vector import F32

FEWEST_PIXELS = 16  # with fewer, a product waits for its weights
DEEPEST = 8192
LARGEST = 2.0**40  # of weights' sizes and their inverses; the scales of larger ones might overflow
ALLOWED = 4e-5  # of a result's terms; the rest of the contract's share is for the rounding that a plain sum has too
ROUNDING = 1e-7  # the most that the roundings of partial sums up to 1 add up to, over the root of their number
SMALL = LEVEL / 4  # `b` above; `a` is the level itself
USUAL = 0.35  # rows that are at least so even (the mean of `min(|x|, a) / a`) must pass, or the method does not pay


def candidates(problem: Problem) -> Iterator[Candidate]:
    size, target, window = problem.size, problem.target, problem.window
    is_matrix = problem.matrices == 1 and problem.filter_size == (1, 1) and (not window or window.pads == ((0, 0),) * 2)
    if not problem.is_float or not is_matrix or problem.weights.data is None:
        return
    lanes, depth, pixels = target.lanes(F32), int(size.depth), problem.estimate(size.pixels)
    for product in target.products_into(F32):
        if product.paired and pixels >= FEWEST_PIXELS and max(lanes, 12) <= depth <= DEEPEST:
            kernel = min((PairedMatrix(product, lanes, n) for n in (2, 3)), key=lambda k: k.total_cycles(target, size))
            extra = size.planned_pixels * ((5 * depth + 2 * int(size.channels)) / lanes + 10)
            saved = problem.pass_cycles(problem.x.size) * bool(problem.owns_x and made_by(problem.x, "mul"))
            cycles = problem.with_weights(kernel.total_cycles(target, size) + extra, 4) - saved
            yield Candidate("", cycles, partial(_build, problem, kernel))


def _build(problem: Problem, kernel: PairedMatrix) -> Value | None:
    matrix = p.static(problem.filters).reshape(-1, int(problem.size.depth))
    if not problem.may_share_arithmetic or not 1 / LARGEST < np.abs(matrix).max() < LARGEST:
        return None
    inwards, weights, outwards = _balanced(matrix)
    gain, floor = _test(weights[outwards != 0], inwards != 0)
    if gain * USUAL * LEVEL * np.count_nonzero(inwards) < floor + 4 * len(inwards) ** 0.5 * LEVEL**2:
        return None
    x, type = problem.x, problem.type
    if problem.window:
        x = p.take_slice(x, (0,) * 4, (*type.shape[:-1], len(inwards)), (1, *problem.window.strides, 1))
    x = p.reshape(x, (*type.shape[:-1], len(inwards)))
    rows = NormalizeRows(gain, floor, kernel.lanes)(x * inwards)
    end = len(inwards) + EXTRA
    total = kernel(
        rows[..., :end], *kernel.pack(p.constant(weights[:, None])), channels=len(weights), macs=problem.macs
    )
    return total * (rows[..., end : end + 1] * outwards)


def _balanced(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A factor for each input channel, [channels, depth] weights of one size, and a factor for each output channel."""
    sizes = np.abs(matrix)
    inwards = _power_of_two(_inverse(sizes.mean(1)) @ sizes)
    inwards /= inwards.max()
    outwards = _power_of_two(sizes @ _inverse(inwards) / np.count_nonzero(inwards)) / LEVEL
    # Inputs are often all positive; with these signs the products of their pairs cancel as they are summed.
    inwards[1 : pair_count(len(inwards)) : 2] *= -1
    return inwards, matrix * _inverse(inwards) * _inverse(outwards)[:, None], outwards


def _test(weights: np.ndarray, live: np.ndarray) -> tuple[float, float]:
    """(gain, floor): a row passes if its partial sums of pairs stay under `gain * sum(min(|x|, a)) - floor`."""
    pairs = pair_count(len(live))
    crossed = np.cumsum(weights[:, :pairs] * weights[:, pairs : 2 * pairs], 1)
    lacking = (SMALL - np.minimum(np.abs(weights), SMALL)) @ live.astype(F32)
    per_term = ALLOWED / (ROUNDING * len(live) ** 0.5)
    return per_term * SMALL, float((per_term * LEVEL * lacking + np.abs(crossed).max(1)).max())


def _power_of_two(sizes: np.ndarray) -> np.ndarray:
    """The nearest, but no less than `LARGEST` allows; zero for zero."""
    return np.where(sizes == 0, 0, np.exp2(np.round(np.log2(np.maximum(sizes, 1 / LARGEST))))).astype(F32)


def _inverse(sizes: np.ndarray) -> np.ndarray:
    return 1 / np.where(np.abs(sizes) < LARGEST**-2, 1, sizes)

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
from strop.kernels.matrix.paired import PairedMatrix
from strop.kernels.matrix.pairing_prepass import CAP, EXTRA, PairingPrepass
from strop.kernels.matrix.pairs import pair_count
from strop.operators import primitives as p
from strop.passes.exactness import is_live
from strop.passes.rewrite import made_by
from strop.simd.vector import F32

FEWEST_PIXELS = 16  # with fewer, a product waits for its weights
DEEPEST = 8192
LARGEST = 2.0**40  # of weights' sizes and their inverses; the scales of larger ones might overflow
ALLOWED = 4e-5  # of a result's terms; the rest of the contract's share is for the rounding that a plain sum has too
ROUNDING = 3e-8  # the most that the roundings of partial sums up to 1 add up to, over the root of their number
SMALL = 1 / 16  # `b` above, where `a` is `CAP` and both operands have a mean size of 1
USUAL = 0.7  # rows whose mean `min(|x|, a)` is this much must pass, or the method does not pay
UNREAD = 2.0**-60  # the least scale of a channel, over that of the largest


def candidates(problem: Problem) -> Iterator[Candidate]:
    size, target, window = problem.size, problem.target, problem.window
    is_matrix = problem.matrices == 1 and problem.filter_size == (1, 1) and (not window or window.pads == ((0, 0),) * 2)
    if not problem.is_float or not is_matrix or problem.weights.data is None or problem.streams_halves:
        return
    lanes, depth, pixels = target.lanes(F32), int(size.depth), problem.estimate(size.pixels)
    for product in target.products_into(F32):
        if product.paired and pixels >= FEWEST_PIXELS and max(lanes, 12) <= depth <= DEEPEST:
            kernels = [PairedMatrix(product, lanes, n, often_one_pixel=problem.often_has_one_row) for n in (2, 3)]
            kernel = min(kernels, key=lambda each: each.total_cycles(target, size))
            extra = size.planned_pixels * ((5 * depth + 2 * int(size.channels)) / lanes + 10)
            cycles = problem.with_weights(kernel.total_cycles(target, size) + extra, 4)
            if problem.owns_x and made_by(problem.x, "mul"):  # that step fuses into the prepass
                cycles -= problem.pass_cycles(problem.x.size)
            yield Candidate("", cycles, partial(_build, problem, kernel))


def _build(problem: Problem, kernel: PairedMatrix) -> Value | None:
    matrix = p.static(problem.filters).reshape(-1, int(problem.size.depth))
    if not problem.may_share_arithmetic or not 1 / LARGEST < max(-matrix.min(), matrix.max()) < LARGEST:
        return None
    inwards, weights, outwards = _balanced(matrix)
    gain, floor = _test(weights, live := np.abs(inwards) > UNREAD, is_live(outwards))
    if gain * USUAL * np.count_nonzero(live) < floor + 4 * len(inwards) ** 0.5:
        return None
    x, type = problem.x, problem.type
    if problem.window:
        x = p.take_slice(x, (0,) * 4, (*type.shape[:-1], len(inwards)), (1, *problem.window.strides, 1))
    x = p.reshape(x, (*type.shape[:-1], len(inwards)))
    rows = PairingPrepass(gain, kernel.lanes)(x * inwards, p.constant(floor, F32))
    end = len(inwards) + EXTRA
    total = kernel(
        rows[..., :end], *kernel.pack(p.constant(weights[:, None])), channels=len(weights), macs=problem.macs
    )
    return total * (rows[..., end : end + 1] * outwards)


def _balanced(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A factor for each input channel, [channels, depth] weights of one size, and a factor for each output channel."""
    sizes = np.abs(matrix)
    means = sizes.mean(1)
    inwards = _power_of_two(_inverse(np.where(is_live(means), means, 0), 0) @ sizes)
    inwards /= inwards.max()
    sizes *= _inverse(np.where(inwards > UNREAD, inwards, 0), 0)
    for _ in range(2):  # a few large weights must not make all the rest small
        np.minimum(sizes, 2 * CAP * sizes.mean(1, keepdims=True), out=sizes)
    outwards = _power_of_two(sizes.sum(1) / np.count_nonzero(inwards > UNREAD))
    # Inputs are often all positive; with these signs the products of their pairs cancel as they are summed.
    inwards[1 : pair_count(len(inwards)) : 2] *= -1
    weights = np.multiply(matrix, _inverse(inwards), out=sizes)
    weights *= _inverse(outwards)[:, None]
    return inwards, weights, outwards


def _test(weights: np.ndarray, live: np.ndarray, channels: np.ndarray) -> tuple[float, float]:
    """(gain, floor): a row passes if its partial sums of pairs stay under `gain * sum(min(|x|, a)) - floor`."""
    pairs = pair_count(len(live))
    crossed = np.cumsum(weights[:, :pairs] * weights[:, pairs : 2 * pairs], 1)
    sizes = np.abs(weights)
    lacking = np.subtract(SMALL, sizes.clip(0, SMALL, sizes), sizes) @ live.astype(F32)
    per_term = ALLOWED / (ROUNDING * len(live) ** 0.5)
    return per_term * SMALL, float((per_term * CAP * lacking + np.abs(crossed).max(1))[channels].max())


def _power_of_two(sizes: np.ndarray) -> np.ndarray:
    """The nearest power of two, or zero for zero."""
    powers = np.exp2(np.round(np.log2(np.maximum(sizes, sizes.max() * UNREAD / 2))))
    return np.where(sizes == 0, 0, powers).astype(F32)


def _inverse(sizes: np.ndarray, of_zero: float = 1) -> np.ndarray:
    return np.where(sizes == 0, of_zero, 1 / np.where(sizes == 0, 1, sizes)).astype(F32)

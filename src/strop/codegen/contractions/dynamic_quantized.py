"""`precision=16` and `precision=8`: float products on small integers, with a scale for each row and each channel.

Rows are scaled as they run, so nothing is calibrated. A convolution's rows are its windows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from strop.codegen.contractions.direct import PACKING_PASSES, tables_of
from strop.codegen.contractions.problem import Candidate, Problem
from strop.codegen.select.padding import pad_image
from strop.ir import Value
from strop.kernels.matrix.quantize_rows import (
    DEEPEST,
    LEAST,
    LENGTH,
    PEAK,
    QuantizeRows,
    row_cycles,
    trailer_start,
    word_scales,
)
from strop.kernels.matrix.scaled import ScaledMatrix
from strop.operators import primitives as p
from strop.passes.exactness import is_live, sum_exactly
from strop.passes.rewrite import made_by
from strop.simd.products import Product
from strop.simd.vector import F32, I32

VARIANTS = ["PRODUCT", "PRODUCT-paired"]
SHALLOWEST = 16
MARGIN = 1.08  # it must gain this much to be worth its error
RESULT_CYCLES = 2  # to start a vector of sums, convert it and scale it
EVEN, BYTE_EVEN = 0.8, 0.5  # input channels less even than these are rescaled, and are left to words
RAW_CHANNELS = 4  # so few are pixels or samples, whose small differences a filter takes and bytes would blur
CREST = 12  # the largest of a channel's weights, or of a norm's outputs, over their root mean square, that suits a byte


def candidates(problem: Problem) -> Iterator[Candidate]:
    bits, target = problem.settings.precision, problem.target
    if bits == 32 or not problem.is_float or problem.groups > 1 or problem.needs_exact_sum:
        return
    depth, constant = problem.size.depth * problem.size.taps, problem.weights.data is not None
    if problem.estimate(depth) < SHALLOWEST or (isinstance(depth, int) and depth > DEEPEST):
        return
    size = problem.size._replace(taps=1, depth=depth)
    rows = problem.estimate(problem.x.size // problem.x.shape[-1] if not problem.window else size.pixels)
    passes = rows * row_cycles(target, [problem.size.taps, problem.estimate(problem.size.depth)])
    passes += RESULT_CYCLES * problem.estimate(problem.type.size) / target.lanes(I32)
    passes += 0 if constant else (PACKING_PASSES + 3) * problem.pass_cycles(problem.weights.size)
    for product in target.products_into(I32):
        fills_lanes = (
            product.depth * product.a.itemsize == I32.itemsize
            and product.rows == 1
            and (product.is_plain or product.paired)
        )
        if fills_lanes and 8 * product.a.itemsize >= bits and (constant or (product.depth == 2 and not product.paired)):
            (kernel,) = ScaledMatrix.options(target, product, size, folds=False)
            cycles = problem.with_weights(problem.matrices * kernel.total_cycles(target, size), product.b.itemsize)
            yield Candidate(
                product.name + "-paired" * product.paired, (cycles + passes) * MARGIN, partial(_build, problem, kernel)
            )


def _build(problem: Problem, kernel: ScaledMatrix) -> Value | None:
    product, x, window = kernel.product, problem.x, problem.window
    filters = problem.filters[0] if window else problem.filters
    filters = p.reshape(filters, (*filters.shape[:-2], 1, filters.shape[-2] * filters.shape[-1]))
    if filters.data is not None:
        inwards, evenness = _input_scales(filters.data, int(x.shape[-1]))
        if product.depth == 4 and (evenness < BYTE_EVEN or int(x.shape[-1]) <= RAW_CHANNELS or _has_outliers(x)):
            return None
        if evenness < EVEN:
            x, filters = x * inwards, filters / np.resize(inwards, filters.shape[-1])
    if not (found := _varying_weights(filters) if filters.data is None else _constant_weights(product, filters.data)):
        return None
    (weights, scales), depth, quantize = found, filters.shape[-1], QuantizeRows(product)
    if window and not problem.is_pointwise:
        rows = quantize(pad_image(x, 0, window.pads), **problem.geometry)
    else:
        rows = quantize(x)
    kernel = replace(kernel, pairs=quantize.pairs(depth), often_one_pixel=problem.often_has_one_row)
    rows = rows[..., : trailer_start(depth, product) + 2 * product.depth]
    total = kernel(rows, *tables_of(kernel, weights), channels=filters.shape[-3], macs=problem.macs)
    return total * p.reshape(scales, (*scales.shape[:-3], 1, scales.shape[-3]))


def _input_scales(weights: np.ndarray, channels: int) -> tuple[np.ndarray, float]:
    """A factor that moves from each input channel's weights to its inputs, and how even the channels were, from 0 to 1.

    Where weights are small the inputs are often large, as after a batch norm, and one scale would serve neither.
    """
    by_output = np.abs(weights).reshape(-1, weights.shape[-1])
    means = by_output.mean(1)
    sizes = ((is_live(means) / np.maximum(means, LEAST)) @ by_output).reshape(-1, channels).mean(0)
    sizes = (sizes.astype(float) / max(np.median(sizes), LEAST)).clip(2.0**-12, 2.0**12)
    return np.sqrt(sizes).astype(F32), float(np.exp(-np.log(sizes).std()))


def _constant_weights(product: Product, weights: np.ndarray) -> tuple[Value, Value] | None:
    """Integers, and a scale for each channel."""
    largest = np.maximum(weights.max(-1, keepdims=True), -weights.min(-1, keepdims=True))
    if not np.isfinite(largest).all() or sum_exactly(weights):
        return None
    length = np.sqrt(np.einsum("...k,...k", weights, weights, dtype=float))[..., None]
    if (
        product.depth == 4
        and np.quantile((largest - CREST * length / weights.shape[-1] ** 0.5)[is_live(largest)], 0.9) > 0
    ):
        return None
    scales = (np.maximum(largest / 127, LEAST) if product.depth == 4 else word_scales(largest, length)).astype(F32)
    return p.constant(np.rint(weights / scales).astype(product.b)), p.constant(scales)


def _varying_weights(weights: Value) -> tuple[Value, Value]:
    """As words. Their length is found from the weights over their largest, whose squares cannot overflow."""
    largest = p.maximum(p.reduce(abs(weights), "max", [-1]), LEAST * PEAK)
    shares = weights * (1 / largest)
    length = p.sqrt(p.reduce(shares * shares, "sum", [-1]))
    gain = p.minimum(LENGTH / length, PEAK)
    return p.cast(p.round_even(p.clamp(weights * (gain / largest), -PEAK, PEAK)), np.int16), largest / gain


def _has_outliers(x: Value) -> bool:
    """Whether `x` is a norm's result, whose own scales and offsets make a few channels far larger than the rest."""
    while moved := made_by(x, "reshape"):
        x = moved.inputs[0]
    sizes: np.ndarray = np.zeros(())
    while (node := made_by(x, "add", "mul", "mul_add")) and all(each.data is not None for each in node.inputs[1:]):
        spreads = [3] * (node.op != "add") + [1]
        sizes, x = sizes + sum(n * np.abs(p.static(each)) for n, each in zip(spreads, node.inputs[1:])), node.inputs[0]
        if node.op != "add":
            return bool(sizes.max() > CREST * np.sqrt(np.mean(sizes**2)) / 3)
    return False

"""`precision=16` and `precision=8`: float products on small integers, with a scale for each row and each channel.

Rows are scaled as they run, so nothing is calibrated. A convolution's rows are its windows.

On int16 the contract allows an error of 4e-3 of a result's terms, and an even row has about a hundredth of that. Three
things keep the rest within it. Each column of weights is scaled to one size and its inputs by the inverse, so an input
counts for as much as its terms do. Weights in which results ignore many inputs are left to float32. And a row in which
a few inputs dwarf the others fails a `RowCheck` as it runs, and is summed in floats.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from strop.codegen.contractions.problem import Candidate, Problem
from strop.codegen.select.padding import pad_image
from strop.ir import Value
from strop.kernels.matrix.dynamic_quantized import DynamicQuantizedMatrix
from strop.kernels.matrix.quantize_rows import (
    DEEPEST,
    LEAST,
    PEAK,
    QuantizeRows,
    RowCheck,
    int16_scales,
    row_cycles,
    trailer_start,
)
from strop.operators import primitives as p
from strop.passes.exactness import is_live, sum_exactly
from strop.passes.rewrite import made_by
from strop.simd.products import Product
from strop.simd.vector import F32, I32

VARIANTS = ["PRODUCT", "PRODUCT-paired", "PRODUCT-long"]
SHALLOWEST = 16
MARGIN = 1.08  # it must gain this much to be worth its error
RESULT_CYCLES = 2  # to start a vector of sums, convert it and scale it
LEAST_FACTOR = 2.0**-48  # of a column that is not all zeros, over the largest
EVEN = 0.8  # columns less even than this are rescaled

# For int16. A channel's evenness is the size of the bulk of its weights over their root mean square.
ROW_TOTAL = 600  # times the root of the depth: the steps that a row must have, for errors of 4.5 deviations to pass
UNEVEN, LEAST_EVENNESS = 1 / 2, 1 / 32  # below the first a row needs more steps, and below the second none will do
WEAK = 1 / 3  # of the median column; a row's steps must not all come from inputs that count for less
NEGLIGIBLE = 1 / 256  # of the median channel or the largest column; the contract's median term covers such a one
IGNORED = 0.02  # a weight under this share of its channel's bulk
MOST_IGNORED, MOST_IGNORING = 1 / 4, 1 / 3  # of a channel's weights, and of the channels that may have more
TOWERING = 32  # times the root of the depth: the most that a channel's largest weight may be, over a small one
MOST_ZEROS = 1 / 8  # of any one channel's weights

# For bytes.
LONG_LINKS = 4
BYTE_EVEN = 0.5  # columns less even than this are left to int16
CHANCE_ZEROS = 1e-5  # the share of weights that may be zero without meaning that a result does not read an input
RAW_CHANNELS = 4  # so few are pixels or samples, whose small differences a filter takes and bytes would blur
CREST = 12  # the largest of a channel's weights, or of a norm's outputs, over their root mean square, that suits a byte


def candidates(problem: Problem, checks_rows: bool = True) -> Iterator[Candidate]:
    """A caller that checks its own inputs may do without `checks_rows`."""
    bits, target = problem.settings.precision, problem.target
    if bits == 32 or not problem.is_float or problem.groups > 1 or problem.needs_exact_sum:
        return
    depth = problem.size.depth * problem.size.taps
    if problem.weights.data is None or not SHALLOWEST <= int(depth) <= DEEPEST:
        return
    size = problem.size._replace(taps=1, depth=depth)
    rows = problem.estimate(size.pixels if problem.window else problem.x.size // problem.x.shape[-1])
    passes = rows * row_cycles(target, [problem.size.taps, int(problem.size.depth)])
    passes += RESULT_CYCLES * problem.estimate(problem.type.size) / target.lanes(I32)
    for name, product in _products(problem):
        (kernel,) = DynamicQuantizedMatrix.options(target, product, size, folds=False)
        cycles = problem.with_weights(problem.matrices * kernel.total_cycles(target, size), product.b.itemsize)
        yield Candidate(name, (cycles + passes) * MARGIN, partial(_build, problem, kernel, checks_rows))


def _products(problem: Problem) -> Iterator[tuple[str, Product]]:
    """The target's integer products that `precision` allows, with their candidates' names.

    One with a limit, as on AVX2, leaves the weights six or seven bits. Convolutions suffer more from that than matrix
    products do, so 1x1 layers link few steps, and wider filters keep int16.
    """
    for product in problem.target.products_into(I32):
        fills_lanes = product.rows == 1 and product.depth * product.a.itemsize == I32.itemsize
        if not fills_lanes or 8 * product.a.itemsize < problem.settings.precision:
            continue
        if product.limit and not problem.window:
            yield f"{product.name}-long", _with_more_links(product)
        if not product.limit or problem.filter_size == (1, 1):
            yield f"{product.name}-paired" if product.paired else product.name, product


def _with_more_links(product: Product) -> Product:
    """The product over a longer run of steps, each of which is a multiplication, with one more to widen their sum.

    That is about a seventh faster, and costs the weights half a bit.
    """
    return replace(product, links=LONG_LINKS, cycles=product.cycles * (LONG_LINKS + 1) / (product.links + 1))


def _build(problem: Problem, kernel: DynamicQuantizedMatrix, checks_rows: bool) -> Value | None:
    product, window = kernel.product, problem.window
    weights = p.static(problem.filters[0] if window else problem.filters)
    weights = weights.reshape(*weights.shape[:-2], 1, -1)
    depth = weights.shape[-1]
    if not np.isfinite(weights).all() or sum_exactly(weights):
        return None
    columns = _column_sizes(weights.reshape(-1, depth))
    factors = _factors_for_bytes(problem.x, weights, columns) if product.depth == 4 else _factors(columns)
    if factors is None:
        return None
    whole_step = max(weights.max(), -weights.min()) / 127  # of bytes with one scale for all the weights
    weights = weights / np.where(factors == 0, 1, factors)
    check = None
    if product.depth == 2 and checks_rows and not (check := _row_check(weights.reshape(-1, depth), columns)):
        return None
    if (scales := _channel_scales(product, weights)) is None:
        return None
    if product.limit and np.sqrt(np.mean(scales**2) * np.mean(factors**2)) > whole_step:
        return None  # it would round more than ONNX Runtime's dynamic quantisation does
    quantize = QuantizeRows(product, check)
    operands = [] if (factors == 1).all() else [p.constant(factors)]
    if window and not problem.is_pointwise:
        rows = quantize(pad_image(problem.x, 0, window.pads), *operands, **problem.geometry)
    else:
        rows = quantize(problem.x, *operands)
    kernel = replace(
        kernel,
        pairs=quantize.pairs(depth),
        float_depth=depth if check else 0,
        often_one_pixel=problem.often_has_one_row,
        decodes=problem.workload.decodes,
    )
    tables = kernel.tables_for(np.rint(weights / scales).astype(product.b), scales, weights)
    rows = rows[..., : trailer_start(depth, product) + 2 * product.depth]
    return kernel(rows, *tables, channels=weights.shape[-3], macs=problem.macs)


def _column_sizes(weights: np.ndarray) -> np.ndarray:
    """How much each input of [channels, depth] counts in a typical channel, over the most that any does.

    Where weights are small the inputs are often large, as after a batch norm. An input that nothing reads gets 0.
    """
    sizes = np.abs(weights)
    means = sizes.mean(1)
    columns = (1 / np.maximum(means, max(np.median(means), means.max() * LEAST_FACTOR))) @ sizes
    return np.where(sizes.any(0), np.maximum(columns / columns.max(), LEAST_FACTOR), 0).astype(F32)


def _evenness(columns: np.ndarray) -> float:
    """How alike in size the columns that are read are, from 0 to 1."""
    return float(np.exp(-np.log(columns[columns != 0]).std()))


def _factors(columns: np.ndarray) -> np.ndarray:
    """A factor for each input, which takes the size of its column off the weights, unless all are much alike."""
    is_even = _evenness(columns) >= EVEN and columns.min() >= WEAK * np.median(columns) > 0
    return np.ones_like(columns) if is_even else columns


def _row_check(weights: np.ndarray, columns: np.ndarray) -> RowCheck | None:
    """What rows must pass to meet weights of [channels, depth], whose `columns` had those sizes before balancing.
    `None` if no check would do."""
    read = columns != 0
    sizes = np.abs(weights if read.all() else weights[:, read])
    means, depth = sizes.mean(1), sizes.shape[1]
    if not (live := means > NEGLIGIBLE * np.median(means)).all():
        sizes, means = sizes[live], means[live]
    sizes /= means[:, None]
    bulk = np.minimum(sizes, 1).mean(1) * 1.4  # which makes it 1 for normal weights
    root_mean_square = np.sqrt(np.einsum("jk,jk->j", sizes, sizes) / depth) * 0.8
    evenness = float(((bulk + np.median(bulk * means) / means) / root_mean_square).min())
    ignoring = (sizes < IGNORED * bulk[:, None]).mean(1) > MOST_IGNORED
    zeros = ((sizes == 0) & (columns[read] > NEGLIGIBLE)).mean(1)
    if evenness < LEAST_EVENNESS or ignoring.mean() > MOST_IGNORING or zeros.max() > MOST_ZEROS:
        return None
    if _has_towering_channel(sizes, means):
        return None
    # A few large inputs might all meet tiny weights, so it takes several to reach the total. That is rounded, so that
    # layers of one shape share their code.
    total = 1 << math.ceil(math.log2(ROW_TOTAL * depth**0.5 * max(1, UNEVEN / evenness)))
    several = round(0.7 * math.log2(weights.shape[1]))
    return RowCheck(cap=min(-(-total // several), PEAK), total=total)


def _has_towering_channel(sizes: np.ndarray, means: np.ndarray) -> bool:
    """Whether some channel's step would be too coarse where its large weights meet only zeros or padding.

    `sizes` are those of its weights over their mean. What then counts is its small weights, and the median channel.
    """
    excess = sizes.max(1) / (TOWERING * sizes.shape[1] ** 0.5) - np.median(means) / means
    suspects = excess > 0
    return bool(suspects.any() and (excess[suspects] > np.quantile(sizes[suspects], 0.25, 1)).any())


def _factors_for_bytes(x: Value, weights: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
    """A factor for each input, which meets its weights halfway. `None` if bytes would lose too much."""
    read, evenness = columns != 0, _evenness(columns)
    if evenness < BYTE_EVEN or int(x.shape[-1]) <= RAW_CHANNELS or _has_outliers(x):
        return None
    zeros = np.count_nonzero(weights == 0, axis=-1) - np.count_nonzero(~read)
    if zeros[zeros < np.count_nonzero(read)].sum() > CHANCE_ZEROS * weights.size:
        return None
    return np.sqrt(columns) if evenness < EVEN else read.astype(F32)


def _channel_scales(product: Product, weights: np.ndarray) -> np.ndarray | None:
    """The step of each channel's integers. `None` for bytes, if many channels have outlying weights."""
    largest = np.maximum(weights.max(-1, keepdims=True), -weights.min(-1, keepdims=True))
    length = np.sqrt(np.einsum("...k,...k", weights, weights, dtype=float))[..., None]
    if product.depth == 2:
        return int16_scales(largest, length).astype(F32)
    excess = largest - CREST * length / weights.shape[-1] ** 0.5
    if np.quantile(excess[is_live(largest)], 0.9) > 0:
        return None
    scales = largest / 127
    if product.limit:  # rounding adds up to a half for each of the weights that meet
        scales = np.maximum(scales, _largest_linked_sums(weights, product.links) / (product.limit - product.links))
    return np.maximum(scales, LEAST).astype(F32)


def _largest_linked_sums(weights: np.ndarray, links: int) -> np.ndarray:
    """For each channel, the largest sum of weights of one sign that meet in 16 bits: two from each linked step."""
    padded = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % (4 * links))])
    groups = padded.reshape(*weights.shape[:-1], -1, links, 2, 2)
    total, size = (np.einsum("...lhp->...h", each) for each in (groups, np.abs(groups)))
    return ((size + np.abs(total)) / 2).max((-2, -1))[..., None]


def _has_outliers(x: Value) -> bool:
    """Whether `x` is a norm's result, whose own gains and offsets make a few channels far larger than the rest."""
    while moved := made_by(x, "reshape"):
        x = moved.inputs[0]
    offsets: np.ndarray = np.zeros(())
    while (node := made_by(x, "add", "mul", "mul_add")) and all(each.data is not None for each in node.inputs[1:]):
        constants = [np.abs(p.static(each)) for each in node.inputs[1:]]
        if node.op != "add":
            sizes = 3 * constants[0] + sum(constants[1:]) + offsets  # normalised values reach about 3
            return bool(sizes.max() > CREST * np.sqrt(np.mean(sizes**2)) / 3)
        offsets, x = offsets + constants[0], node.inputs[0]
    return False

"""Convolutions in which each channel has a filter of its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from strop.codegen.contractions.operands import depthwise_operands, products_for
from strop.codegen.contractions.problem import Candidate, Problem
from strop.codegen.select.padding import pad_image
from strop.ir import Value
from strop.kernels.depthwise.strips import Depthwise
from strop.kernels.depthwise.zipped import ZippedDepthwise
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.simd.products import Product
from strop.simd.vector import F32

VARIANTS = ["PRODUCT/plain", "PRODUCT/zipped"]
WIDENING_CYCLES = 0.7  # to bring one tap row's bytes into their lanes


def candidates(problem: Problem) -> Iterator[Candidate]:
    if problem.groups == 1 or problem.weights.shape[3] != 1:
        return
    target, total, (height, width) = problem.target, problem.type.dtype, problem.filter_size
    products = [
        each for each in products_for(target, problem.x.dtype, total) if each.depth == 1 or each.a.itemsize == 1
    ]
    if total == np.int32 and target.lanes(F32) > 1 and not target.keeps_weights_small:
        # Sums of bytes are exact in float32 too.
        products += [each for each in target.products_into(F32) if each.is_plain]
    for product in products:
        lanes, channels = target.lanes(product.total), int(problem.type.shape[3])
        vectors = problem.estimate(problem.size.pixels) * -(-channels // lanes)
        steps = -(-height // product.depth) * width * product.cycles
        moves = 0 if total.kind == "f" else height * WIDENING_CYCLES
        if product.total != total:  # sums are converted back
            moves += 0.5
        if ZippedDepthwise.suits(target, product, channels, height, width):
            build = partial(_build, problem, ZippedDepthwise, product)
            yield Candidate(f"{product.name}/zipped", problem.with_weights(vectors * (steps + moves / 3), 1), build)
        cycles = problem.with_weights(vectors * (steps + moves), product.b.itemsize)
        yield Candidate(f"{product.name}/plain", cycles, partial(_build, problem, Depthwise, product))


def _build(problem: Problem, family: type[Depthwise], product: Product) -> Value | None:
    x, window, channels = problem.x, problem.window, int(problem.type.shape[3])
    operands = depthwise_operands(product, x, problem.weights)
    if not operands or not window:
        return None
    source = operands.source
    if copies := channels // int(x.shape[3]) - 1:
        source = p.reshape(p.broadcast_to(source[..., None], (*x.shape, copies + 1)), (*x.shape[:3], channels))
    kernel = family(product, problem.target.lanes(product.total), int(operands.weights.shape[3]))
    table = kernel.pack(operands.weights)
    # Pixels a multiple of 512 bytes apart would compete for a few sets of the cache.
    crowded = channels * source.dtype.itemsize % 512 == 0
    source = pad_image(source, operands.fill, window.pads, 64 // source.dtype.itemsize if crowded else 0)
    total = kernel(source, table, **problem.geometry, macs=problem.macs, bound=operands.bound)
    return operands.corrected(total if product.total == problem.type.dtype else apply("whole", total), lambda x: x)

"""Constant weights that are pruned in blocks, or small enough for a product with a limit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from strop.codegen.contractions.direct import multiply, sums_read
from strop.codegen.contractions.operands import Operands, limited_operands, matrix_operands, products_for
from strop.codegen.contractions.problem import Candidate, Problem
from strop.ir import Value
from strop.kernels.matrix.block_sparse import BlockSparse
from strop.kernels.matrix.tiled import Matrix
from strop.operators import primitives as p
from strop.simd.products import Product

VARIANTS = ["PRODUCT"]
SAMPLE = 12  # lists from which their length is judged
FEWEST_ZEROS = 0.05  # with a smaller share of them, no list is short enough to be worth making


def candidates(problem: Problem) -> Iterator[Candidate]:
    data, target, size = problem.weights.data, problem.target, problem.size
    if data is None or target.keeps_weights_small:
        return
    sample = data.flat[:: data.size // 4001 + 1]
    products = [each for each in target.products_into(problem.type.dtype) if each.limit]
    if np.count_nonzero(sample) < (1 - FEWEST_ZEROS) * sample.size:
        products += products_for(target, problem.x.dtype, problem.type.dtype)[:1]
    for product in products:
        (dense,) = Matrix.options(target, product, size, folds=False)
        vectors = dense.vectors if product.is_plain else 1 if size.planned_pixels >= 4 else 4
        kernel = BlockSparse(product, dense.lanes, vectors)
        fills_lanes = product.is_plain or dense.lanes == target.lanes(product.total)
        if fills_lanes and (operands := _operands(problem, product)):
            kernel = replace(kernel, uses_per_step=_uses_per_step(kernel, p.static(operands.weights)))
            yield Candidate(product.name, _cycles(problem, kernel), partial(_build, problem, kernel, operands))


def _operands(problem: Problem, product: Product) -> Operands | None:
    if product.limit:
        return limited_operands(product, problem.x, problem.filters)
    return matrix_operands(product, problem.x, problem.filters, offsets=problem.groups == 1)


def _uses_per_step(kernel: BlockSparse, data: np.ndarray) -> float:
    """The length of the lists over that of the depth, judged from a few blocks of channels."""
    channels = data.shape[-3]
    starts = np.unique(np.linspace(0, (channels - 1) // kernel.block, SAMPLE, dtype=int)) * kernel.block
    picks = np.add.outer(starts, np.arange(kernel.block)).ravel()
    steps = kernel.steps(p.constant(data[(0,) * (data.ndim - 3)][picks[picks < channels]]))
    return kernel.list_length(kernel.lists(steps.reshape(-1, *steps.shape[-3:]))[1]) / steps.shape[-3]


def _cycles(problem: Problem, kernel: BlockSparse) -> float:
    bytes_each = kernel.uses_per_step * kernel.product.links * kernel.product.b.itemsize
    cycles = problem.with_weights(kernel.total_cycles(problem.target, problem.size) * problem.matrices, bytes_each)
    if problem.type.dtype.kind == "f":  # a pass looks for inputs that are not finite
        cycles += problem.pass_cycles(problem.x.size)
    return cycles


def _build(problem: Problem, kernel: BlockSparse, operands: Operands) -> Value:
    if problem.type.dtype.kind != "f":
        return multiply(problem, kernel, operands)
    return multiply(problem, kernel, operands, sums_read(problem, problem.x * 0))

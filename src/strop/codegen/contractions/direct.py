"""The plain way: the register-tiled matrix kernel, with any product of the target's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from strop.codegen.contractions.operands import Operands, matrix_operands, products_for
from strop.codegen.contractions.problem import Candidate, Problem
from strop.codegen.select.padding import pad_image
from strop.codegen.select.windows import slide_window
from strop.ir import Value
from strop.ir.dims import round_up
from strop.kernels.matrix.encodings import smallest_encoding
from strop.kernels.matrix.scalable import ScalableMatrix
from strop.kernels.matrix.tiled import Matrix
from strop.kernels.matrix.whole_tile import WholeTile
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.rewrite import made_by
from strop.simd.products import Product
from strop.simd.tile_products import TileProduct

VARIANTS = ["PRODUCT/fold1", "PRODUCT/fold2", "PRODUCT/fold4", "PRODUCT/scalable"]
FEW_PIXELS = 8  # up to here a product waits for its weights, so they are stored in as few bytes as hold them
PACKING_PASSES = 3  # weights that are made at run time cost so many passes over them


def candidates(problem: Problem, family: type[Matrix] = Matrix) -> Iterator[Candidate]:
    constant = problem.weights.data is not None
    packing = 0 if constant else PACKING_PASSES * problem.pass_cycles(problem.weights.size)
    for product in products_for(problem.target, problem.x.dtype, problem.type.dtype, tiles=family is Matrix):
        for kernel in _kernels(problem, product, family):
            cycles = problem.matrices * kernel.total_cycles(problem.target, problem.size)
            variant = product.name + ("/scalable" if isinstance(kernel, ScalableMatrix) else f"/fold{kernel.fold}")
            total = problem.with_weights(cycles, product.b.itemsize) + packing
            yield Candidate(variant, total, partial(_build, problem, kernel))


def _kernels(problem: Problem, product: Product, family: type[Matrix]) -> list[Matrix]:
    families = [family]
    if family is Matrix and isinstance(product, TileProduct):
        families = [WholeTile]
    elif family is Matrix and problem.target.scalable:
        families.append(ScalableMatrix)
    constant = problem.weights.data is not None
    return [kernel for each in families for kernel in each.options(problem.target, product, problem.size, constant)]


def cheapest(problem: Problem, family: type[Matrix] = Matrix) -> Candidate:
    """The cheapest direct candidate, for a method that ends in a plain product."""
    return min(candidates(problem, family), key=lambda candidate: candidate.cycles)


def _build(problem: Problem, kernel: Matrix) -> Value | None:
    operands = matrix_operands(kernel.product, problem.x, problem.filters, offsets=problem.groups == 1)
    if not operands or not kernel.product.takes(operands.weights.data):
        return None
    data, target = operands.weights.data, problem.target
    waits = problem.estimate(problem.size.pixels) <= FEW_PIXELS or problem.streams_halves
    if data is not None and waits and data.nbytes >= target.l1_bytes:
        kernel = replace(kernel, encoding=smallest_encoding(target, data))
    return multiply(problem, kernel, operands)


def multiply(problem: Problem, kernel: Matrix, operands: Operands, *more: Value) -> Value:
    """The problem's result, by a kernel of the matrix family. It gets `more` operands after its tables."""
    kernel = replace(kernel, often_one_pixel=problem.often_has_one_row, decodes=problem.workload.decodes)
    source, attrs = operands.source, {"channels": problem.size.channels, "macs": problem.macs}
    if window := problem.window:
        source = pad_image(source, operands.fill, window.pads)
        attrs |= problem.geometry | {"joined": problem.joins_taps}
    return operands.corrected(
        kernel(source, *tables_of(kernel, operands.weights), *more, **attrs),
        lambda each: p.reshape(each, (-1,)) if window else each[..., None, :],
        lambda: sums_read(problem, p.cast(problem.x, problem.type.dtype)),
    )


def tables_of(kernel: Matrix, weights: Value) -> list[Value]:
    if weights.data is not None:
        return kernel.pack(weights)
    return [apply("store", table) for table in kernel.pack(_whole_blocks(kernel, weights))]


def _whole_blocks(kernel: Matrix, weights: Value) -> Value:
    """The weights, padded to whole blocks as they lie if that is [..., depth, channels]. Padding them later would
    transpose them twice."""
    spread = made_by(weights, "reshape")
    moved = spread and made_by(spread.inputs[0], "transpose")
    if not moved or moved.attrs["order"][-2] != moved.output.rank - 1 or made_by(moved.inputs[0], "transpose"):
        return weights
    (stored,), order = moved.inputs, moved.attrs["order"]
    if order[-1] != stored.rank - 2 or weights.shape != (*moved.output.shape[:-1], 1, stored.shape[-2]):
        return weights
    spare = [(0, round_up(dim, step) - dim) for dim, step in zip(stored.shape[-2:], (kernel.group, kernel.block))]
    return p.transpose(p.pad(stored, [(0, 0)] * (stored.rank - 2) + spare), order)[..., None, :]


def sums_read(problem: Problem, x: Value) -> Value:
    """For each pixel of the result, the sum of all that it reads of a tensor shaped like the problem's `x`."""
    each, window = p.reduce(x, "sum", [-1]), problem.window
    if not window or (problem.filter_size == window.strides == (1, 1) and window.pads == ((0, 0), (0, 0))):
        return each
    return slide_window(each, "sum", problem.filter_size, window.strides, window.dilations, window.pads)

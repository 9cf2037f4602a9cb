"""Matrix products and embeddings: float, quantised, dynamic-range and block-quantised."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators import hybrid
from strop.formats.tflite.operators.blockwise import compact
from strop.formats.tflite.operators.layers import accumulate, activate, biased, fused, sums_wide, times_transposed
from strop.formats.tflite.operators.registry import FLOATS, INTEGERS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import output_range, product_scale, requantize, scales_of, zero_of
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.numbers.quantized import dequantize, parameters, requantize_double, requantize_float
from strop.operators.tape import rounding
from strop.operators.tensors.indexing import checked
from strop.operators.tensors.shapes import moveaxis


@typed("FULLY_CONNECTED", FLOATS, QUANTIZED)
def fully_connected(node: Node, x: Value, weights: Value, bias: Value | None = None) -> Any:
    if weights.rank != 2:
        raise ModelError(f"the weights must be a matrix, not {weights.type}")
    if node.attrs.get("quant_spec"):
        raise ModelError("its quant_spec names a quantisation scheme of its own, which is not supported")
    rows = x if node.attrs["keep_num_dims"] and x.rank > 1 else p.reshape(x, (-1, weights.shape[1]))
    weights = _unshuffled(weights, node.attrs["weights_format"])
    if x.dtype.kind != "f":
        result = _quantized(node, p.annotate(rows, x.quantization), weights, bias)
    elif weights.quantization and weights.quantization.block_size:
        result = activate(biased(hybrid.times_blocks(rows, weights), bias), fused(node))
    elif (blocks := compact(weights)) is not None:
        result = activate(biased(times_transposed(rows, blocks), bias), fused(node))
    else:
        result = activate(hybrid.dense([weights], bias, node.attrs["asymmetric_quantize_inputs"])(rows), fused(node))
    if node.attrs["keep_num_dims"]:
        result = p.reshape(result, (*x.shape[:-1], weights.shape[0]))
    return result if len(node.outputs) == 1 else [result, rows]  # shuffled weights come with a scratch output


def _quantized(node: Node, x: Value, weights: Value, bias: Value | None) -> Value:
    wide = weights.dtype == np.int16 or sums_wide(node, x, bias)
    total = accumulate(times_transposed, x, weights, bias, wide)
    scale = product_scale(x, weights, node.output)
    if rounding() == "micro" or weights.dtype == np.int16 or node.attrs["weights_format"] != "DEFAULT":
        return requantize(total, scale, node.output, fused(node))
    # Alone among LiteRT's reference kernels, this one scales in float64 and rounds once.
    scaled, y = requantize_float if rounding() == "fast" else requantize_double, node.output
    return scaled(total, scale, zero_of(y), y.dtype, *output_range(y, fused(node)))


def _unshuffled(weights: Value, layout: str) -> Value:
    """Weights that are stored in tiles, as a plain matrix. Tiled bytes also have their top bits flipped."""
    if layout == "DEFAULT":
        return weights
    units, depth = weights.shape
    height, width = {"SHUFFLED4x16INT8": (4, 16), "SHUFFLED16x1FLOAT32": (16, 1)}[layout]
    tiles = p.transpose(p.reshape(weights, (units // height, depth // width, height, width)), (0, 2, 1, 3))
    plain = p.reshape(tiles, weights.shape)
    return plain if plain.dtype.kind == "f" else p.annotate(plain ^ 0x80, weights.quantization)


@typed("BATCH_MATMUL", FLOATS, "int8 int16")
def batch_matmul(node: Node, a: Value, b: Value) -> Value:
    def product(left: Value, right: Value, dtype: Any = None) -> Value:
        return p.contract(left, moveaxis(right, -1, -2) if node.attrs["adj_y"] else right, dtype)

    a = p.annotate(moveaxis(a, -1, -2), a.quantization) if node.attrs["adj_x"] else a
    if b.dtype.kind == "f":
        return product(a, b)
    if a.dtype.kind == "f":
        steps, scale = hybrid.quantize_input(a, node.attrs["asymmetric_quantize_inputs"])
        return hybrid.restore(product(steps, hybrid.signed(b)), scale, scales_of(b))
    if node.output.dtype == np.int32:
        return product(p.cast(a, np.int16), p.cast(b, np.int16))
    total = accumulate(product, a, b, None, a.dtype == np.int16, axis=b.rank - 1 - node.attrs["adj_y"])
    return requantize(total, product_scale(a, b, node.output), node.output)


@typed("EMBEDDING_LOOKUP", FLOATS, QUANTIZED, INTEGERS, operand=1)
def embedding_lookup(node: Node, ids: Value, table: Value) -> Value:
    ids = checked(ids, table.shape[0])
    if node.output.dtype == np.float32 and (blocks := compact(table)) is not None:
        return p.take(blocks, ids)
    rows = p.take(table, ids)
    if table.dtype.kind == "f" or node.output.dtype.kind in "iu":
        return rows
    # Only the chosen rows are dequantised. Old converters labelled symmetric int8 bytes uint8.
    quantization = table.quantization
    if quantization and quantization.block_size:
        blocks = p.iota(table.shape[1]) // quantization.block_size
        scales, zeros = (p.take(p.take(x, ids), blocks, 1) for x in (quantization.scale, quantization.zero_point))
    else:
        scales, zeros = (p.take(x, ids) if x.ndim == table.rank else p.constant(x) for x in parameters(table))
    if quantization and quantization.zero_point.any():
        return dequantize(rows, scales, zeros)
    return p.cast(p.bitcast(rows, f"i{rows.dtype.itemsize}"), np.float32) * scales

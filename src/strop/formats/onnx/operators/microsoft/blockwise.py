"""Weights of a few bits, with a scale for each block."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import microsoft_operator, quantized_microsoft_operator
from strop.formats.onnx.operators.packing import DequantizePacked
from strop.formats.onnx.operators.quantization import compact_blocks, spread
from strop.ir import Value
from strop.ir.dims import ceil_div
from strop.operators import primitives as p
from strop.operators.layers.normalization import affine
from strop.operators.numbers import block_quantized
from strop.operators.numbers.block_quantized import bit_fields
from strop.operators.numbers.narrow_types import widen
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import gather

INT8_ACTIVATIONS = 4  # the accuracy level; the others permit less precision than they get
PACKED_TYPES = {2: "q4_0", 6: "q5_0", 8: "q8_0", 13: "q5_k", 14: "q6_k", 20: "iq4_nl"}  # by GGUF's numbers
# What bitsandbytes' two kinds of 4-bit code mean: a small float, and quantiles of the normal distribution.
FP4 = np.outer([1, -1], np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12).ravel()
NF4 = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]


@microsoft_operator
def MatMulNBits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    blocks = ceil_div(K, block_size)
    packed, scales = p.reshape(packed, (N, -1)), p.reshape(scales, (N, blocks))
    if zeros is None:
        zeros = p.full((N, blocks), 1 << bits - 1, np.uint8)
    elif zeros.dtype == np.uint8:
        zeros = bit_fields(p.reshape(zeros, (N, -1)), bits)[:, :blocks]
    zeros = p.reshape(zeros, (N, blocks))
    is_plain = groups is None and bits in block_quantized.BITS and packed.shape[1] * 8 == blocks * block_size * bits
    if is_plain and x.dtype == np.float32:
        whole = zeros if zeros.dtype == np.uint8 else p.round_even(p.clamp(zeros, 0, (1 << bits) - 1))
        offsets = 0 if whole is zeros else (whole - zeros) * scales
        weights = block_quantized.dequantize(packed, scales, whole, offsets, bits=bits)[:, :K]
        rounds = accuracy_level == INT8_ACTIVATIONS and whole is zeros
        x = block_quantized.rounded(p.reshape(x, (*x.shape[:-1], K)), block_size) if rounds else x
        return affine(x @ p.transpose(weights, (1, 0)), None, bias)
    codes = shapes.slice_axis(bit_fields(packed, bits), 1, 0, K)
    scales, zeros = (
        spread(each, codes, 1, block_size) if groups is None else gather(each, groups[:K], 1)
        for each in (p.cast(each, x.dtype) for each in (scales, zeros))
    )
    return affine(x @ p.transpose((p.cast(codes, x.dtype) - zeros) * scales, (1, 0)), None, bias)


@microsoft_operator
def MatMulBnb4(
    x: Value,
    packed: Value,
    peaks: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    codes = shapes.ravel(shapes.stack([packed >> 4, packed & 15], -1))
    table = p.constant({0: FP4, 1: NF4}[quant_type], x.dtype)
    weights = p.take(table, shapes.slice_axis(codes, 0, 0, N * K))
    weights = p.reshape(weights * spread(shapes.ravel(peaks), weights, 0, block_size), (N, K))
    return x @ (p.transpose(weights, (1, 0)) if transB else weights)


@quantized_microsoft_operator
def GatherBlockQuantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    middle = 0
    if (p.axis_of(gather_axis, table.rank), p.axis_of(quantize_axis, table.rank), table.rank) == (0, 1, 2):
        weights = _compact_table(table, scales, zeros, block_size, bits)
        if weights is not None:
            return gather(weights, indices, negative=True)
    if table.dtype == np.uint8:  # several codes share a byte, along the last axis
        table, middle = bit_fields(table, bits), 1 << bits - 1
        zeros = None if zeros is None else bit_fields(zeros, bits)[..., : scales.shape[-1]]
    axis, blocked = (p.axis_of(each, table.rank) for each in (gather_axis, quantize_axis))
    zeros = p.full(scales.shape, middle, scales.dtype) if zeros is None else p.cast(widen(zeros), scales.dtype)

    def picked(parameter: Value) -> Value:
        # Picking rows first keeps a large table in its few bits.
        if axis == blocked:
            return gather(spread(parameter, table, blocked, block_size), indices, axis, negative=True)
        return spread(gather(parameter, indices, axis, negative=True), codes, new_axis, block_size)

    codes = gather(table, indices, axis, negative=True)
    new_axis = blocked + indices.rank - 1 if blocked > axis else blocked
    return (p.cast(widen(codes), scales.dtype) - picked(zeros)) * picked(scales)


@quantized_microsoft_operator
def GatherPacked(table: Value, indices: Value, *, packed_type: int, K: int, output_dtype: int = 16) -> Value:
    """Rows of a table in one of GGUF's formats. An index out of range gives the first."""
    if packed_type not in PACKED_TYPES:
        raise ModelError(f"packed_type {packed_type} is not supported, but only {', '.join(PACKED_TYPES.values())}")
    rows = p.take(table, p.where((indices >= 0) & (indices < table.shape[0]), indices, 0))
    format = f"gguf:{PACKED_TYPES[packed_type]}"
    return DequantizePacked(rows, format=format, shape=(*indices.shape, K), output_dtype=output_dtype)


def _compact_table(table: Value, scales: Value, zeros: Value | None, block: int, bits: int) -> Value | None:
    if table.dtype != np.uint8:
        return compact_blocks(table, scales, zeros, 1, block)
    in_whole_blocks = table.shape[0] == scales.shape[0] and table.shape[1] * 8 == scales.shape[1] * block * bits
    if bits not in block_quantized.BITS or not in_whole_blocks:
        return None
    middle = 1 << bits - 1 if zeros is None else bit_fields(zeros, bits)[..., : scales.shape[-1]]
    return block_quantized.dequantize(table, scales, middle, bits=bits)

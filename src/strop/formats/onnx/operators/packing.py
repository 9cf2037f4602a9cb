"""Codes of a few bits packed into words, and GGUF's blocks of 32 weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, exact_operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Dim, Value
from strop.ir.dims import ceil_div, product
from strop.operators import primitives as p
from strop.operators import shapes
from strop.operators.narrow_types import convert
from strop.operators.signal import fit
from strop.operators.tape import assume_equal

NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
HALVED_POWERS = np.float32(2.0 ** np.arange(-128, 128))


def bit_fields(words: Value, bits: int) -> Value:
    """Each word along the last axis as its fields of `bits`, the lowest first."""
    count, rest = divmod(8 * words.dtype.itemsize, bits)
    if rest or count < 1:
        raise ModelError(f"{words.dtype.name} does not divide into fields of {bits} bits")
    return _merged(words[..., None] >> p.iota(count, words.dtype) * bits & 2**bits - 1)


@exact_operator
def Pack(x: Value, *, axis: int = -1, output_type: int = 2, **code: int) -> Value:
    powers, width = _code(**code)
    dtype = dtype_of(output_type)
    groups = _numbers(shapes.moveaxis(x, axis, -1), powers)
    stream = _merged(groups[..., None] >> p.iota(width, np.int64) & 1)
    return shapes.moveaxis(p.cast(_numbers(stream, _binary(8 * dtype.itemsize)), dtype), -1, axis)


@exact_operator
def Unpack(x: Value, count: Value, *, axis: int = -1, **code: int) -> Value:
    (powers, width), size = _code(**code), p.size_from(count)
    words, length = shapes.moveaxis(x, axis, -1), ceil_div(size, len(powers)) * width
    assume_equal(words.shape[-1], ceil_div(length, 8 * x.dtype.itemsize), f"{x.type} does not hold {size} codes")
    groups = _numbers(shapes.slice_axis(bit_fields(words, 1), -1, 0, length), _binary(width))
    digits = _merged(p.rem(p.div(groups[..., None], np.array(powers)), code.get("radix") or 2**width))
    return shapes.moveaxis(p.cast(shapes.slice_axis(digits, -1, 0, size), np.uint8), -1, axis)


@exact_operator
def DequantizePacked(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    size, decode = choice("format", format, GGUF)
    assume_equal(shape[-1] % 32, 0, f"rows of {shape[-1]} do not divide into blocks of 32")
    return convert(p.reshape(decode(p.reshape(x, (product(shape) // 32, size))), shape), dtype_of(output_dtype))


def _code(bits: int = 0, radix: int = 0, group_size: int = 0) -> tuple[list[int], int]:
    """What each digit of a group counts, and how many bits a group takes."""
    if 1 <= bits <= 8 and not (radix or group_size):
        return [1], bits
    if bits or not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise ModelError("needs either bits from 1 to 8, or a radix and a group size that fit in 63 bits")
    return [radix**i for i in range(group_size)], (radix**group_size - 1).bit_length()


def _binary(width: int) -> list[int]:
    return [1 << i for i in range(width)]


def _numbers(digits: Value, powers: Sequence[int]) -> Value:
    """The int64 that each run of digits along the last axis spells."""
    count: Dim = ceil_div(digits.shape[-1], len(powers))
    runs = p.reshape(fit(digits, count * len(powers)), (*digits.shape[:-1], count, len(powers)))
    return p.reduce(p.cast(runs, np.int64) * np.array(powers), "sum", [-1], keepdims=False)


def _merged(x: Value) -> Value:
    return p.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _half(blocks: Value, start: int) -> Value:
    low, high = (p.cast(blocks[:, i : i + 1], np.uint16) for i in (start, start + 1))
    return p.cast(p.bitcast(low | high << 8, np.float16), np.float32)


def _nibbles(blocks: Value) -> Value:
    """The last 16 bytes hold the first 16 codes in their low halves, and the rest in their high halves."""
    return p.concat([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1)


def _fives(blocks: Value) -> Value:
    return _nibbles(blocks) | bit_fields(blocks[:, -20:-16], 1) << 4


def _bytes(blocks: Value) -> Value:
    return p.bitcast(blocks[:, -32:], np.int8)


def _linear(codes: Callable[[Value], Value], middle: int | None) -> Callable[[Value], Value]:
    """A scale times the codes less `middle`; without one, the block has an offset to add."""

    def decode(blocks: Value) -> Value:
        scaled = _half(blocks, 0) * (p.cast(codes(blocks), np.float32) - (middle or 0))
        return scaled + _half(blocks, 2) if middle is None else scaled

    return decode


# Each format's bytes in a block, and how [blocks, bytes] becomes [blocks, 32].
GGUF = {
    "gguf:q4_0": (18, _linear(_nibbles, 8)),
    "gguf:q4_1": (20, _linear(_nibbles, None)),
    "gguf:q5_0": (22, _linear(_fives, 16)),
    "gguf:q5_1": (24, _linear(_fives, None)),
    "gguf:q8_0": (34, _linear(_bytes, 0)),
    "gguf:q8_1": (36, _linear(_bytes, 0)),
    "gguf:iq4_nl": (18, _linear(lambda blocks: p.take(NONLINEAR, _nibbles(blocks)), 0)),
    "gguf:mxfp4": (17, lambda blocks: p.take(HALVED_POWERS, blocks[:, :1]) * p.take(DOUBLED_FP4, _nibbles(blocks))),
}

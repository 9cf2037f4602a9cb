"""Codes of a few bits packed into words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, exact_operator, quantized_operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Dim, Value
from strop.ir.dims import ceil_div, product
from strop.operators import primitives as p
from strop.operators.layers.signal import fit
from strop.operators.numbers.block_quantized import bit_fields
from strop.operators.numbers.ggml import FORMATS
from strop.operators.numbers.narrow_types import convert
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes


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


@quantized_operator
def DequantizePacked(x: Value, *, format: str, shape: Sequence[Dim], output_dtype: int = 1) -> Value:
    form = choice("format", format, {f"gguf:{name}": each for name, each in FORMATS.items()})
    count, size = form.weights, form.size
    assume_equal(shape[-1] % count, 0, f"rows of {shape[-1]} do not divide into blocks of {count}")
    return convert(p.reshape(form.decode(p.reshape(x, (product(shape) // count, size))), shape), dtype_of(output_dtype))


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

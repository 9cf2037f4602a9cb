"""Casts, complex numbers and the Fourier transform."""

from __future__ import annotations

from functools import reduce

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.formats.tflite.records import stored_type
from strop.formats.tflite.storage import PACKED, span_of
from strop.ir import Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.layers import signal
from strop.operators.numbers import narrow_types
from strop.operators.tape import SideTable, assume_equal
from strop.operators.tensors import shapes

COMPLEX = "complex64 complex128"


@builtin("CAST")
def cast(node: Node, x: Value) -> Value:
    dtype, stored = node.output.dtype, stored_type(node.output)
    if x.dtype.kind == "c" and x.dtype != dtype:
        x = split_complex(x)[0]
    if dtype == np.complex64 and x.dtype != dtype:
        return join_complex(narrow_types.convert(x, np.float32), p.full(x.shape, 0, np.float32))
    if stored in PACKED:
        x = p.clamp(narrow_types.convert(x, np.float32), *span_of(stored))
    return narrow_types.convert(x, dtype)


@builtin("BITCAST")
def bitcast(node: Node, x: Value) -> Value:
    return reinterpret(x, node.output.dtype)


def reinterpret(x: Value, dtype: np.dtype) -> Value:
    """The same bytes as another type. The narrower of the two types has one more axis, the last."""
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return p.bitcast(x, dtype)
    bits = p.cast(x, np.uint8) if x.dtype == bool else p.bitcast(x, f"u{old}")
    if old > new:
        return p.bitcast(p.cast(bits[..., None] >> p.iota(old // new, bits.dtype) * (8 * new), f"u{new}"), dtype)
    assume_equal(x.shape[-1], new // old, f"the last axis of {x.type} does not make one {dtype.name}")
    pieces = [p.cast(piece, f"u{new}") << 8 * old * i for i, piece in enumerate(shapes.unstack(bits, -1))]
    return p.bitcast(reduce(p.bit_or, pieces), dtype)


@builtin("REAL", types=COMPLEX)
def real(node: Node, x: Value) -> Value:
    return split_complex(x)[0]


@builtin("IMAG", types=COMPLEX)
def imaginary(node: Node, x: Value) -> Value:
    return split_complex(x)[1]


@builtin("COMPLEX_ABS", types=COMPLEX)
def magnitude(node: Node, x: Value) -> Value:
    a, b = map(abs, split_complex(x))
    # Scaled by a power of two, so that squares neither overflow nor vanish.
    larger, shift = p.maximum(a, b), 2.0 ** (np.finfo(a.dtype).maxexp * 5 // 8)
    down, up = (p.constant(factor, a.dtype) for factor in (1 / shift, shift))
    scale = p.where(larger > shift**0.75, down, p.where(larger < shift**-0.75, up, 1))
    return p.sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale


@builtin("RFFT2D", types="float32")
def rfft2d(node: Node, x: Value, lengths: Value) -> Value:
    height, width = p.static(lengths).tolist()
    return join_complex(*signal.fft2(signal.fit(signal.fit(x, width), height, -2), count=width // 2 + 1))


PARTS = SideTable(dict[Value, tuple[Value, Value]])  # the real and imaginary parts of what `join_complex` made


def join_complex(real: Value, imaginary: Value) -> Value:
    result = reinterpret(shapes.stack([real, imaginary], -1), np.dtype(np.complex64))
    PARTS.get()[result] = real, imaginary
    return result


def split_complex(x: Value) -> tuple[Value, Value]:
    """The real and imaginary parts. A value that `join_complex` made is never packed just to be taken apart."""
    if x.dtype.kind != "c":
        raise ModelError(f"expected a complex tensor, not {x.type}")
    source = x
    while source.producer and source.op == "reshape":
        source = source.producer.inputs[0]
    if known := PARTS.get().get(source):
        a, b = (p.reshape(part, x.shape) for part in known)
    elif x.dtype == np.complex64:
        a, b = shapes.unstack(reinterpret(x, np.dtype(np.float32)), -1)
    else:  # no lane is as wide as a complex128
        a, b = p.host(_split, [x], [TensorType(np.float64, x.shape)] * 2)
    return a, b


def _split(array: np.ndarray) -> list[np.ndarray]:
    return [array.real, array.imag]

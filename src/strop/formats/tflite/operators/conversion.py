"""Casts, complex numbers and the Fourier transform."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.operators.registry import builtin
from strop.formats.tflite.records import stored_type
from strop.formats.tflite.storage import PACKED, span_of
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers import signal
from strop.operators.numbers import narrow_types
from strop.operators.numbers.complex_numbers import join_complex, magnitude, split_complex
from strop.operators.numbers.reinterpret import reinterpret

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


@builtin("REAL", types=COMPLEX)
def real(node: Node, x: Value) -> Value:
    return split_complex(x)[0]


@builtin("IMAG", types=COMPLEX)
def imaginary(node: Node, x: Value) -> Value:
    return split_complex(x)[1]


@builtin("COMPLEX_ABS", types=COMPLEX)
def complex_abs(node: Node, x: Value) -> Value:
    return magnitude(x)


@builtin("RFFT2D", types="float32")
def rfft2d(node: Node, x: Value, lengths: Value) -> Value:
    height, width = p.static(lengths).tolist()
    return join_complex(*signal.fft2(signal.fit(signal.fit(x, width), height, -2), count=width // 2 + 1))

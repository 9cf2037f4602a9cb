"""Fourier transforms, and the few operators on complex64 tensors that lead to and from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import operator
from strop.ir import Dim, Value
from strop.operators import primitives as p
from strop.operators.layers import signal
from strop.operators.numbers.complex_numbers import join_complex, split_complex
from strop.operators.tensors import shapes

on_complex = partial(operator, exact=True)
Parts = Sequence[Any]  # the real part, and the imaginary one or `None`


def _transform(parts: Parts, axes: Sequence[int], inverse: bool = False, count: int | None = None) -> Parts:
    """An inverse transform divides by its length."""
    for axis in axes:
        real, imaginary = parts
        imaginary = None if imaginary is None else shapes.moveaxis(imaginary, axis, -1)
        bins = signal.fft(shapes.moveaxis(real, axis, -1), imaginary, inverse, count)
        parts = [shapes.moveaxis(part, -1, axis) for part in bins]
    return parts


def _normalized(parts: Parts, lengths: Sequence[Dim], normalization: int, inverse: bool) -> Parts:
    """PyTorch divides by nothing, by the root of the length, or by the length."""
    power = (1 if inverse else 0) - normalization / 2
    return parts if power == 0 else [part * math.prod(map(int, lengths)) ** power for part in parts]


@on_complex("_fft_r2c")
def fft_of_reals(x: Value, dim: Sequence[int], normalization: int, onesided: bool) -> Value:
    count = int(x.shape[dim[-1]]) // 2 + 1 if onesided else None
    parts = _transform(_transform([x, None], dim[-1:], count=count), dim[:-1])
    return _joined(*_normalized(parts, [x.shape[axis] for axis in dim], normalization, False))


@on_complex("_fft_c2c")
def fft(x: Value, dim: Sequence[int], normalization: int, forward: bool) -> Value:
    parts = _transform(split_complex(x), dim, inverse=not forward)
    return _joined(*_normalized(parts, [x.shape[axis] for axis in dim], normalization, not forward))


@on_complex("_fft_c2r")
def fft_to_reals(x: Value, dim: Sequence[int], normalization: int, last_dim_size: Dim) -> Value:
    real, imaginary = (shapes.moveaxis(part, dim[-1], -1) for part in _transform(split_complex(x), dim[:-1], True))
    result = shapes.moveaxis(signal.irfft(real, imaginary, int(last_dim_size)), -1, dim[-1])
    return _normalized([result], [result.shape[axis] for axis in dim], normalization, True)[0]


@on_complex("complex")
def _joined(real: Value, imaginary: Value) -> Value:
    if real.dtype != np.float32:
        raise ModelError(f"complex numbers of {real.dtype} are not supported")
    shape = p.broadcast_shapes(real.shape, imaginary.shape)
    return join_complex(p.broadcast_to(real, shape), p.broadcast_to(imaginary, shape))


on_complex("polar")(lambda size, angle: _joined(size * p.cos(angle), size * p.sin(angle)))
on_complex("view_as_complex")(lambda x: _joined(*shapes.unstack(x, -1)))
on_complex("view_as_real")(lambda x: shapes.stack(split_complex(x), -1))
on_complex("real")(lambda x: split_complex(x)[0] if x.dtype.kind == "c" else x)
on_complex("imag")(lambda x: split_complex(x)[1])


@on_complex("_conj _conj_physical")
def conjugate(x: Value) -> Value:
    real, imaginary = split_complex(x)
    return _joined(real, -imaginary)

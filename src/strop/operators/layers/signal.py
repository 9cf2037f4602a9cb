"""Fourier transforms along the last axis, on (real, imaginary) pairs of float tensors.

A long transform is split (Cooley-Tukey) until its parts are products with small constant matrices. All of it is
computed in float64, as in LiteRT: in float32 a quiet bin would hold the loudest's noise, which a logarithm magnifies.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Dim, Value
from strop.ir.dims import dim_max
from strop.operators import primitives as p
from strop.operators.tape import assume_at_least, current
from strop.operators.tensors.shapes import moveaxis, pad_axis, slice_axis

Complex = tuple[Value, Value]

RADIX = 32  # splitting a transform this short costs more in movement than it saves in products
LONGEST_MATRIX = 512  # a longer prime length goes through a convolution


def fft(real: Value, imaginary: Value | None = None, inverse: bool = False, count: int | None = None) -> Complex:
    """The first `count` bins (by default all) of the discrete Fourier transform. The inverse divides by the length."""
    length, dtype = int(real.shape[-1]), real.dtype
    if length < 1 or dtype.kind != "f":
        raise ModelError(f"cannot take the Fourier transform of {real.type}")
    parts = [p.cast(part, _wide(dtype)) for part in (real, imaginary) if part is not None]
    if not inverse:
        return _transform(parts, -1, length if count is None else count, dtype)
    a, b = _transform(parts, 1, length if count is None else count)
    return p.cast(a / length, dtype), p.cast(b / length, dtype)


def fft2(real: Value, imaginary: Value | None = None, count: int | None = None) -> Complex:
    """The Fourier transform along the last two axes, with no rounding in between. `count` is for the last."""
    if real.shape[-2] == 1:
        return fft(real, imaginary, count=count)
    rows = fft(p.cast(real, _wide(real.dtype)), imaginary, count=count)
    a, b = (_flip(p.cast(part, real.dtype)) for part in fft(_flip(rows[0]), _flip(rows[1])))
    return a, b


def irfft(real: Value, imaginary: Value, length: int) -> Value:
    """The real signal of `length` whose first `length // 2 + 1` bins are given. Missing bins are zero."""
    real, imaginary = (fit(part, length // 2 + 1) for part in (real, imaginary))
    mirror = (..., slice((length - 1) // 2, 0, -1))
    return fft(p.concat([real, real[mirror]], -1), p.concat([imaginary, -imaginary[mirror]], -1), inverse=True)[0]


def fit(x: Value, length: Dim, axis: int = -1) -> Value:
    """An axis cut, or padded with zeros, to `length`."""
    return slice_axis(pad_axis(x, axis, 0, dim_max(length - x.shape[axis], 0)), axis, 0, length)


def frames(x: Value, length: int, step: int) -> Value:
    """[..., samples] as [..., frames, length]: every whole window, `step` apart."""
    problem = f"cannot cut {x.shape[-1]} samples into frames of {length}, {step} apart"
    assume_at_least(min(length, step), 1, problem)
    assume_at_least(x.shape[-1], length, problem)
    return p.take(x, p.iota((x.shape[-1] - length) // step + 1)[:, None] * step + p.iota(length), -1)


def _wide(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float64 if current().context.has_float64 else np.float32)


def _transform(parts: list[Value], sign: int, count: int, dtype: DTypeLike | None = None) -> Complex:
    """The Fourier transform along the last axis.

    `parts` is the real part and perhaps the imaginary one. Results become `dtype` before they are put in order.
    """
    *batch, length = parts[0].shape
    length, dtype = int(length), dtype or parts[0].dtype
    first = _factor(length)
    if first == length:
        a, b = _by_matrix(parts, sign, count) if length <= LONGEST_MATRIX else _by_convolution(parts, sign, count)
        return p.cast(a, dtype), p.cast(b, dtype)
    second, rows = length // first, -(-count // first)
    distinct = first // 2 + 1 if len(parts) == 1 else first  # a real signal's other bins mirror these
    columns = _transform([_flip(p.reshape(part, (*batch, first, second))) for part in parts], sign, distinct)
    turned = _times(columns, _roots(np.outer(np.arange(second), np.arange(distinct)), length, sign))
    a, b = _transform([*map(_flip, turned)], sign, rows if distinct == first else second, dtype)
    if distinct < first:
        mirror = (..., slice(first - distinct, 0, -1), slice(None, -rows - 1, -1))
        a, b = p.concat([a[..., :rows], a[mirror]], -2), p.concat([b[..., :rows], -b[mirror]], -2)
    a, b = (p.reshape(_flip(x), (*batch, rows * first)) for x in (a, b))
    return a[..., :count], b[..., :count]


def _factor(length: int) -> int:
    """The length of the first pass: the largest factor up to the radix, else the smallest above it."""
    if length <= 2 * RADIX:
        return length
    candidates = [*range(RADIX, 1, -1), *range(RADIX + 1, math.isqrt(length) + 1)]
    return next((factor for factor in candidates if length % factor == 0), length)


def _by_matrix(parts: list[Value], sign: int, count: int) -> Complex:
    length = int(parts[0].shape[-1])
    roots = _roots(np.outer(np.arange(length), np.arange(count)), length, sign)
    matrix = np.block([[roots.real, roots.imag], [-roots.imag, roots.real]][: len(parts)])
    both = p.concat(parts, -1) @ p.constant(matrix, parts[0].dtype)
    return both[..., :count], both[..., count:]


def _by_convolution(parts: list[Value], sign: int, count: int) -> Complex:
    """Bluestein's method: a chirp, a circular convolution of a length that factors well, and a chirp."""
    length = int(parts[0].shape[-1])
    size = 1 << (2 * length - 1).bit_length()
    real, imaginary = (*parts, p.full(parts[0].shape, 0, parts[0].dtype))[:2]
    padded = fit(real, size), fit(imaginary, size)  # first, so that a length past the limits is refused
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform([*_times(padded, np.pad(chirp, (0, size - length)))], -1, size)
    return _times(_transform([*_times(spectrum, np.fft.fft(kernel) / size)], 1, count), chirp[:count])


def _roots(powers: np.ndarray, order: int, sign: int) -> np.ndarray:
    return np.exp(sign * 2j * np.pi * (powers % order) / order)


def _times(x: Complex, factors: np.ndarray) -> Complex:
    a, b = (p.constant(part, x[0].dtype) for part in (factors.real, factors.imag))
    return p.mul_add(x[0], a, x[1] * -b), p.mul_add(x[0], b, x[1] * a)


def _flip(x: Value) -> Value:
    return moveaxis(x, -1, -2)

"""Fourier transforms, windows and mel filters. A signal's last axis holds its real part, and perhaps its imaginary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import exact_operator, ints, operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import signal
from strop.operators.numbers.narrow_types import convert
from strop.operators.tensors.shapes import moveaxis, stack, unstack


@operator
def DFT(
    x: Value, length: Value | None = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Value:
    if axis is None:
        axis = 1 if opset < 20 else -2
    (axis,) = ints(axis)
    axis = p.axis_of(axis, x.rank)
    if axis == x.rank - 1:
        raise ModelError("cannot transform along the last axis, which holds the real and imaginary parts")
    parts = [moveaxis(part, axis, -1) for part in _parts(x)]
    full = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    (size,) = ints(full if length is None else length)
    if size == 0 and not onesided:
        results = [parts[0][..., :0]] * 2
    elif inverse and onesided:
        results = [signal.irfft(parts[0], parts[1] if len(parts) > 1 else p.full(parts[0].shape, 0, x.dtype), size)]
    else:
        results = _spectrum([signal.fit(part, size) for part in parts], onesided, inverse)
    return stack([moveaxis(part, -1, axis) for part in results], -1)


@operator
def STFT(
    x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = x[..., None] if x.rank == 2 else x
    full = x.shape[-2] if window is None else window.shape[0]
    (size,) = ints(full if length is None else length)
    parts = [signal.frames(part, size, *ints(step)) for part in _parts(x)]
    return stack(_spectrum(parts if window is None else [part * window for part in parts], onesided), -1)


@exact_operator
def HannWindow(size: Value, **attrs: int) -> Value:
    return _cosine_window(size, (0.5, -0.5), **attrs)


@exact_operator
def HammingWindow(size: Value, *, opset: int, alpha: float = 0.54, beta: float = 0.46, **attrs: int) -> Value:
    return _cosine_window(size, (25 / 46, -21 / 46) if opset < 29 else (alpha, -beta), **attrs)


@exact_operator
def BlackmanWindow(size: Value, **attrs: int) -> Value:
    return _cosine_window(size, (0.42, -0.5, 0.08), **attrs)


@exact_operator
def MelWeightMatrix(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int = 1
) -> Value:
    (count,), (size,) = ints(bands), ints(length)
    low, high = (p.log1p(_double(hertz) / 700) for hertz in (lowest, highest))  # mels, but for a constant factor
    hertz = 700 * p.expm1(p.iota(count + 2, np.float64) * ((high - low) / (count + 2)) + low)
    edges = p.floor((size + 1) * hertz / _double(rate))
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], p.iota(size // 2 + 1, np.float64)[:, None]
    slope = p.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return convert(p.where(p.equal(bins, centre), 1, p.maximum(slope, 0)), dtype_of(output_datatype))


def _double(x: Value) -> Value:
    return p.reshape(convert(x, np.float64), ())


def _parts(x: Value) -> list[Value]:
    if int(x.shape[-1]) not in (1, 2):
        raise ModelError(f"the last axis of a signal has 1 or 2 elements, unlike {x.type}")
    return unstack(x, -1)


def _spectrum(parts: Sequence[Value], onesided: int, inverse: int = 0) -> list[Value]:
    count = int(parts[0].shape[-1]) // 2 + 1 if onesided else None
    return list(signal.fft(parts[0], parts[1] if len(parts) > 1 else None, bool(inverse), count))


def _cosine_window(size: Value, weights: Sequence[float], periodic: int = 1, output_datatype: int = 1) -> Value:
    dtype = dtype_of(output_datatype)
    work = np.float64 if dtype == np.float64 else np.float32
    steps = p.iota(p.size_from(size), work)
    angle = steps * (math.tau / (p.cast(size, work) - (0 if periodic else 1)))
    total = sum((weight * p.cos(angle * i) for i, weight in enumerate(weights[1:], 1)), p.constant(weights[0], work))
    return convert(total, dtype)

"""Functions of one quantised number as tables, filled when the model is compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from strop.formats.tflite.operators.scaling import scale_of, zero_of
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers import fixed_functions
from strop.operators.numbers.fixed_point import round_half_away
from strop.operators.numbers.quantized import dequantize, saturate

Function = Callable[[Value], Value]
SEGMENTS = 512  # of a 16-bit table


def tabulate(x: Value, function: Function) -> Value:
    """`function(x)` for an 8-bit or 16-bit `x`, by working it out for every bit pattern."""
    index = np.dtype(f"u{x.dtype.itemsize}")
    patterns = np.arange(256**index.itemsize, dtype=index).view(x.dtype)
    return p.take(function(p.constant(patterns, quantization=x.quantization)), p.bitcast(x, index))


def real_function(x: Value, output: Value, function: Function) -> Value:
    """A float32 function from one quantised tensor to another: exact on bytes, and interpolated on int16."""
    if x.dtype.itemsize > 1:
        table = segment_table(function, scale_of(x), zero_of(x), scale_of(output))
        return p.cast(interpolate(table, p.cast(x, np.int32)), output.dtype)

    def entry(stored: Value) -> Value:
        steps = p.round_half_away(function(dequantize(stored)) * (1 / scale_of(output)))
        return saturate(p.cast(steps + zero_of(output), np.int32), output.dtype)

    return tabulate(x, entry)


def segment_table(function: Function, scale: np.floating, zero_point: int, output_scale: np.floating) -> np.ndarray:
    """The ends of straight segments over the int16 range, in the scales' precision.

    Each end moves by half the error at its segment's middle, which halves the worst error.
    """
    real = type(scale)
    first, last = scale * real(-32768 - zero_point), scale * real(32767 - zero_point)
    step, gain = (last - first) / SEGMENTS, 65536 / (output_scale * 32767 - output_scale * -32768)
    points = first + np.arange(SEGMENTS + 1, dtype=real) * step
    with np.errstate(all="ignore"):
        ends, middles, end = (
            p.static(function(p.constant(at))) * gain for at in (points, points[:-1] + step / 2, last)
        )
        starts = round_half_away(ends[:-1]).astype(real)
        error = round_half_away((ends[1:] + starts) / 2) - round_half_away(middles)
        table = np.append(starts - np.nan_to_num(round_half_away(error / 2), posinf=0, neginf=0), round_half_away(end))
    return np.nan_to_num(table).clip(-32768, 32767).astype(np.int32)


def interpolate(table: np.ndarray, x: Value) -> Value:
    """A `segment_table` at int32 lanes that hold int16 values."""
    return (fixed_functions.interpolate(p.constant(table), (x >> 7) + SEGMENTS // 2, x, 7) + 64) >> 7


def stepwise_sigmoid(x: Value) -> Value:
    """The logistic function, rounded at the steps where LiteRT rounds."""
    return 1 / (1 + p.exp(-x))


def sigmoid16(x: Value) -> Value:
    """The logistic function in Q0.15, of int32 lanes in units of 1 / (3 * 4096)."""
    upper = _upper_half(abs(x), 9, 0x7FFF << 10)
    return p.where(x >= 0, upper + 512, 2**25 + 511 - upper) >> 10


def tanh16(x: Value) -> Value:
    """tanh in Q0.15, from the table of `sigmoid16`, since tanh(x) = 2 * sigmoid(2 * x) - 1."""
    upper = _upper_half(abs(x), 8, 0xFFFF << 8) - 2**23
    return p.where(x >= 0, upper + 128, 127 - upper) >> 8


def _upper_half(x: Value, bits: int, limit: int) -> Value:
    index = x >> bits
    line = fixed_functions.interpolate(p.constant(_sigmoid_table()), index, x, bits)
    return p.where(index >= 255, limit, line)


@cache
def _sigmoid_table() -> np.ndarray:
    """sigmoid(i / 24) in Q0.16, each moved by half the error at the middle of the segment after it."""
    curve = 65536 / (1 + np.exp(-np.arange(511) / 48))
    starts, middles, ends = curve[:-1:2], curve[1::2], curve[2::2]
    return np.append(np.rint(starts + (middles - (starts + ends) / 2) / 2), 65535).astype(np.int32)

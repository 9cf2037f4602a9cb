"""Noise, sampling and dropout."""

from __future__ import annotations

import zlib
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import exact_operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Shape, TensorType, Value
from strop.operators import primitives as p
from strop.operators.numbers.narrow_types import convert, widen
from strop.operators.tape import assume_at_least, current
from strop.operators.tensors.randomness import Generator


@exact_operator
def RandomUniform(*, shape: Shape, dtype: int = 1, **attrs: float) -> Value:
    return _uniform(shape, dtype_of(dtype), **attrs)


@exact_operator
def RandomUniformLike(x: Value, *, dtype: int | None = None, **attrs: float) -> Value:
    return _uniform(x.shape, _result_type(x, dtype), **attrs)


@exact_operator
def RandomNormal(*, shape: Shape, dtype: int = 1, **attrs: float) -> Value:
    return _normal(shape, dtype_of(dtype), **attrs)


@exact_operator
def RandomNormalLike(x: Value, *, dtype: int | None = None, **attrs: float) -> Value:
    return _normal(x.shape, _result_type(x, dtype), **attrs)


@exact_operator
def Bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    drawn = _generator(seed).uniform(x.shape, double=x.dtype == np.float64)
    return convert(drawn < convert(x, drawn.dtype), _result_type(x, dtype))


@exact_operator
def Multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    if logits.rank != 2 or dtype_of(dtype) not in (np.int32, np.int64):
        raise ModelError(f"draws int32 or int64 from a matrix, not {dtype_of(dtype).name} from {logits.type}")
    assume_at_least(logits.shape[1], 1, "there are no classes to draw")
    assume_at_least(sample_size, 1, f"sample_size must be positive, not {sample_size}")
    return _generator(seed).multinomial(widen(logits), sample_size, dtype_of(dtype))


def _uniform(shape: Shape, dtype: np.dtype, low: float = 0.0, high: float = 1.0, seed: float | None = None) -> Value:
    return convert(_generator(seed).uniform(shape, double=dtype == np.float64) * (high - low) + low, dtype)


def _normal(shape: Shape, dtype: np.dtype, mean: float = 0.0, scale: float = 1.0, seed: float | None = None) -> Value:
    return convert(_generator(seed).normal(shape) * scale + mean, dtype)


def _result_type(x: Value, dtype: int | None) -> np.dtype:
    return x.dtype if dtype is None else dtype_of(dtype)


def _generator(seed: float | None) -> Generator:
    """The current node's generator, which is named after it so that an unrolled loop draws from one stream."""
    name = current().context.layer
    return Generator(f"random:{name}", zlib.crc32(repr(seed).encode()), seeded=seed is not None)


@exact_operator
def Dropout(
    x: Value, ratio: Any = None, training: Value | None = None, *, seed: int | None = None, opset: int
) -> list[Value]:
    if training is None or not p.static(training) or not (rate := 0.5 if ratio is None else float(p.static(ratio))):
        return [x, p.full(x.shape, 1, bool if opset >= 10 else x.dtype)]
    if seed is None:
        kept = _generator(None).uniform(x.shape) >= rate
    else:
        (kept,) = p.host(partial(_dropout_mask, rate, seed), [x], [TensorType(bool, x.shape)])
    return [convert(p.where(kept, widen(x) * (1 / (1 - rate)), 0), x.dtype), kept]


def _dropout_mask(rate: float, seed: int, x: np.ndarray) -> np.ndarray:
    """NumPy's generator, seeded afresh for each run, as in ONNX's reference."""
    return np.random.RandomState(seed % 2**32).uniform(size=x.shape) >= rate

"""Dropout, noise, and the steps of the optimisers."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.formats.onnx.operators.define import choice, define, exact_operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Shape, TensorType, Value, Variable
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.narrow_types import convert, widen
from strop.operators.tape import current

optimizer = partial(define, domain="ai.onnx.preview.training")


@exact_operator
def Dropout(
    x: Value, ratio: Any = None, training: Value | None = None, *, seed: int | None = None, opset: int
) -> list[Value]:
    if training is None or not p.static(training) or not (rate := 0.5 if ratio is None else float(p.static(ratio))):
        return [x, p.full(x.shape, 1, bool if opset >= 10 else x.dtype)]
    (kept,) = p.host(partial(_dropout_mask, rate, seed), [x], [TensorType(bool, x.shape)])
    return [convert(p.where(kept, widen(x) * (1 / (1 - rate)), 0), x.dtype), kept]


def _dropout_mask(rate: float, seed: int | None, x: np.ndarray) -> np.ndarray:
    """NumPy's generator, seeded afresh for each run, as in ONNX's reference."""
    return np.random.RandomState(None if seed is None else seed % 2**32).uniform(size=x.shape) >= rate


@exact_operator
def RandomNormal(*, shape: Shape, dtype: int = 1, **distribution: float) -> Value:
    return convert(_normal(shape, **distribution), dtype_of(dtype))


@exact_operator
def RandomNormalLike(x: Value, *, dtype: int | None = None, **distribution: float) -> Value:
    return convert(_normal(x.shape, **distribution), x.dtype if dtype is None else dtype_of(dtype))


def _normal(shape: Shape, mean: float = 0.0, scale: float = 1.0, seed: float | None = None) -> Value:
    """Box-Muller on hashed positions. The key is state, so each run differs and `reset` starts over."""
    name = current().context.fresh_name()
    key = Variable(f"noise{name}", np.array(zlib.crc32(str(name if seed is None else seed).encode()), np.uint32))
    first = p.read_state(key)
    p.write_state(key, first + 2)
    places = _hash(p.iota(product(shape), np.uint32))
    u, v = ((p.cast(_hash(places + _hash(first + i)) >> 9, np.float32) + 0.5) * 2.0**-23 for i in (0, 1))
    return p.reshape(p.sqrt(p.log(u) * -2) * p.cos(v * math.tau) * scale + mean, shape)


def _hash(x: Value) -> Value:
    """The finaliser of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> shift) * factor
    return x ^ x >> 16


def _each(update: Callable[..., Sequence[Value]], tensors: Sequence[Value], kinds: int) -> list[Value]:
    """Inputs and outputs list every tensor of one kind (weights, gradients, ...), then every one of the next."""
    count = len(tensors) // kinds
    results = [update(*tensors[i::count]) for i in range(count)]
    return [value for kind in zip(*results) for value in kind]


@optimizer
def Adagrad(
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def update(x: Value, gradient: Value, squares: Value) -> list[Value]:
        gradient = gradient + x * norm_coefficient
        squares = squares + gradient * gradient
        decayed = p.cast(rate, x.dtype) / (1 + p.cast(step, x.dtype) * decay_factor)
        return [x - decayed * gradient / (p.sqrt(squares) + epsilon), squares]

    return _each(update, tensors, 3)


@optimizer
def Adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def update(x: Value, gradient: Value, velocity: Value, squares: Value) -> list[Value]:
        gradient, count = gradient + x * norm_coefficient, p.cast(step, x.dtype)
        velocity = velocity * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        adjusted = p.cast(rate, x.dtype) * p.where(step > 0, p.sqrt(1 - beta**count) / (1 - alpha**count), 1)
        moved = x - adjusted * velocity / (p.sqrt(squares) + epsilon)
        return [moved * (1 - norm_coefficient_post), velocity, squares]

    return _each(update, tensors, 4)


@optimizer
def Momentum(
    rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    def update(x: Value, gradient: Value, velocity: Value) -> list[Value]:
        gradient = gradient + x * norm_coefficient
        velocity = velocity * alpha + p.where(step > 0, gradient * beta, gradient)
        direction = choice("mode", mode, {"standard": velocity, "nesterov": gradient + velocity * alpha})
        return [x - p.cast(rate, x.dtype) * direction, velocity]

    return _each(update, tensors, 3)

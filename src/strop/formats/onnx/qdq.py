"""Floats that are known to be integers times a scale.

A QDQ model says "dequantise, compute in float, quantise". Here each such float remembers its integers, so that the
next operator can use those instead. The graph stays as it was read, and floats that nothing uses are never computed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators import quantized
from strop.operators.overloads import matmul
from strop.operators.tape import current


@dataclass(frozen=True)
class Steps:
    """`(stored - zero) * scale`. `scale` is float32; it and `zero` broadcast against `stored`."""

    stored: Value
    scale: Value
    zero: Value

    @property
    def is_bytes(self) -> bool:
        return self.stored.dtype.itemsize == 1

    @property
    def per_tensor(self) -> bool:
        return self.scale.rank == self.zero.rank == 0

    @property
    def keeps_order(self) -> bool:
        """Whether a larger integer is known to mean a larger number."""
        return self.scale.data is not None and bool((self.scale.data > 0).all())

    def scales_only(self, axis: int) -> bool:
        """Whether the scale is the same everywhere but along `axis`."""
        axis = p.axis_of(axis, self.stored.rank) - self.stored.rank
        return all(dim == 1 for i, dim in enumerate(self.scale.shape, -self.scale.rank) if i != axis)

    def means(self, scale: Value, zero: Value, dtype: DTypeLike) -> bool:
        """Whether the integers are already those that this quantisation gives."""
        return self.stored.dtype == dtype and _same(self.scale, scale) and _same(self.zero, zero)

    def centered(self) -> Value:
        return quantized.centered(self.stored, self.zero)

    def real(self) -> Value:
        return remember(quantized.dequantize(self.stored, self.scale, self.zero), self)

    def holding(self, stored: Value) -> Steps:
        return replace(self, stored=stored)

    def transposed(self, wanted: object = True) -> Steps:
        """A matrix transposed, if `wanted`."""
        if not wanted:
            return self
        parts = (self.stored, self.scale, self.zero)
        return Steps(*[p.transpose(x[None] if x.rank == 1 else x, (1, 0)) if x.rank else x for x in parts])


def steps(stored: Value, scale: Value | None, zero: Value | None = None) -> Steps:
    """Integers with the file's parameters, of which either may be left out."""
    if stored.dtype.kind not in "iu":
        raise ModelError(f"expected quantised integers, not {stored.type}")
    scale = p.constant(1, np.float32) if scale is None else p.cast(_scalar_if_single(scale), np.float32)
    return Steps(stored, scale, p.constant(0, stored.dtype) if zero is None else _scalar_if_single(zero))


def _scalar_if_single(x: Value) -> Value:
    return p.reshape(x, ()) if x.size == 1 else x


def remember(x: Value, *terms: Steps) -> Value:
    """Note that `x` is the sum of `terms`."""
    current().context.shared["steps", x] = terms
    return x


def _terms(x: Value | None) -> tuple[Steps, ...]:
    return current().context.shared.get(("steps", x), ())


def recall(x: Value | None) -> Steps | None:
    terms = _terms(x)
    return terms[0] if len(terms) == 1 else None


def recall_bytes(x: Value | None) -> Steps | None:
    """The bytes behind `x`, if they have one scale and one zero point."""
    found = recall(x)
    return found if found and found.is_bytes and found.per_tensor else None


def quantize(x: Value, scale: Value, zero: Value) -> Value:
    """`x` as integers of the type of `zero`, from its own integers where it has them."""
    scale, zero = p.cast(_scalar_if_single(scale), np.float32), _scalar_if_single(zero)
    terms = _terms(x)
    if len(terms) == 1 and terms[0].means(scale, zero, zero.dtype):
        return terms[0].stored
    joined = x.producer if x.op == "concat" and scale.rank == zero.rank == 0 else None
    if joined and any(map(recall_bytes, joined.inputs)):  # each part can then be requantised where it is made
        return p.concat([quantize(part, scale, zero) for part in joined.inputs], joined.attrs["axis"])
    if not terms or (len(terms) == 1 and terms[0].is_bytes):
        return quantized.round_into(x / scale, zero, zero.dtype)
    if len(terms) == 1:
        return quantized.requantize_float(terms[0].centered(), terms[0].scale / scale, zero, zero.dtype)
    parts = [p.cast(term.centered(), np.float32) * (term.scale / scale) for term in terms]
    return quantized.round_into(reduce(p.add, parts), zero, zero.dtype)


def quantize_dynamically(x: Value) -> Steps:
    """uint8 that just span `x` and zero."""
    low, high = p.minimum(p.reduce(x, "min", keepdims=False), 0), p.maximum(p.reduce(x, "max", keepdims=False), 0)
    scale = p.where(p.equal(low, high), 1, (high - low) / 255)
    zero = quantized.round_into(-low / scale, 0, np.uint8)
    return Steps(quantized.round_into(x / scale, zero, np.uint8), scale, zero)


def multiply(a: Steps, b: Steps) -> Steps:
    """`np.matmul`, in int32. `a` may have a scale for each row, and `b` one for each column."""
    return steps(matmul(a.centered(), b.centered(), narrow=False), a.scale * b.scale)


def add(a: Value, b: Value) -> Value:
    """`a + b`. If both have bytes behind them, quantising it will take two products and no division."""
    first, second = recall_bytes(a), recall_bytes(b)
    return remember(a + b, first, second) if first and second else a + b


def whole_bias(bias: Value | None, scale: Value) -> Value | None:
    """The int32 behind a bias, if it has the scale of the sums that it joins."""
    found = recall(bias)
    if not found or found.stored.dtype != np.int32 or found.scale.data is None or scale.data is None:
        return None
    fits = np.allclose(found.scale.data.ravel(), scale.data.ravel(), rtol=1e-6, atol=0)
    return found.centered() if fits else None


def through_float(
    function: Callable[..., Value], operands: list[Steps], scale: Value, zero: Value | None = None
) -> Value:
    """What a QLinear operator means: `function` between dequantising and quantising."""
    result = function(*[operand.real() for operand in operands])
    return quantize(result, scale, p.constant(0, operands[0].stored.dtype) if zero is None else zero)


def _same(a: Value, b: Value) -> bool:
    return a is b or (a.data is not None and b.data is not None and np.array_equal(a.data, b.data))

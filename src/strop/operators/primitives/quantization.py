"""Late primitives: the steps of quantised arithmetic, under their own names.

Writers and the choice of kernels read a node's operands and attributes, so none has to know how a step is spelt. The
spelling is in `EXPANSIONS`, in plain elementwise primitives; it is also the node's NumPy meaning.

| Primitive | Meaning |
|---|---|
| `center(stored, zero)` | `stored - zero`, in a type that holds it |
| `requantize(total, scale, zero)` | `total * scale` in the scale's float type, rounded, plus `zero`, saturated |
| `rescale(x, multiplier, first, second)` | `x * multiplier`, shifted right and rounded twice |
| `saturate(x, zero)` | `x + zero`, held from `low` to `high`, and narrowed |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from strop.ir import TensorType, Value
from strop.operators.primitives import elementwise as e
from strop.operators.registry import PRIMITIVES, Primitive, apply, constant, is_zero
from strop.operators.sizes.follow import known
from strop.operators.tape import Context, recording

Ties = Literal["even", "away", "up"]
EXPANSIONS: dict[str, Callable[..., Value]] = {}


def _late(expand: Callable[..., Value]) -> Callable[..., Value]:
    """Define a primitive by its expansion. The result has the type `dtype`, or else that of the first operand."""

    def infer(*types: TensorType, dtype: Any = None, **attrs: Any) -> TensorType:
        return TensorType(dtype or types[0].dtype, e.broadcast_shapes(*[type.shape for type in types]))

    def compute(*arrays: np.ndarray, **attrs: Any) -> Any:
        with recording(Context(folds_all=True)):
            return expand(*map(constant, arrays), **attrs).data

    def function(*operands: Value, **attrs: Any) -> Value:
        if all(known(x) is not None for x in operands):
            return expand(*operands, **attrs)
        return apply(expand.__name__, *operands, **attrs)

    PRIMITIVES[expand.__name__], EXPANSIONS[expand.__name__] = Primitive("elementwise", infer, compute), expand
    return function


@_late
def center(stored: Value, zero: Value, *, dtype: np.dtype) -> Value:
    zero = e.cast(zero, dtype)
    return e.cast(stored, dtype) - zero


@_late
def requantize(total: Value, scale: Value, zero: Value, *, dtype: np.dtype, low: int, high: int, ties: Ties) -> Value:
    steps = e.cast(total, scale.dtype) * scale
    return round_into(steps if ties == "even" else e.round_half_away(steps), zero, dtype, low, high)


@_late
def rescale(x: Value, multiplier: Value, first: Value, second: Value, *, ties: Ties) -> Value:
    """An integer total times a multiplier, shifted right with two roundings.

    The first rounding takes ties up. `ties` is for the second.
    """
    return divide_by_power(e.mul_shift(x, multiplier, first), second, ties == "up")


@_late
def saturate(x: Value, zero: Value, *, dtype: np.dtype, low: int, high: int) -> Value:
    return _held(x if is_zero(zero) else x + e.cast(zero, x.dtype), dtype, low, high)


def _held(x: Value, dtype: np.dtype, low: int, high: int) -> Value:
    own = np.iinfo(x.dtype)
    return e.cast(e.clamp(x, low if low > own.min else None, high if high < own.max else None), dtype)


def round_into(steps: Value, zero_point: Value, dtype: np.dtype, low: int, high: int) -> Value:
    wide = np.int32 if dtype.itemsize < 4 else np.int64
    zero = e.cast(zero_point, wide)
    if zero.data is None and dtype.itemsize == 1 and zero_point.dtype == dtype:
        # Constant bounds tell kernels that the conversion cannot overflow.
        return _held(e.cast(e.round_even(e.clamp(steps, -256.0, 256.0)), wide) + zero, dtype, low, high)
    held = e.clamp(steps, e.cast(low - zero, steps.dtype), e.cast(high - zero, steps.dtype))
    result = e.cast(e.round_even(held), wide) + zero
    return e.cast(result if wide == np.int32 else e.clamp(result, low, high), dtype)


def divide_by_power(x: Value, exponent: Value, ties_up: bool) -> Value:
    rounds = e.minimum(exponent, 1)
    if is_zero(rounds):
        return x
    always = rounds.data is not None and rounds.data.all()
    if not ties_up:
        x = x + (x >> 31 if always else x >> 31 & -rounds)
    # Shifting in two steps keeps the rounding constant from overflowing.
    last = 1 if always else rounds
    return ((x >> exponent - last) + last) >> last

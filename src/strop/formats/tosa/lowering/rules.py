"""What lowering rules share.

A rule is given a primitive node and its inputs. It returns the same result made of TOSA operators and simpler
primitives, or `None` to leave the node to the next rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import record

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, list[Callable[..., Any]]] = {}
STORED = {"uint8": "int8", "uint16": "int16", "uint32": "int32", "int64": "int32"}
TYPES = ("bool", "int8", "int16", "int32", "float16", "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def rule(*ops: str) -> Callable[[F], F]:
    """Rules for one operator are tried in the order in which they are defined."""

    def register(function: F) -> F:
        for op in ops:
            RULES.setdefault(op, []).append(function)
        return function

    return register


def stored(dtype: np.dtype) -> np.dtype:
    """TOSA's type for this one. Unsigned integers keep their bits, and int64 is narrowed."""
    if dtype.name not in (*STORED, *TYPES):
        raise ModelError(f"the type {dtype.name}")
    return np.dtype(STORED.get(dtype.name, dtype))


def emit(op: str, inputs: Sequence[Value], dtype: DTypeLike, shape: Any, **attrs: Any) -> Value:
    return record(f"tosa.{op}", inputs, [TensorType(dtype, shape)], attrs)[0]


def single(number: Any, dtype: DTypeLike) -> Value:
    return p.constant([number], dtype)


def operands(x: Value, op: str) -> list[Any]:
    """The inputs of the node that gives `x` if it is an `op`, else an empty list."""
    return x.producer.inputs if x.producer and x.op == op else []


def uniform(x: Value) -> Any:
    """The number that fills a constant, else `None`."""
    return x.data.flat[0].item() if x.data is not None and x.size and (x.data == x.data.flat[0]).all() else None


def peel(x: Value, op: str, default: Any = None) -> tuple[Value, Any]:
    """`y` and the number `c` if `x` is `op(y, c)`, else `x` and `default`."""
    for y, c in filter(None, [operands(x, op)]):
        if uniform(c) is not None and y.shape == x.shape:
            return y, uniform(c)
    return x, default


def per_channel(constant: Value, x: Value) -> np.ndarray | None:
    """A constant that varies at most along the last axis of `x`, as a vector."""
    if constant.data is None or constant.rank > x.rank:
        return None
    varies = constant.size > 1
    return constant.data.ravel() if not varies or constant.size == constant.shape[-1] == x.shape[-1] else None

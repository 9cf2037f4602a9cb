"""What the rules for TOSA share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.formats.writing.driver import Format
from strop.formats.writing.rules import Rules
from strop.ir import Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.registry import record

TOSA = Format("TOSA", ("tosa.",), Rules(), open_sizes=False)
rule = TOSA.rules.rule

STORED = {"uint8": "int8", "uint16": "int16", "uint32": "int32", "int64": "int32"}
TYPES = ("bool", "int8", "int16", "int32", "float16", "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def stored(dtype: np.dtype) -> np.dtype:
    """TOSA's type for this one. Unsigned integers keep their bits, and int64 is narrowed."""
    if dtype.name not in (*STORED, *TYPES):
        raise ModelError(f"the type {dtype.name}")
    return np.dtype(STORED.get(dtype.name, dtype))


def emit(op: str, inputs: Sequence[Value], dtype: DTypeLike, shape: Any, **attrs: Any) -> Value:
    return record(f"tosa.{op}", inputs, [TensorType(dtype, shape)], attrs)[0]


def emit_for(node: Node, op: str, *inputs: Value, **attrs: Any) -> Value:
    """An operator with the result type of `node`."""
    return emit(op, inputs, node.output.dtype, node.output.shape, **attrs)


def single(number: Any, dtype: DTypeLike) -> Value:
    return p.constant([number], dtype)

"""The conversions that users expect of mixed operands. Primitives and decompositions make none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.ir import Expr, Value
from strop.operators import primitives as p
from strop.operators.numbers.quantized import dequantize

FLOAT32 = np.dtype(np.float32)


def peer_type(operands: Sequence[Any]) -> np.dtype | None:
    """The type that Python numbers take beside these operands: that of the first tensor's real values."""
    for operand in operands:
        if hasattr(operand, "dtype"):
            return FLOAT32 if getattr(operand, "quantization", None) else operand.dtype
    return None


def literal(numbers: Any, peer: np.dtype | None) -> np.ndarray:
    """Python numbers as an array: of the peer's type if that is of their kind or above, else of 32 bits."""
    array = np.asarray(numbers)
    kind = array.dtype.kind
    if peer is not None and kind in {"f": "fiub", "i": "iub", "u": "iub"}.get(peer.kind, ""):
        return np.asarray(numbers, peer)
    return np.asarray(numbers, {"f": np.float32, "i": np.int32}.get(kind))


def as_operand(item: Any, peer: np.dtype | None) -> Value:
    """A value, an array, a dimension or Python numbers as a value. A float64 array does not widen a narrower peer."""
    if isinstance(item, Value):
        return item
    if isinstance(item, Expr):
        return p.constant(item, np.int32)
    if not hasattr(item, "dtype") or (item.dtype == np.float64 and peer is not None):
        return p.constant(literal(item, peer).copy())
    return p.constant(np.array(item), quantization=getattr(item, "quantization", None))


def real(x: Value) -> Value:
    """The numbers that `x` stands for."""
    return dequantize(x) if x.quantization else x


def common_type(values: Sequence[Value]) -> np.dtype:
    """The widest float type among the values, if there is one; else NumPy's common type."""
    floats = [x.dtype for x in values if x.dtype.kind == "f"]
    return np.result_type(*(floats or [x.dtype for x in values]))


def promote(*operands: Any) -> list[Value]:
    """Real values of one type."""
    peer = peer_type([x for x in operands if isinstance(x, Value)])
    values = [real(as_operand(x, peer)) for x in operands]
    return [p.cast(x, common_type(values)) for x in values]

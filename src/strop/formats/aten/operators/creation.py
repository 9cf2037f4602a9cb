"""New tensors. Those that PyTorch leaves uninitialised are zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.formats.aten.operators.define import define, operand, operator
from strop.ir import Dim, Value
from strop.ir.dims import ceil_div
from strop.operators import primitives as p
from strop.operators.tape import assume_at_least


@operator("full")
def full(size: Sequence[Dim], fill_value: Any, *, dtype: np.dtype) -> Value:
    return p.broadcast_to(operand(fill_value, dtype), size)


@operator("full_like fill.Scalar fill.Tensor", sizes=False)
def full_like(x: Value, fill_value: Any, *, dtype: np.dtype) -> Value:
    return full(x.shape, fill_value, dtype=dtype)


define(lambda number, *, dtype: operand(number, dtype), "scalar_tensor", sizes=False)
define(
    lambda size, *layout, dtype: full(size, 0, dtype=dtype), "zeros empty.memory_format empty_strided empty_permuted"
)
define(lambda size, *, dtype: full(size, 1, dtype=dtype), "ones")
define(lambda x, *, dtype: full(x.shape, 0, dtype=dtype), "zeros_like empty_like zero")
define(lambda x, *, dtype: full(x.shape, 1, dtype=dtype), "ones_like")
define(lambda x, size, *, dtype: full(size, 0, dtype=dtype), "new_zeros new_empty")
define(lambda x, size, *, dtype: full(size, 1, dtype=dtype), "new_ones")
define(lambda x, size, fill_value, *, dtype: full(size, fill_value, dtype=dtype), "new_full")


@operator("arange.start arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, *, dtype: np.dtype) -> Value:
    """As in PyTorch, the steps are taken in 64 bits."""
    if isinstance(step, int) and not any(isinstance(each, float | Value) for each in (start, end)):
        span = end - start if step > 0 else start - end
        assume_at_least(span, 0, f"a range from {start} to {end} cannot have a step of {step}")
        count = ceil_div(span, abs(step))
    else:
        first, last, stride = (operand(each, np.dtype(float)) for each in (start, end, step))
        count = p.size_from(p.cast(p.ceil((last - first) / stride), np.int64))
    wide = np.dtype(float if dtype.kind == "f" else np.int64)
    return p.cast(p.iota(count), wide) * operand(step, wide) + operand(start, wide)


define(lambda end, *, dtype: arange(0, end, dtype=dtype), "arange")
define(lambda length, *, start, step: p.iota(length, np.int64) * step + start, "prims.iota.default")

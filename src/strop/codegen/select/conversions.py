"""Primitives that only code generation records. Each has a plain meaning, and tells later stages something more."""

from __future__ import annotations

import numpy as np

from strop.ir import TensorType
from strop.operators.registry import PRIMITIVES, Primitive


def _conversion(dtype: type) -> Primitive:
    return Primitive("conversion", lambda x: TensorType(dtype, x.shape), lambda x: x.astype(dtype))


PRIMITIVES["as_float"] = _conversion(np.float32)  # of small integers, where the sign of a zero does not matter
PRIMITIVES["whole"] = _conversion(np.int32)  # of floats known to be whole and in range
PRIMITIVES["store"] = Primitive("store", lambda x: x, lambda x: x)  # a dense copy, made as early as it can be
# Its operand, for a kernel that rounds it. No jump after it makes an earlier sum need to be exact.
PRIMITIVES["approximate"] = Primitive("approximate", lambda x: x, lambda x: x)
CONVERSIONS = ("as_float", "whole")

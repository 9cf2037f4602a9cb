"""`torch.special` and its like. Each is computed in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from strop.formats.aten.operators.define import define, operand
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers.activations import isinf
from strop.operators.numbers import special_functions as f


def _in_float64(function: Callable[..., Value], names: str) -> None:
    def apply(*args: Any, dtype: np.dtype) -> Value:
        return function(*[p.cast(operand(x, dtype), float) for x in args])

    define(apply, names, sizes=False)


def _bessel_i(order: int, x: Value) -> Value:
    return f.scaled_bessel_i(order, x) * p.exp(abs(x))


def polygamma(n: int, x: Value) -> Value:
    x = p.cast(x, float)
    if n < 2:
        return f.digamma(x) if n == 0 else f.trigamma(x)
    return f.hurwitz_zeta(p.constant(n + 1, float), x) * float((-1) ** (n + 1) * math.factorial(n))


define(polygamma, "polygamma")
_in_float64(f.erfc, "erfc")
_in_float64(f.erfcx, "special_erfcx")
_in_float64(f.erfinv, "erfinv")
_in_float64(f.ndtri, "special_ndtri")
_in_float64(f.log_ndtr, "special_log_ndtr")
_in_float64(f.lgamma, "lgamma")
_in_float64(f.digamma, "digamma")
_in_float64(f.hurwitz_zeta, "special_zeta special_zeta.self_scalar special_zeta.other_scalar")
_in_float64(partial(_bessel_i, 0), "i0 special_modified_bessel_i0")
_in_float64(partial(_bessel_i, 1), "special_i1 special_modified_bessel_i1")
_in_float64(partial(f.scaled_bessel_i, 0), "special_i0e")
_in_float64(partial(f.scaled_bessel_i, 1), "special_i1e")
_in_float64(lambda x: p.where(p.equal(x, 0), 1, p.where(isinf(x), 0, p.sin(x) / x)), "special_spherical_bessel_j0")

"""What each family of microkernels computes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from strop.kernels.loops import strategies
from strop.operators import primitives as p
from strop.operators.layers import activations


@dataclass(frozen=True)
class Family:
    """One operation that microkernels compute.

    `operator` and `oracle` take `arrays` operands of one length, then a number if there are `numbers` to try.
    """

    summary: str
    operator: Callable[..., Any]
    oracle: Callable[..., Any]  # in NumPy, on float64
    arrays: int = 1
    numbers: tuple[float, ...] = ()
    reduction: str = ""
    strategies: tuple[str, ...] = ()
    error: float = 0  # allowed for each unit of the result, or of a sum's terms


def _reduction(kind: Any, summary: str, oracle: Callable[..., Any], **details: Any) -> Family:
    return Family(summary, partial(p.reduce, kind=kind, keepdims=False), oracle, reduction=kind, **details)


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


_SLOPES = (0.01, -0.7, 0.0, 0.3, 1.3)
_BINARY: dict[str, tuple[str, Any, Any]] = {
    "add": ("x + {}", p.add, np.add),
    "sub": ("x - {}", p.sub, np.subtract),
    "mul": ("x * {}", p.mul, np.multiply),
    "div": ("x / {}", p.div, np.divide),
    "min": ("lesser of x and {}", p.minimum, np.minimum),
    "max": ("greater of x and {}", p.maximum, np.maximum),
}

FAMILIES = {
    "vlrelu": Family(
        "leaky ReLU of x with a slope",
        activations.leaky_relu,
        lambda x, slope: np.where(x < 0, x * slope, x),
        numbers=_SLOPES,
        strategies=strategies.LEAKY,
    ),
    "vrelu": Family("ReLU", activations.relu, lambda x: np.maximum(x, 0)),
    "vabs": Family("absolute value", p.absolute, np.abs),
    "vneg": Family("-x", p.neg, np.negative),
    "vsqr": Family("x * x", lambda x: x * x, np.square),
    "vsqrt": Family("square root", p.sqrt, np.sqrt),
    "vrndne": Family("round to nearest, ties to even", p.round_even, np.rint),
    "vrndz": Family("round toward zero", p.trunc, np.trunc),
    "vrndu": Family("round up", p.ceil, np.ceil),
    "vrndd": Family("round down", p.floor, np.floor),
    "vexp": Family("exponential", p.exp, np.exp, error=1e-6),
    "vlog": Family("natural logarithm", p.log, np.log, error=1e-6),
    "vsigmoid": Family("logistic function", p.sigmoid, lambda x: 1 / (1 + np.exp(-x)), error=1e-6),
    "vtanh": Family("hyperbolic tangent", p.tanh, np.tanh, error=1e-6),
    "vgelu": Family("GELU", activations.gelu, _gelu, error=1e-6),
    "vhswish": Family("hard swish", activations.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6, error=1e-6),
    **{f"v{name}": Family(text.format("y"), op, oracle, 2) for name, (text, op, oracle) in _BINARY.items()},
    **{f"v{name}c": Family(text.format("c"), op, oracle, 1, _SLOPES) for name, (text, op, oracle) in _BINARY.items()},
    "rmax": _reduction("max", "greatest element", np.max, strategies=strategies.EXTREMES),
    "rmin": _reduction("min", "least element", np.min, strategies=strategies.EXTREMES),
    "rsum": _reduction("sum", "sum of the elements", np.sum, error=2e-6),
}

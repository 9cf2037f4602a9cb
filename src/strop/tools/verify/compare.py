"""How far one array is from another, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from strop.ir import Value
from strop.tools.inputs import holds_arrays, is_quantized_type, without_objects

Tensors = dict[Value, np.ndarray]

FLOAT_TOLERANCE = 1e-4
# Peers compute these to an absolute accuracy, so where one is saturated throughout, its range is only their noise.
SIGMOIDS = ("onnx.Sigmoid", "tflite.LOGISTIC")


@dataclass(frozen=True)
class Difference:
    """The largest error in a tensor and the most that is allowed, in `unit`. `problem` says why they do not compare."""

    name: str
    error: float
    allowed: float
    unit: str = ""
    problem: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        unit = self.unit.removesuffix("s") if self.error == 1 else self.unit
        return self.problem or f"off by {self.error:.3g} {unit} ({self.allowed:.3g} allowed)"


def difference(
    name: str, actual: np.ndarray, expected: np.ndarray, steps: int = 0, op: str | None = None
) -> Difference:
    """How far two tensors differ.

    Floats agree within a share of the range, 8- and 16-bit integers within `steps`, and other integers exactly.
    """
    if holds_arrays(actual) or holds_arrays(expected):
        if mismatch := type_mismatch(name, actual, expected):
            return mismatch
        items = [difference(name, *pair, steps) for pair in zip(actual.flat, expected.flat)]
        return max(items, key=lambda each: (not each.passed, each.error))
    actual, expected = without_objects(actual), without_objects(expected)
    if actual.dtype.kind == expected.dtype.kind == "U" and actual.shape == expected.shape:
        return Difference(name, int(np.count_nonzero(actual != expected)), 0, "strings")
    if mismatch := type_mismatch(name, actual, expected):
        return mismatch
    error = float(errors(actual, expected).max(initial=0))
    if expected.dtype.kind in "iub":
        return Difference(name, error, steps if is_quantized_type(expected.dtype) else 0, "steps")
    allowed = 2 * float(np.finfo(np.float16).eps) if expected.dtype == np.float16 else FLOAT_TOLERANCE
    span = _range(expected)
    if op in SIGMOIDS:
        allowed = max(allowed, 2 * float(np.finfo(np.float32).eps) / span)
    return Difference(name, error / span, allowed, "of the range")


def worst_differences(
    pairs: Iterable[tuple[Tensors, Tensors]], steps: int, worst: dict[Value, Difference] | None = None
) -> dict[Value, Difference]:
    """Each tensor's largest difference over pairs of actual and expected tensors, merged into `worst`."""
    worst = {} if worst is None else worst
    for actual, expected in pairs:
        for value, array in actual.items():
            found = difference(value.name or repr(value.producer), array, expected[value], steps, value.op)
            worst[value] = max(worst.get(value, found), found, key=lambda each: each.error)
    return worst


def type_mismatch(name: str, actual: np.ndarray, expected: np.ndarray) -> Difference | None:
    if (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name):
        return None
    found, wanted = (f"{array.dtype.name}{list(array.shape)}" for array in (actual, expected))
    return Difference(name, math.inf, 0, problem=f"{found} where {wanted} was expected")


def errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Absolute errors: 0 between equal infinities or two NaNs, and infinite where only one side is NaN."""
    wide = complex if expected.dtype.kind == "c" else float
    with np.errstate(all="ignore"):
        a, b = actual.astype(wide), expected.astype(wide)
        gap = np.nan_to_num(abs(a - b), nan=math.inf, posinf=math.inf)
    if expected.dtype.kind in "iu":
        gap = np.maximum(gap, 1)  # float64 cannot tell large neighbours apart
    return np.where((actual == expected) | (np.isnan(a) & np.isnan(b)), 0, gap)


def _range(array: np.ndarray) -> float:
    values = np.r_[array.real.ravel(), array.imag.ravel()] if array.dtype.kind == "c" else array.astype(float)
    finite = values[np.isfinite(values)]
    return float(np.ptp(finite) or max(1, abs(finite[0]))) if finite.size else 1

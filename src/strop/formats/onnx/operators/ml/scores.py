"""What the models share: their input, their labels, and the transforms of their scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, define
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.classical.objects import OBJECT
from strop.operators.layers.normalization import softmax

ml_operator = partial(define, domain="ai.onnx.ml")
Numbers = np.ndarray | tuple[()]  # a list attribute, which may be left out


def as_rows(x: Value, dtype: DTypeLike = np.float32) -> Value:
    if x.rank not in (1, 2):
        raise ModelError(f"expected a row of features or a matrix of rows, not {x.type}")
    return p.cast(x if x.rank == 2 else x[None], dtype)


def listed(numbers: Numbers, names: Sequence[str]) -> np.ndarray:
    """Labels or categories, which one of two attributes has."""
    if not len(numbers) and not names:
        raise ModelError("lists neither integers nor strings")
    return np.array(names, OBJECT) if names else np.asarray(numbers, np.int64)


def labels_of(numbers: Numbers, names: Sequence[str]) -> Value:
    labels = listed(numbers, names)
    return p.constant(labels, labels.dtype)


def transformed(scores: Value, name: str) -> Value:
    """The scores after `post_transform`.

    A single column has no other class to compare with, and only "PROBIT" changes it.
    """
    function = choice("post_transform", name, TRANSFORMS)
    return function(scores) if scores.shape[1] != 1 or name == "PROBIT" else scores


def both_classes(score: Value, name: str, is_probability: bool) -> Value:
    """The two columns that a binary model's one column stands for."""
    choice("post_transform", name, TRANSFORMS)
    if name == "PROBIT":
        raise ModelError("post_transform cannot be PROBIT where one score stands for two classes")
    if is_probability and name != "LOGISTIC":
        return p.where(np.array([True, False]), 1 - score, score)
    pair = score * np.array([-1, 1], score.dtype)
    return p.sigmoid(pair) if name == "LOGISTIC" else pair


def _softmax_of_nonzero(x: Value) -> Value:
    top, counts = p.reduce(x, "max", [1]), abs(x) > 1e-7
    powers = p.where(counts, p.exp(x - top), 0)
    return p.where(counts, powers, x * p.exp(-top)) / p.reduce(powers, "sum", [1])


def _probit(x: Value) -> Value:
    """The probit, by Winitzki's approximation of the inverse of erf, as ONNX's reference has it."""
    centered, a = 2 * x - 1, 0.147
    logarithm = p.log((1 - centered) * (1 + centered))
    middle = 2 / (math.pi * a) + logarithm / 2
    size = p.sqrt(p.sqrt(middle * middle - logarithm / a) - middle) * math.sqrt(2)
    return p.where(centered < 0, -size, size)


# In the order of `TreeEnsemble`'s numbers for them.
TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "SOFTMAX": softmax,
    "LOGISTIC": p.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}

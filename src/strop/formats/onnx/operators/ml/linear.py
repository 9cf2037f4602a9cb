"""Linear models and support vector machines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice
from strop.formats.onnx.operators.ml.scores import Numbers, as_rows, both_classes, labels_of, ml_operator, transformed
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors.reductions import argmax

MOST_ROUNDS, TOLERANCE, LEAST_CHANCE = 100, 0.005, 1e-7  # of pairwise coupling, as in LIBSVM


@ml_operator
def LinearRegressor(
    x: Value, *, coefficients: np.ndarray, intercepts: Numbers = (), targets: int = 1, post_transform: str = "NONE"
) -> Value:
    return transformed(_linear(x, coefficients, targets, intercepts), post_transform)


@ml_operator
def LinearClassifier(
    x: Value,
    *,
    coefficients: np.ndarray,
    intercepts: Numbers = (),
    classlabels_ints: Numbers = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    scores = _linear(x, coefficients, len(intercepts) or int(labels.size), intercepts)
    if (scores.shape[1], labels.size) == (1, 2):
        chosen = p.cast(scores[:, 0] > 0, np.int32)
        return [p.take(labels, chosen), both_classes(scores, post_transform, is_probability=True)]
    assume_equal(scores.shape[1], labels.size, f"has {scores.shape[1]} scores for {labels.size} labels")
    return [p.take(labels, argmax(scores, 1)), transformed(scores, post_transform)]


@ml_operator
def SVMRegressor(
    x: Value,
    *,
    coefficients: np.ndarray,
    rho: np.ndarray,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    **kernel: Any,
) -> Value:
    score = _linear(_kernel(x, n_supports, **kernel) if n_supports else x, coefficients, 1, rho[:1])
    return p.where(score > 0, np.float32(1), -1) if one_class else score


@ml_operator
def SVMClassifier(
    x: Value,
    *,
    coefficients: np.ndarray,
    rho: np.ndarray,
    vectors_per_class: Numbers = (),
    prob_a: Numbers = (),
    prob_b: Numbers = (),
    classlabels_ints: Numbers = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **kernel: Any,
) -> list[Value]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    classes, count = int(labels.size), int(np.sum(vectors_per_class))
    if not count:
        scores = _linear(x, coefficients, classes, rho[:1])
        chosen = argmax(scores, 1)
        if classes == 2 and not len(prob_a):
            top = p.reduce(scores, "max", [1], keepdims=False)
            chosen = p.where(top >= 0.5 if (coefficients >= 0).all() else top > 0, 1, chosen)
        return [p.take(labels, chosen), transformed(scores, post_transform)]
    if len(vectors_per_class) != classes:
        raise ModelError(f"vectors_per_class has {len(vectors_per_class)} numbers for {classes} labels")
    # One machine decides between each pair of classes, by the support vectors of those two.
    first, second = np.triu_indices(classes, 1)
    rows, owners = coefficients.reshape(classes - 1, count), np.repeat(np.arange(classes), vectors_per_class)
    weights = np.where(owners == first[:, None], rows[second - 1], np.where(owners == second[:, None], rows[first], 0))
    scores = _linear(_kernel(x, count, **kernel), weights, len(first), rho[: len(first)])
    winners = p.where(scores > 0, first.astype(np.int32), second.astype(np.int32))
    votes = p.reduce(p.cast(p.equal(winners[:, :, None], p.iota(classes)), np.int32), "sum", [1], keepdims=False)
    if len(prob_a):
        chances = p.sigmoid(-(scores * np.asarray(prob_a) + np.asarray(prob_b)))
        scores = _coupled(p.clamp(chances, LEAST_CHANCE, 1 - LEAST_CHANCE), classes)
    elif classes == 2:
        return [p.take(labels, argmax(votes, 1)), both_classes(scores, post_transform, post_transform != "NONE")]
    return [p.take(labels, argmax(votes, 1)), transformed(scores, post_transform)]


def _linear(x: Value, coefficients: np.ndarray, count: int, intercepts: Numbers) -> Value:
    scores = as_rows(x) @ coefficients.reshape(count, -1).T.astype(np.float32)
    return scores + np.asarray(intercepts, np.float32) if len(intercepts) else scores


def _kernel(
    x: Value, count: int, *, support_vectors: np.ndarray, kernel_type: str = "LINEAR", kernel_params: Numbers = ()
) -> Value:
    """The kernel function of each row and each support vector, as [rows, support vectors]."""
    gamma, constant, degree = map(float, kernel_params if len(kernel_params) else (0, 0, 0))
    x, vectors = as_rows(x), np.ascontiguousarray(support_vectors.reshape(count, -1).T)
    assume_equal(x.shape[1], len(vectors), f"the support vectors have {len(vectors)} features, not {x.shape[1]}")

    def radial() -> Value:
        offsets = x[:, :, None] - vectors  # expanding the square into products would cancel digits
        return p.exp(p.reduce(offsets * offsets, "sum", [1], keepdims=False) * -gamma)

    kinds = {
        "LINEAR": lambda: x @ vectors,
        "POLY": lambda: (x @ vectors * gamma + constant) ** degree,
        "RBF": radial,
        "SIGMOID": lambda: p.tanh(x @ vectors * gamma + constant),
    }
    return choice("kernel_type", kernel_type, kinds)()


def _coupled(chances: Value, classes: int) -> Value:
    """Each class's probability, from the chance that the first of each pair wins (Wu, Lin and Weng's second method).

    Rows lie along the last axis, and each stops at its own round.
    """
    pairs, chances = np.zeros((classes, classes), np.int32), p.transpose(chances, (1, 0))
    pairs[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    above, diagonal = (mask[:, :, None] for mask in (np.tri(classes, dtype=bool).T, np.eye(classes, dtype=bool)))
    each = p.take(chances, pairs + pairs.T)
    losses = p.where(diagonal, 0, p.where(above, 1 - each, each))
    own = p.reduce(losses * losses, "sum", [1])
    matrix = p.where(diagonal, own, -losses * p.transpose(losses, (1, 0, 2)))

    def improve(i: Value, shares: Value, slopes: Value, level: Value) -> list[Value]:
        slope, curve = p.take(slopes, i), p.take(own, i)
        change = (level - slope) / curve
        grown = p.where(p.equal(p.iota(classes, i.dtype), i)[:, None], shares + change, shares)
        level = (level + change * (change * curve + 2 * slope)) / (1 + change) / (1 + change)
        return [grown / (1 + change), (slopes + change * p.take(matrix, i)) / (1 + change), level]

    def one_round(_: Value, shares: Value) -> list[Value]:
        slopes = p.reduce(matrix * shares, "sum", [1], keepdims=False)
        level = p.reduce(shares * slopes, "sum", [0])
        going = p.reduce(abs(slopes - level), "max", [0]) >= TOLERANCE / classes
        better = p.repeat(classes, improve, [shares, slopes, level])[0]
        return [p.reduce(going, "max", keepdims=False), p.where(going, better, shares)]

    start = p.full((classes, chances.shape[1]), 1 / classes, np.float32)
    return p.transpose(p.loop_while(p.constant(True), one_round, [start], p.constant(MOST_ROUNDS))[0], (1, 0))

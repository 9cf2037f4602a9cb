"""Losses, and the steps of the optimisers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from strop.formats.onnx.operators.define import choice, define, operator
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import normalization
from strop.operators.tensors import indexing

optimizer = partial(define, domain="ai.onnx.preview.training")


@operator
def NegativeLogLikelihoodLoss(
    x: Value, target: Value, weights: Value | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Value:
    counted = p.full(target.shape, True, bool) if ignore_index is None else p.not_equal(target, ignore_index)
    target = p.where(counted, target, 0)
    weight = p.where(counted, p.constant(1, x.dtype) if weights is None else indexing.gather(weights, target), 0)
    losses = p.where(counted, -indexing.gather_elements(x, target[:, None], 1)[:, 0] * weight, 0)
    total = p.reduce(losses, "sum", keepdims=False)
    mean = total / p.reduce(weight, "sum", keepdims=False)
    return choice("reduction", reduction, {"none": losses, "sum": total, "mean": mean})


@operator
def SoftmaxCrossEntropyLoss(scores: Value, labels: Value, weights: Value | None = None, **attrs: Any) -> list[Value]:
    logs = normalization.log_softmax(scores, 1)
    return [NegativeLogLikelihoodLoss(logs, labels, weights, **attrs), logs]


def _each(update: Callable[..., Sequence[Value]], tensors: Sequence[Value], kinds: int) -> list[Value]:
    """Apply an optimiser's update to each tensor.

    Inputs and outputs list every tensor of one kind (weights, gradients, ...), then every one of the next.
    """
    count = len(tensors) // kinds
    results = [update(*tensors[i::count]) for i in range(count)]
    return [value for kind in zip(*results) for value in kind]


@optimizer
def Adagrad(
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def update(x: Value, gradient: Value, squares: Value) -> list[Value]:
        gradient = gradient + x * norm_coefficient
        squares = squares + gradient * gradient
        decayed = p.cast(rate, x.dtype) / (1 + p.cast(step, x.dtype) * decay_factor)
        return [x - decayed * gradient / (p.sqrt(squares) + epsilon), squares]

    return _each(update, tensors, 3)


@optimizer
def Adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def update(x: Value, gradient: Value, velocity: Value, squares: Value) -> list[Value]:
        gradient, count = gradient + x * norm_coefficient, p.cast(step, x.dtype)
        velocity = velocity * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        adjusted = p.cast(rate, x.dtype) * p.where(step > 0, p.sqrt(1 - beta**count) / (1 - alpha**count), 1)
        moved = x - adjusted * velocity / (p.sqrt(squares) + epsilon)
        return [moved * (1 - norm_coefficient_post), velocity, squares]

    return _each(update, tensors, 4)


@optimizer
def Momentum(
    rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    def update(x: Value, gradient: Value, velocity: Value) -> list[Value]:
        gradient = gradient + x * norm_coefficient
        velocity = velocity * alpha + p.where(step > 0, gradient * beta, gradient)
        direction = choice("mode", mode, {"standard": velocity, "nesterov": gradient + velocity * alpha})
        return [x - p.cast(rate, x.dtype) * direction, velocity]

    return _each(update, tensors, 3)

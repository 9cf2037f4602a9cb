"""The operators of a decoding step. Each takes the new tokens, the number already seen, and its own operands.

The first five make the exported graph's inputs of the same names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.ir import Dim, Node, Value
from strop.operators import primitives as p
from strop.operators.numbers.narrow_types import convert
from strop.operators.registry import decomposition, dims_value
from strop.operators.tape import assume_at_least, assume_equal
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import update_slice


def operator(function: Callable[..., Any]) -> None:
    """Register `function` as the operator `step.NAME`."""

    def expand(node: Node, tokens: Value, past_length: Value, *inputs: Value) -> Any:
        return function(tokens, past_length.shape[1] - 1, *inputs, **node.attrs)

    decomposition(f"step.{function.__name__}")(expand)


@operator
def input_ids(tokens: Value, seen: Dim, dtype: np.dtype) -> Value:
    return p.cast(tokens, dtype)


@operator
def attention_mask(tokens: Value, seen: Dim, dtype: np.dtype) -> Value:
    return p.broadcast_to(p.constant(1, dtype), (1, seen + tokens.shape[1]))


@operator
def position_ids(tokens: Value, seen: Dim, dtype: np.dtype) -> Value:
    return p.reshape(p.iota(tokens.shape[1], dtype) + seen, tokens.shape)


@operator
def token_type_ids(tokens: Value, seen: Dim, dtype: np.dtype) -> Value:
    return p.broadcast_to(p.constant(0, dtype), tokens.shape)


@operator
def use_cache_branch(tokens: Value, seen: Dim, dtype: np.dtype) -> Value:
    return dims_value(np.array([seen], object), np.dtype(np.int64)) > 0


@operator
def past(tokens: Value, seen: Dim, cache: Value, axis: int) -> Value:
    """The part of the cache that holds the tokens seen."""
    return _start(cache, axis, seen)


@operator
def append(tokens: Value, seen: Dim, cache: Value, new: Value, axis: int) -> list[Value]:
    """The cache with `new` written after the tokens seen, and the part of it that is then in use."""
    updated = _written(cache, new, axis, seen)
    return [updated, _start(updated, axis, seen + new.shape[axis])]


@operator
def keep(tokens: Value, seen: Dim, cache: Value, present: Value, axis: int) -> Value:
    """The cache with the new tokens' part of `present`, a whole new cache that the graph has made."""
    end = seen + tokens.shape[1]
    assume_equal(present.shape[axis], end, "the cache does not grow by one place for each token")
    return _written(cache, shapes.slice_axis(present, axis, seen, tokens.shape[1]), axis, seen)


@operator
def shared(tokens: Value, seen: Dim, cache: Value, axis: int) -> Value:
    """The whole cache, which is known from here on to have room."""
    assume_at_least(cache.shape[axis], seen + tokens.shape[1], "the cache is full")
    return cache


@operator
def last(tokens: Value, seen: Dim, x: Value) -> Value:
    """The last position of `x`. A value of a lower rank is broadcast along the positions, so it stays whole."""
    return x if x.rank < 3 else shapes.slice_axis(x, -2, x.shape[-2] - 1, 1)


@operator
def logits(tokens: Value, seen: Dim, x: Value) -> Value:
    """One position's logits, as a float32 vector."""
    return convert(p.reshape(x, x.shape[-1:]), np.dtype(np.float32))


def _start(cache: Value, axis: int, count: Dim) -> Value:
    assume_at_least(cache.shape[axis], count, "the cache is full")
    return shapes.slice_axis(cache, axis, 0, count)


def _written(cache: Value, new: Value, axis: int, start: Dim) -> Value:
    return update_slice(cache, new, [start if each == axis else 0 for each in range(cache.rank)])

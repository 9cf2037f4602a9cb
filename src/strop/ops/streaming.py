"""Layers with state, which starts at zero. A traced model keeps it between runs; on arrays, an `ops.State` does.

Inside these bodies `state` is the name of the node's variable.
"""

from __future__ import annotations

from collections.abc import Sequence

from strop.errors import ModelError
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.layers import streaming
from strop.operators.tensors import shapes
from strop.ops.eager import State
from strop.ops.layers import dense
from strop.ops.tensors import Tensor
from strop.ops.wrapper import operator


@operator()
def fsmn(
    frame: Tensor,
    left: Tensor,
    right: Tensor,
    left_stride: int = 1,
    right_stride: int = 1,
    skip: int = 0,
    length: int | None = None,
    state: State | None = None,
) -> Tensor:
    """A feedforward sequential memory: [1, D] from filters [lo, D] and [ro, D] over the latest frames `h`.

    It is `h[(lo - 1) * ls] + sum(left[lo - 1 - k] * h[k * ls]) + sum(right[m] * h[lo * ls + m * rs])`. `h` has `length`
    rows, oldest first; by default just enough. The first `skip` frames do not enter it.
    """
    past, future = int(left.shape[0]), int(right.shape[0])
    needed = 1 + (past * left_stride + (future - 1) * right_stride if future else (past - 1) * left_stride)
    frame = p.reshape(frame, (1, left.shape[1]))
    return streaming.fsmn(frame, left, right, (left_stride, right_stride), skip, length or needed, str(state))


def _window(x: Value, weights: Value, bias: Value | None, length: int, state: State | None) -> Value:
    if x.rank != 3:
        raise ModelError(f"expected rows of shape [1, T, K], not {list(x.shape)}")
    rows = dense(shapes.squeeze(x, 0), weights)
    return streaming.latest_rows(rows if bias is None else rows + bias, length, str(state))


@operator()
def cache_conv1d(x: Tensor, weights: Tensor, bias: Tensor | None, length: int, state: State | None = None) -> Tensor:
    """A pointwise convolution of [1, T, K] by [M, K, 1]. Gives its latest `length` rows as [1, M, length]."""
    return p.transpose(_window(x, shapes.squeeze(weights, 2), bias, length, state), (1, 0))[None]


@operator()
def cache_matmul(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    axes: Sequence[int] = (0, 2, 1, 3),
    state: State | None = None,
) -> Tensor:
    """An attention cache: the latest L rows of `x @ weights.T + bias`, in `shape` [1, L, heads, d], transposed."""
    return p.transpose(p.reshape(_window(x, weights, bias, shape[1], state), shape), axes)

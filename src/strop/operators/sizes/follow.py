"""Follows a node whose operands are sizes, so that its result is an expression and needs no run to be known.

An exporter writes `x.reshape(b, ceil(t / 8), -1)`, for `x[b, t]`, as a chain of nodes:

    node          followed as          by
    Shape         [b, t]               a `dims` node, with which every chain starts
    Gather 1      t                    the primitive's meaning on dimensions (`arithmetic`)
    Cast, Div 8   the fraction t / 8   `fractions`, beside the nodes, in case the floats themselves are wanted
    Ceil, Cast    (t + 7) // 8         `fractions`, under a guard that t is small enough for float32 to be exact

So the `Reshape` gets a shape of expressions, and one plan serves every `t`. A chain that cannot be followed is computed
at the start of each call, and its result is one more symbol; `sources` then keeps whatever elements are still known.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.ir import Expr, TensorType, Value
from strop.ir.dims import is_static
from strop.operators.sizes import fractions
from strop.operators.sizes.arithmetic import FEW, LOGIC
from strop.operators.tape import holds

if TYPE_CHECKING:
    from strop.operators.registry import Primitive


def known(value: Value) -> np.ndarray | None:
    """The data of a constant, or an object array of dimensions, or `None` if only a run can tell."""
    if value.producer and value.op == "dims":
        return np.array(value.producer.attrs["dims"], object).reshape(value.shape)
    return value.data


def has_dims(data: Any) -> bool:
    """Whether an array, a number or nested sequences of them may hold an expression."""
    if isinstance(data, np.ndarray):
        return data.dtype == object
    return isinstance(data, Expr) or (isinstance(data, list | tuple) and any(map(has_dims, data)))


def follow(
    op: str, primitive: Primitive, inputs: Sequence[Value], type: TensorType, attrs: Mapping[str, Any]
) -> np.ndarray | None:
    """The node's result as an object array, or `None`: of dimensions for an integer type, of fractions for a float."""
    table = fractions.FRACTIONS.get()
    if not all(x.data is not None or x.op == "dims" or x in table for x in inputs):
        return None
    if not is_static(type.shape) or has_dims(list(attrs.values())):
        return None
    enters_floats = op == "cast" and type.dtype.kind == "f" and inputs[0].op == "dims"
    if enters_floats or any(x in table for x in inputs):
        if op == "gather" and inputs[1].data is None:
            return None
        move = partial(primitive.compute, **attrs) if primitive.family in ("movement", "gather") else None
        return fractions.follow(op, [fractions.Operand(x, known(x)) for x in inputs], type, move)
    return _on_integers(op, primitive, inputs, type, attrs)


def remember(result: Value, followed: np.ndarray) -> None:
    """Note what `follow` gave for a float result, which stays a node."""
    fractions.FRACTIONS.get()[result] = followed


def _on_integers(
    op: str, primitive: Primitive, inputs: Sequence[Value], type: TensorType, attrs: Mapping[str, Any]
) -> np.ndarray | None:
    if type.size > (4 * FEW if primitive.family == "movement" else FEW):
        return None  # positions, not a shape: a kernel computes them better than an expression for each
    on_dims = np.frompyfunc(LOGIC[op], len(inputs), 1) if op in LOGIC and type.dtype == bool else primitive.on_dims
    if on_dims is None or any(dtype.kind not in "iub" for dtype in (type.dtype, *[x.dtype for x in inputs])):
        return None
    dims = on_dims(*[np.asarray(known(x), object) for x in inputs], **attrs)
    if dims is None:
        return None
    dims = np.array(dims, object).reshape(type.shape)
    may_wrap = type.dtype.kind == "u" and not all(map(holds, dims.flat))
    return None if may_wrap else dims

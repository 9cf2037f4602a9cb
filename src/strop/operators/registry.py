"""The two kinds of operator, and how a node of each is applied.

A primitive has a shape rule and a NumPy meaning. Every other operator has a decomposition: a function that is
given the node and its inputs, and calls other operators.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from strop import limits
from strop.ir import Dim, Expr, Node, Quantization, Shape, TensorType, Value
from strop.ir.check import check_type
from strop.ir.dims import is_static, symbols_of
from strop.ir.inner import inner_symbols
from strop.ir.names import DataName
from strop.operators.sizes.broadcasting import is_one
from strop.operators.sizes.follow import follow, has_dims, remember
from strop.operators.tape import Tape, assume_at_least, current

F = TypeVar("F", bound=Callable[..., Any])
LARGE = 1 << 24  # bytes


@dataclass(frozen=True)
class Primitive:
    """`infer(*types, **attrs)` gives the result's type and `compute(*arrays, **attrs)` its value.

    `on_dims` is the meaning on object arrays of dimensions, where there is one; it may decline with `None`.
    """

    family: str
    infer: Callable[..., TensorType]
    compute: Callable[..., Any]
    on_dims: Callable[..., Any] | None = None
    folds: bool = True  # whether constant operands give a constant, and not only when everything is computed at once


PRIMITIVES: dict[str, Primitive] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
QUANTIZED_OPERATORS: set[str] = set()  # those that work on quantised tensors whose types do not say so


def decomposition(*names: str) -> Callable[[F], F]:
    """Register `function(node, *inputs)`, which returns a value or a sequence of them, as these operators."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def constant(data: Any, dtype: DTypeLike | None = None, quantization: Quantization | None = None) -> Value:
    """An array, or numbers, as a value. Symbolic dimensions may be among the numbers."""
    if dtype is not None and np.dtype(dtype).hasobject:  # strings, which are not to be taken for dimensions
        return Value(TensorType(object, np.shape(data)), data=np.asarray(data, object))
    if has_dims(data):
        return dims_value(np.array(data, object), np.dtype(dtype or np.int64))
    with np.errstate(all="ignore"):
        array = np.asarray(data, dtype)
    if array.ndim == 0 and quantization is None:
        return _scalar(array.dtype, array.tobytes())
    return Value(TensorType(array.dtype, array.shape, quantization), data=array)


def dims_value(dims: np.ndarray, dtype: np.dtype) -> Value:
    """A tensor whose elements are dimensions: a constant if none is symbolic."""
    if not any(isinstance(dim, Expr) for dim in dims.flat):
        return constant(dims.astype(np.int64).astype(dtype))
    return record("dims", [], [TensorType(dtype, dims.shape)], {"dims": tuple(dims.flat)})[0]


def is_zero(x: Value) -> bool:
    return x.data is not None and not x.data.any()


def apply(op: str, *inputs: Value, **attrs: Any) -> Value:
    """Apply a primitive: computed at once if its inputs are known, else recorded."""
    primitive = PRIMITIVES[op]
    type = primitive.infer(*[value.type for value in inputs], **attrs)
    check_type(type, f"the result of {op}")
    if op in ("broadcast_to", "iota") and _is_from_data(type.size):  # these take no memory, so no other check sees them
        assume_at_least(limits.max_tensor_bytes, type.nbytes, f"{type} is over strop.limits.max_tensor_bytes")
    if primitive.family == "elementwise" or op in ("broadcast_to", "contract"):
        matrix_axes = 2 if op == "contract" else 0
        inputs = tuple(_with_plain_ones(x, type.shape, matrix_axes) for x in inputs)
    folded = _fold(op, type, inputs, attrs)
    if folded is not None:
        return folded
    followed = follow(op, primitive, inputs, type, attrs)
    if followed is not None and type.dtype.kind != "f":
        return dims_value(followed, type.dtype)
    (result,) = record(op, inputs, [type], attrs)
    if followed is not None:
        remember(result, followed)
    return result


def record(op: str, inputs: Sequence[Value], types: Sequence[TensorType], attrs: dict[str, Any]) -> list[Value]:
    """Put a node on the tape. An equal pure node that is already there serves instead."""
    tape = current()
    if op not in PRIMITIVES and op != "dims":
        return _append(tape, op, inputs, types, attrs)
    key = (op, *inputs, *attrs.values())
    known = tape.known.get(key)
    if known and known[0].type != types[0]:  # seldom, so the slow hashing of types waits until here
        key = (*key, *types)
        known = tape.known.get(key)
    if not known:
        known = tape.known[key] = _append(tape, op, inputs, types, attrs)
    return known


def record_again(node: Node, inputs: Sequence[Value]) -> Value:
    """A primitive's result on these inputs. If they are its own, the node itself serves: graphs may share nodes."""
    tape, key = current(), (node.op, *inputs, *node.attrs.values())
    if key in tape.known:
        return record(node.op, inputs, [node.output.type], node.attrs)[0]
    if inputs != node.inputs:
        node = Node(node.op, list(inputs), [Value(node.output.type)], node.attrs, tape.context.layer)
    tape.append(node)
    tape.known[key] = node.outputs
    return node.outputs[0]


def _append(
    tape: Tape, op: str, inputs: Sequence[Value], types: Sequence[TensorType], attrs: dict[str, Any]
) -> list[Value]:
    node = Node(op, list(inputs), list(map(Value, types)), attrs, tape.context.layer)
    tape.append(node)
    return node.outputs


def _with_plain_ones(x: Value, result: Shape, matrix_axes: int) -> Value:
    """An operand with 1 for each expression that was taken for 1 in broadcasting, since kernels go by the shapes."""
    if x.shape == result or is_static(x.shape):
        return x
    sizes = list(x.shape)
    for axis in range(-x.rank, -matrix_axes):
        if isinstance(sizes[axis], Expr) and sizes[axis] != result[axis] and is_one(sizes[axis]):
            sizes[axis] = 1
    if tuple(sizes) == x.shape:
        return x
    return apply("slice", x, starts=(0,) * x.rank, sizes=tuple(sizes), steps=(1,) * x.rank)


def _is_from_data(dim: Dim) -> bool:
    return any(isinstance(name, DataName) for name in symbols_of([dim])) and not inner_symbols([dim])


def _fold(op: str, type: TensorType, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    """The result as a constant, if the operands are constants and it is worth keeping."""
    primitive = PRIMITIVES[op]
    for value in inputs:
        if value.data is None and value.op != "dims":
            return None
    if any(isinstance(dim, Expr) for dim in type.shape) or has_dims(list(attrs.values())):
        return None
    if type.size == 0:
        return constant(np.empty(type.shape, type.dtype), type.dtype, type.quantization)
    if type.nbytes > max(LARGE, 16 * sum(value.type.nbytes for value in inputs)) and not current().context.folds_all:
        return None  # cheaper to make when it is needed than to keep
    if all(value.data is not None for value in inputs) and (primitive.folds or current().context.folds_all):
        with np.errstate(all="ignore"):
            result = primitive.compute(*[value.data for value in inputs], **attrs)
        return constant(result, type.dtype, type.quantization)
    return None


@lru_cache(maxsize=4096)
def _scalar(dtype: np.dtype, data: bytes) -> Value:
    """Equal scalars are one value, so that nodes which use them can be shared."""
    return Value(TensorType(dtype, ()), data=np.frombuffer(data, dtype).reshape(()))

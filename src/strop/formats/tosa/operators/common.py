"""How a function becomes a TOSA operator, and the conventions that the families share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from strop.errors import ModelError
from strop.formats.tosa.legacy import FORMER_ATTRIBUTES
from strop.formats.tosa.schema import ATTRIBUTE_NAMES, attributes_of
from strop.ir import Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.numbers.narrow_types import convert, widen
from strop.operators.registry import decomposition

F = TypeVar("F", bound=Callable[..., Any])


def operator(*names: str, computes: bool = True) -> Callable[[F], F]:
    """Register `function(node, *inputs)`, and hold its results to the types that the program declares.

    An operator that `computes` is given bfloat16 and float8 operands as float32, and its results are rounded back.
    """

    def register(function: F) -> F:
        def checked(node: Node, *inputs: Value) -> list[Value]:
            _check_attributes(node)
            narrow = computes and not all(p.is_native(x.dtype) for x in inputs)
            results = function(node, *(map(widen, inputs) if narrow else inputs))
            results = [results] if isinstance(results, Value) else list(results)
            if len(results) != len(node.outputs):
                raise ModelError(f"gives {len(results)} results, not {len(node.outputs)}")
            if narrow:
                results = [convert(x, y.dtype) if x.dtype.kind == "f" else x for x, y in zip(results, node.outputs)]
            as_declared = all(x.shape == y.shape for x, y in zip(inputs, node.inputs))  # the user may override shapes
            for result, declared in zip(results, node.outputs):
                if result.dtype != declared.dtype or (as_declared and not _fits(result, declared.type)):
                    raise ModelError(f"gives {result.type}, but the program declares {declared.type}")
            return results

        decomposition(*[f"tosa.{name}" for name in names])(checked)
        return function

    return register


def _check_attributes(node: Node) -> None:
    """Refuse attributes that the operator does not take.

    MLIR lets a tool add attributes of its own, so only those that have meant something in TOSA are refused.
    """
    op = "tosa.conv2d" if node.op == "tosa.fully_connected" else node.op
    if stray := (node.attrs.keys() & (ATTRIBUTE_NAMES | FORMER_ATTRIBUTES)) - set(attributes_of(op)):
        raise ModelError(f"has no use for the attribute {', '.join(sorted(stray))}")
    if node.attrs.get("nan_mode", "IGNORE") not in ("PROPAGATE", "IGNORE"):
        raise ModelError(f"nan_mode cannot be {node.attrs['nan_mode']}")


def refuse_unless_zero(*operands: Value) -> None:
    """Refuse zero points and shifts that are not 0, on types where TOSA allows no others."""
    for x in operands:
        if x.data is not None and x.data.astype(np.float64).any():
            raise ModelError(f"a zero point or a shift must be 0 for these types, not {x.data.ravel()[0]}")


def _fits(result: Value, type: TensorType) -> bool:
    fixed = [(a, b) for a, b in zip(result.shape, type.shape) if isinstance(a, int) and isinstance(b, int)]
    return not type.ranked or (result.rank == len(type.shape) and all(a == b for a, b in fixed))


def ignores_nan(node: Node, x: Value) -> bool:
    return x.dtype.kind == "f" and node.attrs.get("nan_mode") == "IGNORE"


def reduce_extreme(node: Node, x: Value, kind: str, reduce: Callable[[Value], Value]) -> Value:
    """The result of `reduce`, which takes maxima or minima, under the node's rule for NaN."""
    if not ignores_nan(node, x):
        return reduce(x)
    worst, number = -np.inf if kind == "max" else np.inf, p.equal(x, x)
    found = reduce(p.where(number, p.constant(0, x.dtype), worst))
    return p.where(p.equal(found, 0), reduce(p.where(number, x, worst)), np.nan)


def unsigned(x: Value) -> Value:
    return p.bitcast(x, f"u{x.dtype.itemsize}")


def scalar(x: Value) -> Value:
    """A zero point or a shift, which TOSA passes as a tensor of one element."""
    return p.reshape(x, ())


def pairs(flat: Any) -> list[tuple[Any, Any]]:
    return list(zip(flat[::2], flat[1::2], strict=True))

"""How an ONNX operator is written: as a function named after it.

Inputs are positional, with `None` for one left out, and attributes are keywords, so a parameter that was an attribute
in one opset and is an input in another has one name. A function may also ask for `opset`, or for `outputs`, the
number of results that the node wants.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx import refusals
from strop.formats.onnx.operators import qdq_groups
from strop.ir import Dim, Node, Value
from strop.operators import primitives as p
from strop.operators.numbers.halves import is_half, stored_as, unrounded
from strop.operators.registry import DECOMPOSITIONS, QUANTIZED_OPERATORS

F = TypeVar("F", bound=Callable[..., Any])


def define(
    function: F,
    name: str = "",
    *,
    domain: str = "",
    widen: bool = True,
    containers: bool = False,
    quantized: bool = False,
) -> F:
    """Register `function` as the operator `name`, by default its own.

    With `widen`, it sees 16-bit floats as float32, and its float32 results go back to the first float input's type.
    Only with `containers` may an input be a sequence or an empty optional. A `quantized` one makes or takes
    quantised tensors.
    """

    def decompose(node: Node, *given: Value | None) -> Any:
        attrs, inputs = refusals.accepted(op, node.attrs, given)
        extras = {"opset": node.attrs.get("opset"), "outputs": len(node.outputs)}
        asked = _parameters(function)
        attrs = {key: attr for key, attr in (attrs | extras).items() if key not in extras or key in asked}
        if "**" not in asked and (unknown := attrs.keys() - asked):
            raise ModelError(f"the attribute {min(unknown)!r} is not supported")
        if not containers and any(x is not None and not x.type.ranked for x in inputs):
            raise ModelError("takes tensors, not sequences or empty optionals")

        def plain(*operands: Value | None) -> Any:
            return _in_float32(function, operands, attrs) if widen else function(*operands, **attrs)

        return qdq_groups.apply(plain, node, *inputs)

    op = ".".join(filter(None, ["onnx", domain, name or function.__name__]))
    DECOMPOSITIONS[op] = decompose
    if quantized:
        QUANTIZED_OPERATORS.add(op)
    return function


def operator(function: F) -> F:
    """An operator that computes."""
    return define(function)


def exact_operator(function: F) -> F:
    """An operator that only moves elements, or that minds their types itself."""
    return define(function, widen=False)


microsoft_operator = partial(define, domain="com.microsoft")
quantized_operator = partial(define, widen=False, quantized=True)
quantized_microsoft_operator = partial(microsoft_operator, quantized=True)


def dims(operand: Any) -> list[Dim]:
    """The numbers of an attribute or an input, symbolic where they come from shapes or data."""
    if not isinstance(operand, Value):
        return np.ravel(operand).tolist()
    return p.static_dims(_integers(operand))


def ints(operand: Any) -> list[int]:
    """The numbers of an attribute or an input. If only a run can tell, the model is specialised on them."""
    return p.static(_integers(operand)).ravel().tolist() if isinstance(operand, Value) else [*map(int, dims(operand))]


def _integers(x: Value) -> Value:
    if x.dtype.kind not in "iu":
        raise ModelError(f"expected integers, not {x.type}")
    return x


def distinct_axes(x: Value, axes: Any, count: int) -> list[int]:
    """The `count` distinct axes that an optional input names; by default the first ones."""
    chosen = [p.axis_of(axis, x.rank) for axis in (range(count) if axes is None else ints(axes))]
    if not len(chosen) == len(set(chosen)) == count:
        raise ModelError(f"expected {count} distinct axes, not {chosen}")
    return chosen


def choice(name: str, chosen: str, options: dict[str, Any]) -> Any:
    """What a string attribute selects."""
    if chosen not in options:
        raise ModelError(f"{name} must be one of {', '.join(options)}, not {chosen!r}")
    return options[chosen]


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    """The names of a function's parameters. "**" means that it hands other attributes on to another function."""
    parameters = inspect.signature(function).parameters.values()
    return frozenset("**" if each.kind == each.VAR_KEYWORD else each.name for each in parameters)


def _in_float32(function: Callable[..., Any], inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    if not any(x is not None and is_half(x.dtype) for x in inputs):
        return function(*inputs, **attrs)
    dtype = next(x.dtype for x in inputs if x is not None and (is_half(x.dtype) or x.dtype.kind == "f"))
    results = function(*map(unrounded, inputs), **attrs)
    results = [results] if isinstance(results, Value) else results
    return [stored_as(x, dtype) if x is not None and x.dtype == np.float32 else x for x in results]

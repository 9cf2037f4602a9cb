"""Registering the format's operators, with the types that the documentation lists for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Node, Value
from strop.operators.numbers.halves import is_half, stored_as, unrounded
from strop.operators.numbers.narrow_types import convert
from strop.operators.registry import F, decomposition

TYPES: dict[str, str] = {}
FLOATS, QUANTIZED, INTEGERS = "float32 float16 bfloat16", "int8 uint8 int16", "int32 int64"


def builtin(*names: str, types: str = "any") -> Callable[[F], F]:
    """Register `function(node, *inputs)`. A name is TFLite's, unless it starts with "circle."."""
    qualified = [name if name.startswith("circle.") else f"tflite.{name}" for name in names]
    TYPES.update(dict.fromkeys(qualified, types))
    return decomposition(*qualified)


def typed(name: str, *types: str, operand: int = 0, rounds: bool = True) -> Callable[[F], F]:
    """Register a builtin that takes these types as its main `operand`. It computes 16-bit floats in float32.

    LiteRT rounds those between operators, except where a sum takes in the operator before it: there `rounds` is false.
    """
    accepted = " ".join(types).split()

    def register(function: F) -> F:
        @builtin(name, types=" ".join(accepted))
        def checked(node: Node, *inputs: Any) -> Any:
            if inputs[operand].dtype.name not in accepted:
                raise ModelError(f"takes {', '.join(accepted)}, not {inputs[operand].dtype.name}")
            if rounds:
                inputs = tuple(convert(x, np.float32) if x is not None and is_half(x.dtype) else x for x in inputs)
            result = function(node, *map(unrounded, inputs))
            return _declared(result, node.output) if isinstance(result, Value) else result

        return function

    return register


def _declared(result: Value, output: Value) -> Value:
    if result.dtype == np.float32 and is_half(output.dtype):
        return stored_as(result, output.dtype)
    if result.dtype != output.dtype:
        raise ModelError(f"gives {result.dtype.name}, but its output is declared as {output.dtype.name}")
    return result

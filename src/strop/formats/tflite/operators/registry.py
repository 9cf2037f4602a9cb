"""Registering the format's operators, with the types that the documentation lists for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Node, Value
from strop.operators.narrow_types import convert
from strop.operators.registry import F, decomposition

TYPES: dict[str, str] = {}
FLOATS, QUANTIZED, INTEGERS = "float32 float16 bfloat16", "int8 uint8 int16", "int32 int64"


def builtin(*names: str, types: str = "any") -> Callable[[F], F]:
    """Register `function(node, *inputs)`. A name is TFLite's, unless it starts with "circle."."""
    qualified = [name if name.startswith("circle.") else f"tflite.{name}" for name in names]
    TYPES.update(dict.fromkeys(qualified, types))
    return decomposition(*qualified)


def typed(name: str, *types: str, operand: int = 0) -> Callable[[F], F]:
    """Register a builtin that takes these types as its main `operand`. It computes 16-bit floats in float32."""
    accepted = " ".join(types).split()

    def register(function: F) -> F:
        @builtin(name, types=" ".join(accepted))
        def checked(node: Node, *inputs: Any) -> Any:
            if inputs[operand].dtype.name not in accepted:
                raise ModelError(f"takes {', '.join(accepted)}, not {inputs[operand].dtype.name}")
            result = function(node, *[convert(x, np.float32) if x is not None and _is_half(x) else x for x in inputs])
            return _declared(result, node.output) if isinstance(result, Value) else result

        return function

    return register


def _declared(result: Value, output: Value) -> Value:
    if result.dtype == np.float32 and _is_half(output):
        return convert(result, output.dtype)
    if result.dtype != output.dtype:
        raise ModelError(f"gives {result.dtype.name}, but its output is declared as {output.dtype.name}")
    return result


def _is_half(x: Value) -> bool:
    return x.dtype.name in ("float16", "bfloat16")

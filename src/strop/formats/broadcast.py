"""Reshape the lower-rank operand of each elementwise operator, with 1s in front, to the other's rank."""

from __future__ import annotations

import numpy as np

from strop.formats.tosa.ranks import TOSA, Broadcasting, equalize_ranks, reshape_target
from strop.ir import Graph, Node, Value
from strop.operators.registry import PRIMITIVES, constant

TFLITE = """
    ADD SUB MUL DIV POW MAXIMUM MINIMUM FLOOR_DIV FLOOR_MOD SQUARED_DIFFERENCE PRELU EQUAL NOT_EQUAL LESS LESS_EQUAL
    GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR BITWISE_XOR RIGHT_SHIFT SELECT_V2
"""


def make_broadcastable(graph: Graph) -> Graph:
    """It knows the operators of TOSA and TFLite, and primitives."""
    elementwise = [name for name, primitive in PRIMITIVES.items() if primitive.family == "elementwise"]
    operators = TOSA | dict.fromkeys(elementwise, Broadcasting(None, _primitive))
    operators |= {f"tflite.{op}": Broadcasting(None, _tflite) for op in TFLITE.split()}
    return equalize_ranks(graph, operators)


def _primitive(x: Value, result: Value) -> Node:
    return Node("reshape", [x], [result], {"shape": result.shape})


def _tflite(x: Value, result: Value) -> Node:
    return Node("tflite.RESHAPE", [x, constant(reshape_target(result.shape), np.int32)], [result])

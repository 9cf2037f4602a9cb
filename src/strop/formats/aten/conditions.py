"""The sizes for which a program was exported, checked on every call.

PyTorch writes them as Python and SymPy expressions. They are parsed and interpreted here, and never evaluated.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.scalars import FUNCTIONS, as_scalar
from strop.ir import Node, Value, symbol
from strop.ir.dims import constant_term, evaluate, symbols_of
from strop.operators import primitives as p
from strop.operators.registry import decomposition

LONGEST = 10_000  # characters in an expression
LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")  # an array has no say in these
OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.USub: "neg", ast.Not: "sym_not", ast.And: "and_", ast.Or: "or_", ast.BitAnd: "and_"},
    **{ast.BitOr: "or_", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
BUILTINS = {"max": "sym_max", "min": "sym_min", "float": "sym_float", "int": "sym_int"}


class Size(NamedTuple):
    """An axis of an input, or an integer input itself, which is `factor * symbol + offset`."""

    position: int
    axis: int | None
    symbol: str
    factor: int
    offset: int


def linear_form(text: str) -> tuple[str, int, int]:
    """The symbol, factor and offset of an input's size, from SymPy's `srepr` of it."""

    def dimension(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if name.isidentifier():
                return symbol(name)
            case ast.Call(ast.Name("Integer"), [ast.Constant(int(number))]):
                return number
            case ast.Call(ast.Name("Integer"), [ast.UnaryOp(ast.USub(), ast.Constant(int(number)))]):
                return -number
            case ast.Call(ast.Name("Add"), terms):
                return sum(map(dimension, terms))
            case ast.Call(ast.Name("Mul"), factors):
                return math.prod(map(dimension, factors))
        raise ModelError(f"cannot read the size {text!r}")

    dim = dimension(_parse(text))
    if len(names := symbols_of([dim])) == 1:
        name, offset = names.pop(), constant_term(dim)
        factor = evaluate(dim, {name: 1}) - offset
        if factor > 0 and dim == symbol(name) * factor + offset:
            return name, factor, offset
    raise ModelError(f"an input's size, {dim}, is not a multiple of one symbol plus a number")


@decomposition("aten.require")
def require(node: Node, *inputs: Value) -> None:
    symbols: dict[str, Value] = {}
    for position, axis, name, factor, offset in node.attrs["sizes"]:
        x, what = inputs[position], repr(node.inputs[position].name)
        size, what = (x, what) if axis is None else (p.constant(x.shape[axis], np.int64), f"axis {axis} of {what}")
        if name not in symbols:
            symbols[name] = (size - offset) // factor
            least, most = node.attrs["ranges"].get(name, (None, None))
            if least is not None and least > 2:  # PyTorch traces with sizes from 2, and lets 0 and 1 through
                p.check(symbols[name] >= least, f"{what} was exported for {least * factor + offset} or more")
            if most is not None:
                p.check(symbols[name] <= most, f"{what} was exported for {most * factor + offset} at most")
        form = symbol(name) * factor + offset
        p.check(p.equal(size, symbols[name] * factor + offset), f"{what} was exported for sizes of the form {form}")
    named = {old.name: new for old, new in zip(node.inputs, inputs)}
    for text in node.attrs["guards"]:
        if not LAYOUT.search(text):
            p.check(p.cast(_interpret(_parse(text), named), bool), f"the program was exported for sizes where {text}")


def _parse(text: str) -> ast.expr:
    try:
        if len(text) <= LONGEST:
            return ast.parse(text.strip(), mode="eval").body
    except (RecursionError, SyntaxError, ValueError):
        pass
    raise ModelError(f"cannot read the expression {text[:80]!r}")


def _interpret(node: ast.expr, inputs: Mapping[str, Value]) -> Value:
    def function(operator: ast.AST) -> Callable[..., Value]:
        return FUNCTIONS[OPERATORS[type(operator)]]

    def values(*nodes: ast.expr) -> list[Value]:
        return [_interpret(each, inputs) for each in nodes]

    match node:
        case ast.Constant(int(number) | float(number)):
            return as_scalar(number)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
            return p.constant(_interpret(tensor, inputs).shape[axis], np.int64)
        case ast.Subscript() | ast.Attribute() if _input_name(node) in inputs:
            return inputs[_input_name(node)]
        case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
            return function(operator)(*values(operand))
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            return function(operator)(*values(left, right))
        case ast.BoolOp(operator, operands):
            return reduce(function(operator), values(*operands))
        case ast.Compare(left, operators, rights) if all(type(each) in OPERATORS for each in operators):
            sides = values(left, *rights)
            return reduce(p.bit_and, [function(each)(a, b) for each, a, b in zip(operators, sides, sides[1:])])
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands) if BUILTINS.get(name, name) in FUNCTIONS:
            return FUNCTIONS[BUILTINS.get(name, name)](*values(*operands))
    raise ModelError(f"cannot read {ast.unparse(node)!r} in a condition on the program's sizes")


def _input_name(node: ast.expr) -> str:
    """The name that PyTorch gives the input at a path such as `L['images'][0]`."""
    path = re.sub(r"^L(\['kwargs'\])?", "", ast.unparse(node))
    return "_".join(re.findall(r"\w+", path)).lower()

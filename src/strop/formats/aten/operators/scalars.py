"""Python's arithmetic on sizes and other numbers, which are values of rank 0 here, and assertions about them."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from strop.formats.aten.operators.define import define, operator
from strop.formats.aten.operators.elementwise import floor_divide
from strop.ir import Value
from strop.operators import primitives as p


def as_scalar(number: Any) -> Value:
    return number if isinstance(number, Value) else p.constant(number, type(number))


def _on_numbers(function: Callable[..., Value], least: Any = np.int64) -> Callable[..., Value]:
    """Operands take the widest of their types and `least`."""

    def promoted(*numbers: Any) -> Value:
        values = [as_scalar(each) for each in numbers]
        return function(*[p.cast(x, np.result_type(least, *[each.dtype for each in values])) for x in values])

    return promoted


def _to_integer(rounded: Callable[[Value], Value]) -> Callable[..., Value]:
    return _on_numbers(lambda x: p.cast(rounded(x), np.int64) if x.dtype.kind == "f" else x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": _on_numbers(p.add),
    "sub": _on_numbers(p.sub),
    "mul": _on_numbers(p.mul),
    "truediv": _on_numbers(p.div, float),
    "floordiv": _on_numbers(floor_divide),
    "mod": _on_numbers(lambda a, b: a % b),
    "pow": _on_numbers(lambda a, b: a**b),
    "neg": _on_numbers(p.neg),
    "pos": as_scalar,
    "abs": _on_numbers(p.absolute),
    "sym_max": _on_numbers(lambda *numbers: reduce(p.maximum, numbers)),
    "sym_min": _on_numbers(lambda *numbers: reduce(p.minimum, numbers)),
    "sym_sum": lambda numbers: reduce(FUNCTIONS["add"], numbers),
    "eq": _on_numbers(p.equal),
    "ne": _on_numbers(p.not_equal),
    "lt": _on_numbers(p.less),
    "le": _on_numbers(p.less_equal),
    "gt": _on_numbers(lambda a, b: a > b),
    "ge": _on_numbers(lambda a, b: a >= b),
    "and_": _on_numbers(p.bit_and, bool),
    "or_": _on_numbers(p.bit_or, bool),
    "sym_not": _on_numbers(p.bit_not, bool),
    "sym_ite": lambda truth, a, b: p.where(as_scalar(truth), as_scalar(a), as_scalar(b)),
    "sym_float": _on_numbers(lambda x: x, float),
    "sym_int": _to_integer(p.trunc),
    "trunc": _to_integer(p.trunc),
    "floor": _to_integer(p.floor),
    "ceil": _to_integer(p.ceil),
    "round": _to_integer(p.round_even),
    "sqrt": _on_numbers(p.sqrt, float),
    "sym_sqrt": _on_numbers(p.sqrt, float),
    "_sym_sqrt": _on_numbers(p.sqrt, float),
}
for name, function in FUNCTIONS.items():
    define(function, f"scalar.{name}", sizes=False)

define(lambda x, dim: p.constant(x.shape[dim], np.int64), "sym_size.int", exact=True)
define(lambda x: p.constant(x.size, np.int64), "sym_numel", exact=True)
define(lambda x: p.reshape(x, ()), "_local_scalar_dense item")
define(
    lambda *args, **kwargs: None,
    "_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size",
    exact=True,
    sizes=False,
)


@operator("_assert_scalar _assert_async _assert_async.msg", sizes=False)
def assert_true(truth: Any, assert_msg: str = "an assertion failed") -> None:
    p.check(p.cast(as_scalar(truth), bool), assert_msg)

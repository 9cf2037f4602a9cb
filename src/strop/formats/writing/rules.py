"""Rules for writing, and helpers for looking at the nodes before the one in hand.

A rule is given a primitive node and its inputs. It returns the same result made of the format's operators and simpler
primitives, or `None` to leave the node to the next rule. One that takes in later nodes returns a dict, which says what
stands for each of their results.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from strop.ir import Value
from strop.passes.rewrite import made_by

F = TypeVar("F", bound=Callable[..., Any])


class Rules(dict[str, list[Callable[..., Any]]]):
    def rule(self, *ops: str) -> Callable[[F], F]:
        """Rules for one operator are tried in the order in which they are defined."""

        def register(function: F) -> F:
            for op in ops:
                self.setdefault(op, []).append(function)
            return function

        return register


def operands(x: Value, op: str) -> list[Any]:
    """The inputs of the node that gives `x` if it is an `op`, else an empty list."""
    return node.inputs if (node := made_by(x, op)) else []


def uniform(x: Value) -> Any:
    """The number that fills a constant, else `None`."""
    return x.data.flat[0].item() if x.data is not None and x.size and (x.data == x.data.flat[0]).all() else None


def peel(x: Value, op: str, default: Any = None) -> tuple[Value, Any]:
    """`y` and the number `c` if `x` is `op(y, c)`, else `x` and `default`."""
    for y, c in filter(None, [operands(x, op)]):
        if uniform(c) is not None and y.shape == x.shape:
            return y, uniform(c)
    return x, default


def per_channel(constant: Value, x: Value) -> np.ndarray | None:
    """A constant that varies at most along the last axis of `x`, as a vector."""
    if constant.data is None or constant.rank > x.rank:
        return None
    varies = constant.size > 1
    return constant.data.ravel() if not varies or constant.size == constant.shape[-1] == x.shape[-1] else None

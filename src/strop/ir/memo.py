"""Remembered arithmetic on dimensions, since every layer of a model does the same on the same few expressions.

Results are kept by the identity of their operands: `==` would not do, since it ignores the symbols' ranges.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
MOST_REMEMBERED = 1 << 15  # entries in one table

RESULTS: dict[Hashable, tuple[Any, ...]] = {}  # each with its operands, so that their ids stay theirs


class Immutable:
    """An operand that never changes, and so may be known by its identity."""


def keep(table: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(table) >= MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value


def remembered(operation: F) -> F:
    """Cache a function of two dimensions."""

    @wraps(operation)
    def remembering(a: Any, b: Any) -> Any:
        key: Hashable
        if type(b) is int and isinstance(a, Immutable):
            key = operation, "integer second", id(a), b
        elif type(a) is int and isinstance(b, Immutable):
            key = operation, "integer first", a, id(b)
        elif isinstance(a, Immutable) and isinstance(b, Immutable):
            key = operation, id(a), id(b)
        else:
            return operation(a, b)
        return (RESULTS.get(key) or keep(RESULTS, key, (operation(a, b), a, b)))[0]

    return cast(F, remembering)

"""Constants, branches and loops. In a traced function they become nodes; elsewhere they are plain Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strop.errors import ModelError
from strop.ir import Dim, Quantization, Value
from strop.operators import primitives as p
from strop.operators.numbers.promotion import as_operand
from strop.operators.tape import Context, current, is_recording, recording
from strop.operators.tracing import as_list
from strop.ops.tensors import Mask, Tensor


def constant(data: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None) -> Value:
    """A copy of an array, or Python numbers (of 32 bits by default), as a graph value."""
    value = as_operand(data if dtype is None else np.array(data, dtype), None)
    return p.constant(value.data, quantization=quantization) if quantization else value


def cond(condition: Mask, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Tensor) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. Both give tensors of the same types, and may use outer values."""
    if not isinstance(condition, Value):
        return (if_true if condition else if_false)(*operands)
    # A rehearsal, because `p.cond` takes a branch that fails for one that these shapes never reach.
    outer = current().context
    with recording(Context(tracing=outer.tracing, tables=outer.tables)):
        expected = if_true(*operands)
        likes = _values(expected)
        _like(likes, _values(if_false(*operands)), "the branches of `cond`")
    results = p.cond(condition, lambda: _values(if_true(*operands)), lambda: _values(if_false(*operands)))
    return _packed(_marked(results, likes), isinstance(expected, list | tuple))


def while_loop(condition: Callable[..., Mask], body: Callable[..., Any], *carried: Tensor) -> Any:
    """`while condition(*carried): carried = body(*carried)`. Gives the last of them, which keep their types."""
    if not is_recording():
        while condition(*carried):
            carried = tuple(as_list(body(*carried)))
        return _packed(carried, len(carried) != 1)
    first = _values(carried)

    def step(_: Value, *values: Value) -> list[Value]:
        results = _like(first, _values(body(*_marked(values, first))), "the tensors that a loop carries")
        return [as_operand(condition(*results), None), *results]

    return _packed(_marked(p.loop_while(as_operand(condition(*first), None), step, first), first), len(first) != 1)


def repeat(count: Dim | Value, body: Callable[..., Any], *carried: Tensor) -> Any:
    """`for i in range(count): carried = body(i, *carried)`. In a graph, `i` is an int32 scalar."""
    limit = count if not is_recording() else as_operand(count, None)
    results = while_loop(lambda i, *_: i < limit, lambda i, *rest: [i + 1, *as_list(body(i, *rest))], 0, *carried)
    return _packed(as_list(results)[1:], len(carried) != 1)


def _values(results: Any) -> list[Value]:
    return [as_operand(x, None) for x in as_list(results)]


def _like(expected: Sequence[Value], results: list[Value], what: str) -> list[Value]:
    if [x.type for x in expected] != [x.type for x in results]:
        first, second = (
            ", ".join(f"{x.type} {x.quantization or ''}".strip() for x in xs) for xs in (expected, results)
        )
        raise ModelError(f"{what} must have the same types, not ({first}) and ({second})")
    return results


def _marked(values: Sequence[Value], likes: Sequence[Value]) -> list[Value]:
    return [p.annotate(x, like.quantization) for x, like in zip(values, likes)]


def _packed(results: Sequence[Any], several: bool) -> Any:
    return tuple(results) if several else results[0]

"""Python's operators on graph values, with NumPy's meanings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Dim, Expr, Value
from strop.ir.dims import as_dim, ceil_div
from strop.ir.graph import OVERLOADS
from strop.operators import primitives as p
from strop.operators.numbers.promotion import promote, real
from strop.operators.sizes.arithmetic import FEW, is_natural, larger, smaller
from strop.operators.tape import holds
from strop.operators.tracing import is_user_code

END = 2**31 - 1  # files write "to the end" as this or more


def true_divide(a: Any, b: Any) -> Value:
    a, b = (p.cast(x, np.float32) if isinstance(x, Value) and x.dtype.kind != "f" else x for x in (a, b))
    return p.div(a, b)


def floor_mod(a: Any, b: Any) -> Value:
    """The remainder with the divisor's sign."""
    a, b = p.as_values(a, b)
    if _divides_sizes(a, b):
        return a - floor_divide(a, b) * b
    rest = p.rem(a, b)
    return rest if a.dtype.kind == "u" else p.where(_signs_differ(rest, b), rest + b, rest)


def floor_divide(a: Any, b: Any) -> Value:
    a, b = p.as_values(a, b)
    if a.dtype.kind == "f":
        return p.floor(p.div(a, b))
    if _divides_sizes(a, b):
        return p.constant(np.array(np.array(p.known(a), object) // np.array(p.known(b), object), object), a.dtype)
    return p.div(a, b) - p.cast(_signs_differ(p.rem(a, b), b), a.dtype)


def _divides_sizes(a: Value, b: Value) -> bool:
    """Whether these are dimensions and positive ones, for which flooring is the algebra's own division."""
    if "dims" not in (a.op, b.op) or a.dtype != b.dtype or p.known(a) is None or (divisors := p.known(b)) is None:
        return False
    return max(a.size, b.size) <= FEW and all(is_natural(as_dim(divisor) - 1) for divisor in divisors.flat)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return p.where(divisor < 0, rest > 0, rest < 0)


def power(base: Any, exponent: Any) -> Value:
    """`base ** exponent`, for floats or integers.

    A negative integer exponent truncates, so it gives 0 unless the base is 1 or -1.
    """
    base, exponent = p.as_values(base, exponent)
    fixed = exponent.data.item() if exponent.data is not None and exponent.size == 1 else None
    if fixed in (1, 2, 3, 4):
        result = base if fixed == 1 else power(base, int(fixed) // 2) * power(base, int(fixed + 1) // 2)
        return p.broadcast_to(result, p.broadcast_shapes(base.shape, exponent.shape))
    if base.dtype.kind == "f":
        return p.power(base, exponent)
    result, square = p.constant(1, base.dtype), base
    for bit in range(int(np.iinfo(base.dtype).max).bit_length()):
        result = p.where(p.equal((exponent >> bit) & 1, 1), result * square, result)
        square = square * square
    return p.where((exponent < 0) & p.not_equal(abs(base), 1), 0, result)


def matmul(a: Any, b: Any, narrow: bool = True) -> Value:
    """`np.matmul`: a vector operand counts as one row or column, which the result then loses.

    Integer sums wrap to the operands' type if `narrow`.
    """
    a, b = p.as_values(a, b)
    result = p.contract(a[None] if a.rank == 1 else a, b[:, None] if b.rank == 1 else b)
    kept = [dim for dim, operand in zip(result.shape[-2:], (a, b)) if operand.rank > 1]
    return p.reshape(p.cast(result, a.dtype) if narrow else result, (*result.shape[:-2], *kept))


def from_front(index: Dim, dim: Dim) -> Dim:
    """A position on an axis of length `dim`, of which a negative one counts from the end."""
    return index if holds(index) else index + dim * smaller(larger(-index, 0), 1)


def slice_range(dim: Dim, start: Any, stop: Any, step: Any) -> tuple[Dim, Dim, int]:
    """The first position, count and step of Python's `[start:stop:step]` on an axis of length `dim`."""
    step = 1 if step is None else int(step)
    if step == 0:
        raise ModelError("a slice cannot have a step of 0")
    low, high = (0, dim) if step > 0 else (-1, dim - 1)

    def position(index: Any, default: Dim) -> Dim:
        if index is None:
            return default
        index = as_dim(index)
        if isinstance(dim, Expr) and isinstance(index, int) and abs(index) >= END:
            return high if index > 0 else low
        if holds(index) or holds(-index - 1):
            return smaller(index, high) if holds(index) else larger(index + dim, low)
        return smaller(larger(from_front(index, dim), low), high)

    first, last = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    span = last - first if step > 0 else first - last
    if step > 0 and isinstance(dim, Expr) and (plain := _plain_span(dim, start, stop)) is not None:
        span = plain
    count = larger(ceil_div(span, abs(step)), 0)
    return first, count, step if count not in (0, 1) else 1


def _plain_span(dim: Expr, start: Any, stop: Any) -> Dim | None:
    """For bounds that are numbers, the length of `[start:stop]` if that is positive, else something that is not.

    It names `dim` once. The difference of the clamped bounds names it twice, and would double with every slice.
    """
    start, stop = as_dim(0 if start is None else start), as_dim(END if stop is None else stop)
    if not isinstance(start, int) or not isinstance(stop, int) or max(abs(start), -stop) >= END:
        return None
    end = dim + stop if stop < 0 else dim if stop >= END else smaller(stop, dim)
    return end - start if start >= 0 else smaller(end, end - dim - start)


def subscript(x: Value, key: Any) -> Value:
    """NumPy's basic indexing: integers, slices, `None` and `...`; bounds may be symbolic."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise ModelError(f"too many indices for {x.type}")
    gap = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[gap : gap + 1] = [slice(None)] * spare
    ranges: list[tuple[Dim, Dim, int]] = []
    shape: list[Dim] = []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            ranges.append(slice_range(x.shape[len(ranges)], item.start, item.stop, item.step))
            shape.append(ranges[-1][1])
        elif not isinstance(item, int | np.integer | Expr):
            raise ModelError(f"an index must be an integer or a slice, not {item!r}; use strop.ops.gather")
        else:
            ranges.append((from_front(as_dim(item), x.shape[len(ranges)]), 1, 1))
    return p.reshape(p.take_slice(x, *zip(*ranges)) if ranges else x, shape)


def _for_users(function: Callable[..., Value]) -> Callable[..., Value]:
    """`function` as an overload. In a traced function, its operands are dequantised and promoted to one type first."""
    return lambda *operands: function(*(promote(*operands) if is_user_code() else operands))


def _getitem(x: Value, key: Any) -> Value:
    if not (x.quantization and is_user_code()):
        return subscript(x, key)
    return p.annotate(subscript(x, key), x.quantization) if x.quantization.per_tensor else subscript(real(x), key)


_ARITHMETIC: dict[str, Callable[..., Value]] = {
    "add": p.add,
    "sub": p.sub,
    "mul": p.mul,
    "truediv": true_divide,
    "floordiv": floor_divide,
    "mod": floor_mod,
    "pow": power,
    "matmul": matmul,
    "and": p.bit_and,
    "or": p.bit_or,
    "xor": p.bit_xor,
    "lshift": p.shift_left,
    "rshift": p.shift_right,
    "lt": p.less,
    "le": p.less_equal,
    "neg": p.neg,
    "abs": p.absolute,
    "invert": p.bit_not,
}
OVERLOADS.update({name: _for_users(function) for name, function in _ARITHMETIC.items()}, getitem=_getitem)

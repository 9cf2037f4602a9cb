"""The exact remainder of floats."""

from __future__ import annotations

import math

from strop.simd.portable import any_lane, copy_sign, frozen
from strop.simd.vector import Vec, select, spread


def rem(x: Vec, y: Vec) -> Vec:
    """C's fmod, by binary long division: every doubling, halving and subtraction in it is exact."""
    fn, (x, y) = x.fn, map(frozen, spread(x, y))
    valid = (abs(x) < math.inf) & (abs(y) > 0.0)
    size, divisor = select(valid, abs(x), math.nan), select(valid, abs(y), math.nan)  # NaN takes no step
    multiple, left = fn.var(divisor), fn.var(size)
    with fn.forever() as done:
        doubled = multiple.get() * 2.0
        fn.leave(done, ~any_lane(doubled <= size))
        multiple.set(select(doubled <= size, doubled, multiple.get()))
    with fn.forever() as done:
        rest, step = left.get(), multiple.get()
        fn.leave(done, ~any_lane(rest >= divisor))
        left.set(select((rest >= step) & (rest >= divisor), rest - step, rest))
        multiple.set(step * 0.5)
    return copy_sign(left.get(), x)

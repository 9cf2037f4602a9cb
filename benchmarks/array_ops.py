"""`strop.ops` against NumPy making a new contiguous array, on a million float32 elements. Slowest first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import numpy as np
from support.measure import arguments, markdown, selected, timed

from strop import ops
from strop.tools.text import duration

rng = np.random.default_rng(0)
x, y = rng.uniform(0.1, 0.9, (2, 1000, 1000)).astype(np.float32)
mask, order = x > y, rng.permutation(1000)
TRANSCENDENTAL = ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan")
TRANSCENDENTAL += ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "power", "sigmoid", "softplus")
UNARY = ("abs", "ceil", "floor", "negative", "round", "sign", "sqrt", "square", "trunc", *TRANSCENDENTAL[:16])
BINARY = ("add", "maximum", "minimum", "power", "floor_divide", "equal", "less", "greater_equal", "matmul")


def softmax(a: np.ndarray) -> np.ndarray:
    odds = np.exp(a - a.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def same(name: str, *operands: object) -> tuple[Callable, Callable, tuple]:
    return getattr(ops, name), getattr(np, name), operands


# strop's function, NumPy's, and the operands for both
CASES: dict[str, tuple[Callable, Callable, tuple]] = {
    **{name: same(name, x + 1 if name == "acosh" else x) for name in UNARY},
    **{name: same(name, x, y) for name in BINARY},
    **{name: same(name, x) for name in ("sum", "mean", "max", "argmax")},
    **{f"{name}, axis {axis}": same(name, x, axis) for name in ("sum", "min", "argmin", "cumsum") for axis in (0, 1)},
    "add, broadcast": same("add", x, y[0]),
    "clip": same("clip", x, 0.3, 0.6),
    "where": same("where", mask, x, y),
    "logical_and": same("logical_and", mask, ~mask),
    "any": same("any", mask, 0),
    "pad": same("pad", x, ((1, 1), (2, 2))),
    "tile": same("tile", x[:500, :500].copy(), (2, 2)),
    "concat": same("concat", [x[:500], y[:500]]),
    "stack": same("stack", [x[:500], y[:500]]),
    "mul": (ops.mul, np.multiply, (x, y)),
    "div": (ops.div, np.divide, (x, y)),
    "floor_mod": (ops.floor_mod, np.mod, (x, y)),
    "cast": (ops.cast, np.astype, (x * 100, np.int32)),
    "gather": (ops.gather, np.take, (x, order, 1)),
    "relu": (ops.relu, lambda a: np.maximum(a, 0), (x,)),
    "sigmoid": (ops.sigmoid, lambda a: 1 / (1 + np.exp(-a)), (x,)),
    "softplus": (ops.softplus, lambda a: np.log1p(np.exp(a)), (x,)),
    "softmax": (ops.softmax, softmax, (x,)),
    "transpose": (ops.transpose, lambda a: a.T.copy(), (x,)),
    "reverse": (ops.reverse, lambda a, axis: np.flip(a, axis).copy(), (x, 1)),
    "reshape": (ops.reshape, lambda a, shape: a.reshape(shape).copy(), (x, (100, -1))),
}

if __name__ == "__main__":
    args = arguments(__doc__)
    times = {}
    for name, (ours, theirs, operands) in selected(args, CASES).items():
        np.testing.assert_allclose(ours(*operands), theirs(*operands), rtol=1e-4, atol=1e-5, err_msg=name)
        times[name] = timed(args, {"strop": partial(ours, *operands), "numpy": partial(theirs, *operands)}, 0.1)
    ratios = {name: ours / theirs for name, (ours, theirs) in times.items()}
    rows = [[name, *map(duration, times[name]), f"{ratios[name]:.2f}"] for name in sorted(ratios, key=ratios.get)[::-1]]
    print(markdown(["Operator", "strop", "NumPy", "Time over NumPy's"], rows))
    if transcendental := [ratios[name] for name in TRANSCENDENTAL if name in ratios]:
        print(f"\nTranscendental functions take {geometric_mean(transcendental):.2f} of NumPy's time in geometric mean")
    (tiny,) = timed(args, {"add": partial(ops.add, x[0, :4], y[0, :4])})
    print(f"\nA repeated call on four elements takes {duration(tiny)}")

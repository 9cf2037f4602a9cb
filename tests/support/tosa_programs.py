"""Small graphs that between them reach every rule of the TOSA writer."""

from functools import partial

import numpy as np

import strop
from strop.ir import Variable
from strop.operators import primitives as p
from strop.operators.numbers import fixed_point
from strop.operators.numbers.quantized import centered, requantize_double, requantize_float, saturate
from strop.operators.tensors import reductions

rng = np.random.default_rng(7)


def real(*shape):
    return rng.uniform(-3, 3, shape).astype(np.float32)


def whole(dtype, *shape, limit=1000):
    span = np.iinfo(dtype)
    return rng.integers(max(span.min, -limit), min(span.max, limit), shape, dtype, endpoint=True)


def layer(dtype, weights, scale, zeros=(3, 0, -5), low=None, **geometry):
    """A quantised convolution, whose tail is `scale(total, multiplier, shift)`."""
    w, bias = p.constant(whole(dtype, *weights)), whole(np.int32, weights[0])
    multiplier, shift = fixed_point.quantize_multiplier(rng.uniform(0.001, 0.004, weights[0]))

    def function(x):
        total = p.convolve(centered(x, zeros[0]), centered(w, zeros[1]), **geometry) + bias
        return saturate(scale(total, multiplier, shift), dtype, low, zero_point=zeros[2])

    return function


def in_float64(scale):
    def function(x):
        return requantize_double(x, np.array(scale), -3, np.int8, -100)

    return function


def twice(function):
    return lambda x: function(function(x))


def running_total(x):
    total = Variable("total 1", np.ones(3, np.float32))
    p.write_state(total, p.read_state(total) + x)
    return p.read_state(total) * 2


def countdown(x):
    left = Variable("left", np.int16([-30000, 5]))
    p.write_state(left, p.read_state(left) - x)
    return p.read_state(left)


UNARY = "neg absolute floor ceil trunc round_even exp expm1 sigmoid erf sin cos tan sinh cosh tanh asinh"
BINARY = "add sub mul minimum maximum equal not_equal less less_equal"
PADS = ((1, 2), (0, 1))
WEIGHTS, TABLE = real(4, 3, 2, 2), whole(np.int8, 256)


def each(names):
    return lambda *operands: [getattr(p, name)(*operands) for name in names.split()]


PROGRAMS = {
    "float unary": (each(UNARY), [np.concatenate([real(20), np.float32([0.5, 1.5, -2.5, 1e-6, 0])])]),
    "positive unary": (each("sqrt log log1p acosh"), [abs(real(9)) + 1]),
    "asinh of large numbers": (p.asinh, [np.float32([4095, -4097, 1e30])]),
    "remainders at the extremes": (
        lambda x, i: [p.rem(x, np.float32([np.inf, 2])), p.rem(i, i[:, None] | 1), p.rem(i, -(2**31))],
        [np.float32([-1.5, 7]), np.int32([-(2**31), 2**31 - 1, -8, 6, 0])],
    ),
    "atanh": (p.atanh, [real(9) / 4]),
    "float binary": (each(f"{BINARY} div"), [real(2, 3, 4), real(3, 1)]),
    "float16": (each("add mul maximum"), [real(3, 4).astype(np.float16), real(4).astype(np.float16)]),
    "power": (lambda x, y: [p.power(x, p.floor(y)), p.power(abs(x), 0.3), 1 / p.sqrt(abs(x))], [real(9), real(9)]),
    "clamps": (lambda x, y: [p.clamp(x, 0, 2), p.minimum(x, 1), p.maximum(y, 4)], [real(9), whole(np.int8, 9)]),
    **{
        f"{dtype} binary": (
            each(f"{BINARY} div rem bit_and bit_or bit_xor"),
            [whole(dtype, 3, 9), whole(dtype, 9) | 1],
        )
        for dtype in ("int8", "uint8", "int16", "int32")
    },
    "shifts": (each("shift_left shift_right"), [whole(np.int32, 40), whole(np.int32, 40, limit=40)]),
    "integer unary": (each("neg absolute bit_not leading_zeros"), [whole(np.int16, 20)]),
    "logic": (
        lambda a, b: [a & b, a | b, a ^ b, ~a, p.equal(a, b), p.maximum(a, b), p.where(a, b, ~b)],
        [real(9) > 0, real(2, 9) > 0],
    ),
    "casts": (
        lambda x, u: [p.cast(y, t) for y in (x * 60, u, u > 99) for t in (bool, "i1", "u1", "i2", "i4", "f2", "f4")],
        [real(12), whole(np.uint8, 12)],
    ),
    "mul_shift": (
        lambda x, y: [p.mul_shift(x, y, 7), fixed_point.rescale(x, [0.3, 0.01, 7]), fixed_point.rescale(x, 0.02)],
        [whole(np.int32, 5, 3), whole(np.int32, 3)],
    ),
    "movement": (
        lambda x: [
            p.transpose(x, (2, 0, 1))[1:, ::-1, ::2],
            x[:, 4::-3],
            p.broadcast_to(x[:1, :, :1], (2, 3, 5, 4)),
            p.pad(p.concat([x, x[:, :0], x], 1), [(0, 1), (2, 0), (0, 0)], 7),
        ],
        [real(2, 5, 3)],
    ),
    "gather": (
        lambda x, i: [p.take(x, i, 1), p.take(x > 0, i), p.take(x, p.cast(i, np.int64) + 1, 2)],
        [real(2, 5, 3), whole(np.int32, 2, 3, limit=6)],
    ),
    "table": (lambda x: p.take(TABLE, p.cast(x, np.int32) + 128), [whole(np.int8, 50)]),
    "scatter": (
        lambda x, i, y: [p.put(x, i, y, kind) for kind in ("set", "sum", "max")],
        [real(4, 3), np.int32([2, 0, 2, 9]), real(4, 3)],
    ),
    "reductions": (
        lambda x, i: [p.reduce(y, kind, [0, 2]) for y in (x, i) for kind in ("sum", "prod", "max", "min")],
        [real(2, 3, 3), whole(np.uint8, 2, 3, 3, limit=9)],
    ),
    "any and all": (lambda x: [p.reduce(x, "max", [0]), p.reduce(x, "min", [1])], [real(3, 3) > 0]),
    "scan and sort": (
        lambda x: [p.scan(x, "sum", 1), p.top_indices(p.floor(x), 4), reductions.argmax(x, 0)],
        [real(3, 7)],
    ),
    "convolutions": (
        lambda x: [
            p.convolve(x[..., :2], p.constant(WEIGHTS), (2, 3), (1, 2), PADS) + 0.5,
            p.convolve(x, p.constant(WEIGHTS), groups=2),
            p.convolve(x[..., :2], p.constant(WEIGHTS[..., :1]), (3, 1), pads=PADS, groups=2),
        ],
        [real(2, 8, 9, 4)],
    ),
    "products": (
        lambda a, b, i: [a @ b, a @ WEIGHTS[:, :, 0, 0] + WEIGHTS[0, :, 0, 0], i @ i],
        [real(2, 1, 5, 4), real(3, 4, 2), whole(np.int32, 3, 3)],
    ),
    "windows": (
        lambda x, u: [
            p.window(y, kind, (3, 3), (2, 2), dilations, PADS)
            for y in (x, u, centered(u, 9, np.int32))
            for kind, dilations in (("sum", (1, 1)), ("max", (1, 1)), ("max", (2, 1)))
        ],
        [real(1, 7, 8, 2), whole(np.uint8, 1, 7, 8, 2)],
    ),
    "int8 layer rounding twice": (
        layer(np.int8, (4, 3, 3, 3), fixed_point.scale_twice, low=-5, strides=(2, 2), pads=PADS),
        [whole(np.int8, 1, 9, 9, 3)],
    ),
    "int8 layer with a ReLU": (
        layer(np.int8, (4, 1, 1, 3), partial(fixed_point.scale_twice, ties_up=True), (3, 0, -128)),
        [whole(np.int8, 1, 9, 9, 3)],
    ),
    "int8 depthwise rounding once": (
        layer(np.int8, (6, 3, 3, 1), fixed_point.scale_once, groups=3),
        [whole(np.int8, 1, 9, 9, 3)],
    ),
    "uint8 layers": (
        twice(layer(np.uint8, (3, 3, 3, 3), fixed_point.scale_twice, (120, 131, 100), pads=PADS)),
        [whole(np.uint8, 1, 9, 9, 3)],
    ),
    "channels first": (
        lambda x: p.convolve(
            p.transpose(centered(x, 131), (0, 2, 3, 1)), centered(p.constant(TABLE.reshape(4, 4, 4, 4)), 0)
        ),
        [np.arange(144, dtype=np.uint8).reshape(1, 4, 6, 6)],
    ),
    "fast rounding": (lambda x: requantize_float(x, 0.25, -3, np.int8), [whole(np.int32, 99)]),
    "float64 scale": (in_float64(0.0123456789), [np.arange(-12000, 12000, dtype=np.int32)]),
    "float64 scales with ties": (
        in_float64([0.25, 0.1, 1 / 6]),
        [np.arange(-1500, 1500, dtype=np.int32).reshape(-1, 3)],
    ),
    "branch": (
        lambda x, y: p.cond(p.reduce(x, "sum") > 0, lambda: [x + y, x], lambda: [x * x, y]),
        [real(3), real(3)],
    ),
    "loops": (
        lambda x, n: [
            *p.repeat(4, lambda i, total: [total + p.take(x, i), total * 2], [x[0]]),
            *p.loop_while(n < 99, lambda i, m: [m * 3 < 99, m * 3], [n]),
        ],
        [real(4, 3), np.array(2, np.int32)],
    ),
    "state": (running_total, [real(3)]),
    "int16 state": (countdown, [np.int16([7, 9])]),
    "outputs that are not results": (lambda x: [x, x + 1, x + 1, p.constant(WEIGHTS)], [real(3)]),
}


def traced(name):
    """The graph, its inputs as TOSA stores them, and its results."""
    function, inputs = PROGRAMS[name]
    graph = strop.trace(function, *inputs)
    return graph, list(map(signed, inputs)), strop.load(graph, device="reference").run(*inputs)


def signed(x):
    return x.view(x.dtype.name.removeprefix("u"))


def assert_same(results, expected):
    for i, (ours, theirs) in enumerate(zip(results, map(signed, expected), strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        steps = 16 * np.finfo(ours.dtype).eps if ours.dtype == np.float32 else 0
        np.testing.assert_allclose(
            ours, theirs, rtol=steps, atol=steps * np.abs(theirs * 1.0).mean(), err_msg=f"output {i}"
        )

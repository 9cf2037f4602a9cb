"""Elementwise, copy, gather, pooling, reduction and serial kernels, at sizes under, at and over their vectors."""

import numpy as np
import pytest
from guarded import KERNEL_TARGETS, Guarded, check, noise

import strop
from strop import TensorType
from strop.operators import primitives as p
from strop.operators.layers.normalization import softmax
from strop.operators.numbers.quantized import dequantize, requantize_float, round_into

each_target = pytest.mark.parametrize("target", KERNEL_TARGETS)
LENGTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 300]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
ODD_FLOATS = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 127.5, 255.9, -129.0, 3e9, -3e9, 1e19, np.inf, -np.inf, np.nan]
FEW_TARGETS = pytest.mark.parametrize("target", dict.fromkeys([*list(KERNEL_TARGETS)[:2], list(KERNEL_TARGETS)[-1]]))


@each_target
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_every_length_from_one_compilation(target, dtype):
    rng = np.random.default_rng(1)

    def kernels(x, y):
        return p.where(x < y, x * y, y), p.reduce(x, "max", [1]), p.reduce(abs(x), "sum", [0]), p.scan(x, "min", 0)

    guarded = Guarded(kernels, [TensorType(dtype, (3, "n")), TensorType(dtype, ("n",))], target)
    for n in LENGTHS:
        guarded.check(noise(rng, (3, n), dtype), noise(rng, n, dtype), terms=1)


@each_target
def test_known_lengths(target):
    rng, lanes = np.random.default_rng(2), KERNEL_TARGETS[target].lanes(np.dtype("f"))
    arrays = [noise(rng, (3, n), "f") for n in (max(lanes - 1, 1), 4 * lanes, 7 * lanes + 3)]
    check(
        lambda *xs: [y for x in xs for y in (softmax(x, -1), p.reduce(x, "min", [1]))], *arrays, target=target, terms=99
    )


@FEW_TARGETS
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps_and_never_traps(target, dtype):
    rng = np.random.default_rng(3)
    a, b = noise(rng, 203, dtype), noise(rng, 203, dtype)
    b[::3] = rng.integers(-2, 66, len(b[::3])).astype(dtype)
    binary = [p.add, p.sub, p.mul, p.div, p.rem, p.minimum, p.less, p.bit_xor, p.shift_left, p.shift_right]

    def results(a, b):
        casts = [p.cast(p.cast(a, "int16") + 300, to) for to in ("uint8", "int64", "float32", "bool")]
        return [*[op(a, b) for op in binary], abs(a), -a, ~a, p.leading_zeros(a), p.cast(a, "float32"), *casts]

    check(results, a, b, target=target)


@FEW_TARGETS
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_at_their_edges(target, dtype):
    with np.errstate(over="ignore"):
        a, b = (grid.ravel().astype(dtype) for grid in np.meshgrid(ODD_FLOATS, ODD_FLOATS))

    def results(a, b):
        rounded = [op(a) for op in (p.floor, p.ceil, p.trunc, p.round_even, p.sqrt)]
        extremes = [p.maximum(a, b), p.minimum(a, b), p.maximum(a, 0.0), p.reduce(p.reshape(a, (16, 16)), "max", [0])]
        extremes = [each + 0.0 for each in extremes]  # either of two zeros may win
        casts = [p.cast(a, to) for to in (*INTEGERS, "bool", "float16")]
        return [*rounded, *extremes, *casts, p.cast(p.round_even(p.clamp(a, -100.0, 100.0)), "int8"), a / b, a <= b]

    check(results, a, b, target=target)


@each_target
def test_fixed_point_multiplies(target):
    rng = np.random.default_rng(4)
    x, multiplier, shift = noise(rng, 77, "int32"), noise(rng, 77, "int32"), rng.integers(0, 63, 77, np.int32)
    check(lambda x, m, s: [p.mul_shift(x, m, each) for each in (s, 0, 31, 45)], x, multiplier, shift, target=target)


def random_move(rng, x):
    axis, choice = int(rng.integers(x.rank)), rng.integers(9)
    if choice == 0:
        return p.transpose(x, rng.permutation(x.rank))
    if choice == 1:
        return x[(slice(None),) * axis + (slice(None, None, int(rng.choice([-2, -1, 2, 3]))),)]
    if choice == 2:
        return p.pad(x, rng.integers(0, 2, (x.rank, 2)), 7)
    if choice == 3:
        return p.concat([x, x + 1], axis)
    if choice == 4:
        return p.reshape(x, (x.shape[-1], -1) if rng.random() < 0.5 else (-1, 1, *x.shape[-2:]))
    if choice == 5:
        return p.take(x, rng.integers(-1, x.shape[axis] + 1, rng.integers(1, 12)), axis)
    if choice == 6:
        return p.maximum(x, p.reduce(x, "min", [axis]) + 1)
    if choice == 7:
        return p.broadcast_to(x[..., None], (*x.shape, int(rng.integers(2, 5)))) if x.rank < 4 else x
    return x + noise(rng, [dim if rng.random() < 0.5 else 1 for dim in x.shape], x.dtype)


@each_target
@pytest.mark.parametrize("seed", range(6))
def test_random_movement(target, seed):
    rng = np.random.default_rng([seed, *target.encode()])
    x = noise(rng, rng.choice([1, 2, 3, 8, 9, 17, 35], 3), rng.choice(["float32", "int8", "int16", "int64"]))

    def moves(x):
        values = [x]
        for _ in range(9):
            values.append(random_move(rng, values[-1]))
        return values[int(rng.integers(9))], values[-1]

    check(moves, x, target=target, threads=seed % 2 + 1)


@each_target
def test_transposes_and_tables(target):
    rng = np.random.default_rng(5)
    planes, pixels, table = noise(rng, (3, 37), "f"), noise(rng, (19, 21), "uint8"), noise(rng, 256, "int8")

    def moves(planes, pixels):
        flipped = [p.transpose(x, (1, 0)) for x in (planes, pixels, p.cast(pixels, "f"))]
        return [*flipped, p.take(table, pixels), p.take(planes, pixels, 1)]

    check(moves, planes, pixels, target=target)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_pooling(target, dtype):
    rng, lanes = np.random.default_rng(6), KERNEL_TARGETS[target].lanes(np.dtype(dtype))
    arrays = [noise(rng, (1, 7, 9, channels), dtype) for channels in (1, lanes, lanes + 3)]

    def pools(*xs):
        largest = [p.window(x, "max", (3, 2), (2, 1), pads=((1, 1), (0, 1))) for x in xs]
        return [*largest, p.window(xs[-1], "sum", (5, 4), dilations=(1, 2))]

    check(pools, *arrays, target=target, terms=20)


@FEW_TARGETS
def test_sorting_and_scattering(target):
    rng = np.random.default_rng(7)
    x, rows = rng.choice(ODD_FLOATS, (3, 41)).astype("f"), rng.integers(-1, 4, 6)

    def serial(x, rows, updates):
        tops = [p.top_indices(each, count) for each in (x, p.cast(x, "int8")) for count in (1, 6, 41)]
        return [*tops, *[p.put(x, rows, updates, kind) for kind in ("set", "sum", "max")]]

    check(serial, x, rows, noise(rng, (6, 41), "f"), target=target)


@FEW_TARGETS
def test_loops_and_branches(target):
    def program(x, limit):
        a, b, stacked = p.repeat(5, lambda i, a, b: [b, a + p.take(x, i), p.scan(a * 2, "sum", 0)], [x[0], x[1]])
        (grown,) = p.loop_while(limit > 0, lambda i, y: [p.reduce(y, "max") < limit, y * 2], [abs(a) + 1])
        return b, stacked, *p.cond(limit > 50, lambda: [grown], lambda: [-grown])

    x = np.arange(55, dtype=np.int32).reshape(5, 11)
    guarded = Guarded(program, [x, np.int32(0)], target)
    for limit in (0, 40, 5000):
        guarded.check(x, np.array(limit, np.int32))


@pytest.mark.parametrize("rows", [17, "rows"])
def test_threads_never_sort_the_same_row(rows):
    """Most kernels let the last thread's part overlap its neighbour's; a sort works in its output."""
    x = np.random.default_rng(8).standard_normal((17, 4000)).astype("f")
    model = strop.load(strop.trace(lambda x: p.top_indices(x, 4000), TensorType("f", (rows, 4000))), threads=8)
    for _ in range(20):
        np.testing.assert_array_equal(model.run(x)[0], np.argsort(-x, kind="stable"))


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_requantisations_clamp_where_they_narrow(target):
    rng = np.random.default_rng(20)
    x = np.concatenate([noise(rng, 99, "int32"), np.arange(-700, 701, dtype=np.int32)])
    cases = [("int8", 3), ("uint8", 0), ("uint8", 9, 9, 200), ("int16", 0), ("int16", -5, -128, 127), ("uint16", 7)]

    def requantised(x):
        results = [requantize_float(x, 0.5, zero, dtype, *span) for dtype, zero, *span in cases]
        return [*results, requantize_float(x, 3.0, 0, "int8"), round_into(dequantize(results[0], 0.7, 3), 1, "uint8")]

    check(requantised, x, target=target)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_transposes_under_at_and_over_a_block(target, dtype):
    rng = np.random.default_rng(21)
    arrays = [noise(rng, shape, dtype) for shape in [(15, 16), (16, 16), (37, 19)]]
    check(lambda *xs: [p.transpose(x, (1, 0)) for x in xs], *arrays, target=target)


@pytest.mark.parametrize("target", ["scalar", "narrow-int16"])
def test_fixed_point_multiplies_of_shifted_bytes(target):
    x = np.arange(-128, 128, dtype=np.int8)
    cases = [
        (128, 20, 1624000001, 31),
        (-4, 19, 2**31 - 1, 31),
        (0, 23, -(2**31), 24),
        (9, 0, 2**30 + 1, 20),
        (127, 24, 5, 30),
    ]

    def products(x):
        results = [p.mul_shift((p.cast(x, np.int32) + zero) << left, m, s) for zero, left, m, s in cases]
        return [*results, *[each >> 31 for each in results]]

    check(products, x, target=target)


@pytest.mark.parametrize("target", ["scalar", "narrow-int16"])
def test_a_sum_of_narrowed_bytes_wraps_before_it_widens(target):
    def widened(x):
        return p.cast(p.cast(p.clamp(x >> 1, -100, 100), np.int8) + 100, np.int16)

    check(widened, np.arange(-300, 300, dtype=np.int32), target=target)


@each_target
@pytest.mark.parametrize("kind", ["max", "min"])
def test_an_extreme_keeps_a_nan_from_any_place_and_makes_none(target, kind):
    x = noise(np.random.default_rng(0), (152, 149), "float32")
    np.fill_diagonal(x[:149], np.nan)
    x[150, ::2], x[150, 1::2], x[151] = np.inf, -np.inf, -np.inf
    (got,) = Guarded(lambda x: p.reduce(x, kind, [1]), [x], target).run([x], True)
    np.testing.assert_array_equal(got[:, 0], getattr(x, kind)(1))

"""Buffers that are updated in place, against the reference device, which never overwrites an array."""

import numpy as np
import pytest
from guarded import HOST, Guarded

import strop
from strop.codegen.generate import generate
from strop.codegen.schedule.items import Loop, items_within
from strop.ir import Variable
from strop.kernels.loops.serial import Scatter
from strop.kernels.step import Step
from strop.operators import primitives as p
from strop.operators.tensors.indexing import update_slice
from strop.passes.decompose import decompose
from strop.simd.targets import find_target

SIDE = 6
VARIABLES = [Variable(name, np.full((SIDE, SIDE), i, np.int32)) for i, name in enumerate("ab")]


def program(seed, pool, depth=0):
    """Two squares, after random updates, views, uses of variables, branches and loops on those in the pool."""
    rng, pool = np.random.default_rng(seed), list(pool)

    def pick():
        return pool[-1 - min(int(rng.exponential(1.5)), len(pool) - 1)]

    for _ in range(rng.integers(2, 7 if depth else 12)):
        x, y, z, inner = pick(), pick(), pick(), rng.integers(1 << 30)
        match rng.integers(11 if depth < 2 else 9):
            case 0 | 1 | 2:
                pool.append(p.put(x, y[0, :2] & 3, z[1:3], rng.choice(["set", "sum"])))
            case 3:
                pool.append(x * 3 + y)
            case 4:
                pool.append(x[::-1] if inner % 2 else p.transpose(x, (1, 0)))
            case 5:
                pool.append(p.concat([x[:2], y[:1], x[3:]], 0))
            case 6:
                pool.append(p.read_state(VARIABLES[inner % 2]))
            case 7 | 8:
                p.write_state(VARIABLES[inner % 2], x)
            case 9:
                bodies = [lambda s=inner + i, xs=(*pool,): program(s, xs, depth + 1) for i in (0, 1)]
                pool += p.cond(p.equal(x[1, 1] & 1, 0), *bodies)
            case 10:
                pool += p.repeat(3, lambda _, *xs, s=inner, z=z: program(s, [z, *xs], depth + 1), [x, y])
    return [pick(), pick()]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    graph = strop.trace(lambda x, y: program(seed, [x, y]), *[((SIDE, SIDE), np.int32)] * 2)
    native, reference = strop.load(graph), strop.load(graph, device="reference")
    for inputs in np.random.default_rng(seed).integers(0, 99, (4, 2, SIDE, SIDE), np.int32):
        before = inputs.copy()
        np.testing.assert_array_equal(native.run(*inputs), reference.run(*inputs))
        np.testing.assert_array_equal(inputs, before)


def generated(function, *specs):
    return generate(decompose(strop.trace(function, *specs)).graph, find_target("host"))


def largest_write(items):
    steps = [step for item in items for step in items_within(item) if isinstance(step, Step)]
    assert any(isinstance(step.kernel, Scatter) for step in steps)
    return max(np.prod(step.space) for step in steps)


def test_a_cache_in_a_variable_is_not_copied():
    cache = Variable("cache", np.zeros((4, 100, 8), np.float32))

    def step(row, at):
        p.write_state(cache, longer := update_slice(p.read_state(cache), row, [0, at, 0]))
        return p.reduce(longer, "sum", [1])

    assert largest_write(generated(step, ((4, 1, 8), np.float32), ((), np.int32)).items) == 32


def test_a_loop_writes_only_the_rows_that_change():
    def fill(x, row):
        return p.repeat(100, lambda i, x: [update_slice(x, row + p.take(x, i), [i, 0])], [x])

    items = generated(fill, ((100, 8), np.float32), ((1, 8), np.float32)).items
    assert largest_write([item for item in items if isinstance(item, Loop)]) == 8


def test_an_output_may_be_its_input_only_if_that_is_not_read_again():
    specs = ((1, 8), np.float32), ((100, 8), np.float32)
    assert generated(lambda row, x: [-row, update_slice(x, row, [5, 0])], *specs).interface.in_place == ((1, 1),)
    assert generated(lambda row, x: [update_slice(x, row, [5, 0]), -x], *specs).interface.in_place == ()
    arrays = [np.random.default_rng(0).random(shape, np.float32) for shape, _ in specs]
    Guarded(lambda row, x: update_slice(x, row, [5, 0]), specs, HOST).check(*arrays)


def test_a_variable_is_overwritten_only_after_all_bands_have_read_it():
    image = Variable("image", np.random.default_rng(0).random((2000, 1024), np.float32))

    def step(x):
        shifted = p.read_state(image)[::-1] + x
        p.write_state(image, shifted - p.reduce(shifted, "max", [1]))
        return x

    graph = strop.trace(step, ((), np.float32))
    models = [strop.load(graph, device=device) for device in ("native", "reference")]
    for model in models:
        model.run(np.float32(1))
    np.testing.assert_array_equal(*[model.state.array(image) for model in models])

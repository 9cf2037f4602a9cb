"""The cutting of steps and chains into parts, for up to 64 threads."""

import numpy as np
import pytest
from codegen.contractions.test_layers import layer
from guarded import Guarded, noise
from numpy.testing import assert_array_equal

import strop
from strop import TensorType
from strop.codegen.bands import costs as band_costs
from strop.codegen.bands.chain import Chain
from strop.codegen.emit import sharing, tasks
from strop.operators import primitives as p
from strop.simd import Function, Module, llvm
from strop.simd.targets import find_target


@pytest.fixture
def sharings(monkeypatch):
    """A list that gains (step or chain, its sharing) for each one that is shared."""
    seen, task = [], tasks.Launcher._task
    monkeypatch.setattr(tasks.Launcher, "_task", lambda self, *rest: seen.append(rest[1:3]) or task(self, *rest))
    return seen


@pytest.fixture
def small_parts(monkeypatch):
    """Small layers are cut as large ones are."""
    for name, value in {"PART_CYCLES": 1, "FINE_CYCLES": 1, "FINE_PIXELS": 1}.items():
        monkeypatch.setattr(sharing, name, value)
    monkeypatch.setattr(tasks, "least_shared_size", lambda *_: 0)


@pytest.fixture(scope="module")
def backwards():
    """A pool that does the parts last first, on each thread's scratch in turn."""
    fn = Function(find_target("host"))
    (_, task, context), parts, threads = [fn.pointer_parameter() for _ in range(3)], fn.parameter(), fn.parameter()
    for i in fn.loop(parts):
        fn.call(task.name, context, parts - 1 - i, i - i / threads * threads, 0)
    (module := Module(fn.target)).add(fn, "run", public=True)
    library = llvm.Library(llvm.compile_object(str(module), fn.target), ["run"])
    words = np.array([library["run"], 0])
    yield words.ctypes.data


def convolution(rng, x, channels, taps=(1, 1), groups=1):
    weights = noise(rng, (channels, *taps, x.shape[3] // groups), "int8")
    return layer(rng, p.convolve, x, weights, channels, groups=groups, pads=tuple((n // 2, n // 2) for n in taps))


def check_every_order(guarded, shapes, backwards):
    for shape in shapes:
        x = noise(np.random.default_rng(shape), shape, "int8")
        for pool in (0, backwards):
            for got, want in zip(guarded.run([x], bool(pool), pool), guarded.reference.run(x), strict=True):
                assert_array_equal(got, want)


@pytest.mark.parametrize("threads", [2, 5, 12, 64])
@pytest.mark.parametrize("shape", [(1, 16, 9, 24), (3, 7, 5, 24), ("n", "h", 5, 24)])
def test_parts_of_steps_cover_them(threads, shape, small_parts, sharings, backwards):
    rng = np.random.default_rng(threads)

    def network(x):
        y = convolution(rng, convolution(rng, x, 100, (3, 1)), 100, (3, 3), groups=100)
        return convolution(rng, y, 64), p.scan(p.cast(y, np.int32), "sum", 2), p.transpose(y, (0, 3, 1, 2))

    guarded = Guarded(network, [TensorType("int8", shape)], "narrow-int16", threads)
    assert any(len(each.cuts) > 1 for _, each in sharings) or threads < 64 or shape[0] == "n"
    assert all(each.threads <= threads for _, each in sharings)
    shapes = [(1, 1, 5, 24), (2, 13, 5, 24), (1, 271, 5, 24)] if shape[0] == "n" else [shape]
    check_every_order(guarded, shapes, backwards)


@pytest.mark.parametrize(
    ("threads", "shape", "cuts"),
    [
        (2, (1, 200, 30, 2), "finer rows"),
        (3, (1, 9600, 1, 2), "finer rows"),
        (2, ("n", "h", 30, 2), "finer rows"),
        (4, (8, 40, 60, 2), "images"),
        (64, (16, 90, 60, 2), "images"),
    ],
)
def test_parts_of_chains_cover_them(threads, shape, cuts, small_parts, sharings, backwards, monkeypatch):
    monkeypatch.setattr(band_costs.BandCosts, "_spill_cycles", lambda *sizes: 1e9)
    rng = np.random.default_rng(threads)

    def network(x):
        return convolution(rng, convolution(rng, convolution(rng, x, 16), 16, (5, 1), groups=16), 2)

    guarded = Guarded(network, [TensorType("int8", shape)], "narrow-int16", threads, l2_bytes=12 << 10)
    chain, shared = next(pair for pair in sharings if isinstance(pair[0], Chain))
    assert shared.cuts[0] > 1 if cuts == "images" else shared.cuts[chain.links[-1].axis] != threads
    shapes = [(1, 1, 30, 2), (2, 259, 30, 2), (1, 131, 30, 2), (1, 259, 30, 2)] if shape[0] == "n" else [shape]
    check_every_order(guarded, shapes, backwards)


def test_64_threads_share_a_deep_layer_on_few_rows(sharings):
    rng = np.random.default_rng(0)
    x = noise(rng, (1, 14, 14, 1024), "int8")
    graph = strop.trace(lambda x: convolution(rng, x, 2048, (3, 1)), x)
    model = strop.load(graph, threads=64)
    assert max(each.threads for _, each in sharings) >= 48
    (expected,) = strop.load(graph, threads=1).run(x)
    for _ in range(5):
        assert_array_equal(model.run(x)[0], expected)

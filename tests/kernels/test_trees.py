"""Each way through a forest, on every target, with unreadable pages around the buffers."""

import numpy as np
import pytest
from guarded import KERNEL_TARGETS, Guarded

import strop
from strop.kernels.trees import traversal as trees
from strop.operators.classical.trees import Ensemble, Scores
from strop.operators.classical.trees import Tests as Questions


def forest(rng, count, size, width):
    """Lopsided trees: each node takes the place of any leaf so far."""
    branches, leaves = np.zeros((count * size, 2), int), 0
    for first in range(0, count * size, size):
        free = [(first, 0), (first, 1)]
        for node in range(first + 1, first + size):
            branches[free.pop(rng.integers(len(free)))] = node
            free += [(node, 0), (node, 1)]
        branches[tuple(zip(*free))] = ~np.arange(leaves, leaves := leaves + len(free))
    features, modes, splits, missing = rng.integers([[5], [6], [4], [2]], size=(4, count * size))
    tests = Questions(np.arange(count) * size, features, modes, splits - 1.0, missing, branches)
    scores = Scores(*np.indices((leaves, width)).reshape(2, -1), rng.standard_normal(leaves * width), width)
    return lambda x: Ensemble(x, tests).total(scores)


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize(
    ("way", "width", "dtype"), [("sweep", 1, "f4"), ("sweep", 5, "f8"), ("walk", 1, "f8"), ("walk", 19, "f4")]
)
def test_ways(way, width, dtype, target, monkeypatch):
    monkeypatch.setattr(trees, "SWEEP_CYCLES", 0 if way == "sweep" else np.inf)
    rng = np.random.default_rng(width)
    guarded = Guarded(forest(rng, 30, 9, width), [strop.TensorType(dtype, ["n", 5])], target)
    sweeps = way == "sweep" and guarded.target.lanes(np.dtype(dtype.replace("f", "i"))) > 1
    assert f"_trees_{'sweep' if sweeps else 'walk'}" in str(guarded.generated.module)
    for rows in (1, 12, 64, 77):
        guarded.check(rng.choice(np.array([-1, 0, 1, 2, np.nan], dtype), (rows, 5)))


def test_threads_share_the_rows():
    rng = np.random.default_rng(0)
    graph = strop.trace(forest(rng, 200, 9, 1), strop.TensorType("f4", ["n", 5]))
    model, oracle = strop.load(graph, threads=3), strop.load(graph, device="reference")
    assert model._plan.interfaces[0].threads > 1
    for rows in (1, 2, 1001):
        x = rng.standard_normal((rows, 5), np.float32)
        np.testing.assert_array_equal(model.run(x)[0], oracle.run(x)[0])

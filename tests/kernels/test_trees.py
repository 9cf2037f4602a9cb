"""Each way through a forest, on every target, with unreadable pages around the buffers."""

import numpy as np
import pytest
from fused_cases import forest
from guarded import KERNEL_TARGETS, Guarded

import strop
from strop.settings import Settings


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize(
    ("way", "width", "dtype"), [("sweep", 1, "f4"), ("sweep", 5, "f8"), ("walk", 1, "f8"), ("walk", 19, "f4")]
)
def test_ways(way, width, dtype, target):
    rng = np.random.default_rng(width)
    guarded = Guarded(
        forest(rng, 30, 9, width),
        [strop.TensorType(dtype, ["n", 5])],
        target,
        settings=Settings(force=(f"trees/{way}",)),
    )
    sweeps = way == "sweep" and guarded.target.lanes(np.dtype(dtype.replace("f", "i"))) > 1
    assert guarded.chosen == ["trees/sweep" if sweeps else "trees/walk"]
    for rows in (1, 12, 64, 77):
        guarded.check(rng.choice(np.array([-1, 0, 1, 2, np.nan], dtype), (rows, 5)))


def test_threads_share_the_rows():
    rng = np.random.default_rng(0)
    graph = strop.trace(forest(rng, 200, 9, 1), strop.TensorType("f4", ["n", 5]))
    model, oracle = strop.load(graph, threads=3), strop.load(graph, device="reference")
    assert model.plans[0].interfaces[0].threads > 1
    for rows in (1, 2, 1001):
        x = rng.standard_normal((rows, 5), np.float32)
        np.testing.assert_array_equal(model.run(x)[0], oracle.run(x)[0])

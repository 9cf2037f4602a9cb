"""Ten times the nodes or weights must cost about ten times the work and memory to load.

Work is counted in function calls and in LLVM IR, which a busy machine does not change.
"""

import cProfile
import tracemalloc

import numpy as np
import pytest

import strop
from strop.formats import tflite
from strop.operators import primitives as p
from strop.simd import llvm

rng = np.random.default_rng(0)


def chain(layer):
    def function(x, count):
        for i in range(count):
            x = layer(x, i)
        return x

    return function


MODELS = {
    "elementwise": chain(lambda x, i: p.absolute(x - i)),
    "dense": chain(lambda x, i: p.maximum(x @ rng.random((16, 16), np.float32), 0)),
    "concatenation": lambda x, count: p.concat([x + i for i in range(count)], 1),
    "outputs": lambda x, count: [x @ rng.random((16, 16), np.float32) for _ in range(count)],
    "weights": lambda x, count: x @ rng.random((16, 1000 * count), np.float32),
}


def costs(data, monkeypatch):
    texts, compile_object = [], llvm.compile_object
    monkeypatch.setattr(llvm, "compile_object", lambda ir, *rest: texts.append(ir) or compile_object(ir, *rest))
    monkeypatch.setenv("STROP_NO_CACHE", "1")  # so that every kernel is compiled
    tracemalloc.start()
    with cProfile.Profile() as profile:
        model = strop.load(data, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array(
        [sum(entry.callcount for entry in profile.getstats()), sum(map(len, texts)), peak, model.arena_bytes]
    )


@pytest.mark.parametrize("name", MODELS)
def test_ten_times_the_model_costs_at_most_twelve_times(name, monkeypatch):
    warm_up, small, large = (
        tflite.write(strop.trace(lambda x, count=count: MODELS[name](x, count), ((2, 16), np.float32)))
        for count in (2, 20, 200)
    )
    strop.load(warm_up)
    base, grown = costs(small, monkeypatch), costs(large, monkeypatch)
    assert (grown <= 12 * base).all(), f"calls, IR, memory and arena grew from {base} to {grown}"

"""Long entry points: their sections, and the tasks that repeated layers share."""

import re

import numpy as np
import pytest

import strop
from strop import ops
from strop.codegen.emit import entry
from strop.codegen.generate import generate
from strop.simd.targets import find_target

WIDTH = 64
ORDERS = [np.random.default_rng(seed).permutation(WIDTH) for seed in range(40)]
SHUFFLES = [np.eye(WIDTH, dtype=np.float32)[order] for order in ORDERS]


def layers(x, count=40):
    for i, shuffle in enumerate(SHUFFLES[:count]):
        x = x @ shuffle + np.arange(i, i + WIDTH, dtype=np.float32)
    return x


def code(count, threads):
    graph = strop.trace(lambda x: layers(x, count), (("batch", "length", WIDTH), np.float32))
    return generate(graph, find_target("avx2"), threads).module.definitions


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("long_step", [0, 1 << 60], ids=["quick", "optimised"])
def test_sections_run_in_and_between_loops(threads, long_step, monkeypatch):
    def network(x):
        x = layers(x)
        return layers(ops.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, layers(x, 6)), np.int32(0), x)[1], 5)

    monkeypatch.setattr(entry, "LONG_STEP", long_step)
    model = strop.load(strop.trace(network, (("batch", "length", WIDTH), np.float32)), threads=threads)
    for shape in ((1, 1, WIDTH), (2, 150, WIDTH)):
        x = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
        np.testing.assert_array_equal(model.run(x)[0], layers(layers(layers(layers(layers(x), 6), 6), 6), 5))


def test_more_layers_add_no_tasks_and_no_longer_function(monkeypatch):
    monkeypatch.setattr(entry, "SECTION_ITEMS", 8)
    few, many = (
        [text for text in code(count, 2) if re.match("define .*@(task|entry|section)", text)] for count in (20, 40)
    )
    assert 0 < sum("@task" in text.partition("\n")[0] for text in many) <= 2
    assert max(map(len, many)) < 1.2 * max(map(len, few))

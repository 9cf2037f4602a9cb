import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from onnx_models import parse
from runtime.models import counter, dense, load, p, python

import strop
from strop.devices.native import builtin
from strop.formats import tflite

GROWTH = """
    from runtime.models import dense, load, p

    def growth(action, count):
        sizes = []
        for rounds in (count // 5, count):
            for _ in range(rounds):
                action()
            sizes.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        print(sizes[1] - sizes[0])
"""


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("graph", [dense(4), counter(128)], ids=["stateless", "stateful"])
def test_dropping_a_model_frees_its_code_at_once(graph, no_collector):
    model = strop.load(graph)
    model.run(np.ones(model.inputs[0].shape))
    program = model.plans[0].stages[0].program
    held = [weakref.ref(each) for each in (program.library, program.weights, program._calls.program, model.state)]
    del model, program
    assert [each() for each in held] == [None] * 4


def test_dropping_a_large_model_frees_its_weights_at_once(no_collector):
    weights = np.ones((2100, 2100), np.float32)
    model = strop.load(tflite.write(strop.trace(lambda x: x @ weights, weights[:1])))
    held = weakref.ref(model.graph.nodes[-1])
    del model
    assert held() is None


@pytest.mark.linux
def test_memory_is_flat_over_calls_and_over_loads():
    script = """
    import contextlib

    def checked(x):
        p.check(x > 0, "not positive")
        return p.scan(x + 1, "sum", 0)

    def refused():
        with contextlib.suppress(strop.InputError):
            model.run(zeros)

    model, ones, zeros, data = load(checked, (("n",), "f4")), np.ones(3, "f4"), np.zeros(3, "f4"), dense(1)
    growth(lambda: model.run(ones), 1_000_000)
    growth(refused, 100_000)
    growth(lambda: [model.copy().run([1] * size) for size in (1, 2)], 2000)
    growth(lambda: strop.load(data, cache=True).run(np.ones((1, 128))), 500)
    growth(lambda: load(checked, ones).run(ones), 100)
    """
    assert [int(size) < 1 << 20 for size in python(GROWTH + script).split()] == [True] * 5


def test_dropping_a_model_of_several_regions_frees_its_code_at_once(no_collector):
    model = strop.load(parse("(float[n] x) => (int64[1, k] y) { y = NonZero(x) }").SerializeToString())
    model.run(np.ones(3))
    held = [weakref.ref(program) for program in model.plans[0].programs]
    del model
    assert [each() for each in held] == [None, None]


@pytest.mark.parametrize("has_builtin", [True, False])
def test_an_unusually_large_call_gives_its_memory_back(has_builtin, monkeypatch):
    monkeypatch.setattr(builtin, "layouts_hold", lambda: has_builtin)
    model = load(lambda x: p.scan(p.scan(x, "sum", 0), "sum", 1) + 1, (("n", 1024), "f4"))
    small, large = np.ones((4, 1024), "f4"), np.ones((9000, 1024), "f4")

    def kept_after(*inputs):
        for x in inputs:
            assert model.run(x)[0][3, 9] == 41
        return round(tracemalloc.get_traced_memory()[0] / large.nbytes)

    model.run(small)
    tracemalloc.start()
    try:
        assert kept_after(large) == 0
        recurring = kept_after(large)
        assert recurring >= 2  # the arena and the output
        assert kept_after(small) == recurring
        assert kept_after(*[small] * 50) < recurring
    finally:
        tracemalloc.stop()

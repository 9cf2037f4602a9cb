"""Both ways to call a program: the generated builtin, and ctypes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.models import WEIGHTS, counter, load, whole_numbers

import strop
from strop.devices.native import builtin
from strop.devices.native.foreign import ForeignCalls
from strop.devices.protocol import State
from strop.operators import primitives as p

layouts_hold = builtin.layouts_hold.__wrapped__


@pytest.fixture(params=[builtin.Builtins, ForeignCalls])
def way(request, monkeypatch):
    monkeypatch.setattr(builtin, "layouts_hold", lambda: request.param is builtin.Builtins)
    return request.param


@pytest.fixture
def program(way):
    def checked(x, y):
        p.check(y >= 0, "negative")
        return x + y[1], y * 2

    program = load(checked, ((2, 3), "f4"), ((2,), "f4")).plans[0].stages[0].program
    assert isinstance(program._calls, way)
    return program


X, Y = np.arange(6, dtype="f4").reshape(2, 3), np.float32([1, 2])


def test_the_layouts_hold_here():
    assert layouts_hold()


@pytest.mark.parametrize("name", ["TYPE", "DATA", "RANK", "SHAPE", "DTYPE", "FLAGS", "ARRAY_TYPE", "NUMPY_2"])
def test_a_layout_that_has_moved_is_noticed(name, monkeypatch):
    monkeypatch.setattr(builtin, name, getattr(builtin, name) + 8)
    assert not layouts_hold()


def test_a_missing_function_is_noticed(monkeypatch):
    monkeypatch.setattr(builtin, "FUNCTIONS", ["PyList_Gone"])
    assert not layouts_hold()


def test_a_call_takes_only_what_it_was_bound_to(program):
    call = program.bind({}, State(), {1: Y.copy()})
    assert [each.tolist() for each in call(X, Y)] == [(X + 2).tolist(), [2, 4]]
    unaligned = np.ndarray((2, 3), "f4", np.zeros(25, "u1"), 1)
    for x in (X.T.copy(), X.ravel(), X.astype("i4"), X[:, ::-1], X.tolist(), X.view(np.recarray), unaligned, None):
        assert call(x, Y) is None
    assert call(X) is call(X, Y, X, Y) is call(X, Y + 1) is None


def test_outputs_go_into_given_arrays(program):
    call, first, fixed = program.bind({}, State(), into=True), np.zeros_like(X), np.zeros_like(X)
    references, fixed.flags.writeable = sys.getrefcount(first), False
    outputs = call(X, Y, first, None)
    assert outputs[0] is first and first.tolist() == (X + 2).tolist() and outputs[1].tolist() == [2, 4]
    assert call(X, Y) is call(X, Y, fixed, None) is call(X, Y, None, first) is None
    with pytest.raises(strop.InputError, match="negative"):
        call(X, -Y, first, None)
    del outputs
    assert sys.getrefcount(first) == references


def test_state_and_changing_sizes(way):
    model = strop.load(counter())
    assert [model.run(np.ones(4, "f4"))[0][0] for _ in range(3)] == [1, 2, 3]
    model = load(lambda x: abs(x @ WEIGHTS) @ WEIGHTS, (("n", 128), "f4"), threads=2)
    for rows in (1, 300, 2, 301):
        assert_array_equal(model.run(x := whole_numbers(rows, 128))[0], abs(x @ WEIGHTS) @ WEIGHTS)


@pytest.mark.parametrize("callers", [2, 80])
def test_callers_never_share_an_arena(way, callers):
    weights = WEIGHTS[:16, :16]
    model, ready = (
        load(lambda x: abs(abs(x @ weights) @ weights) @ weights, ((8, 16), "f4")),
        threading.Barrier(callers),
    )

    def wrong_results(seed):
        x = whole_numbers(8, 16, seed=seed)
        expected = (abs(abs(x @ weights) @ weights) @ weights + 0).tolist()
        ready.wait()
        count = (40_000 if way is builtin.Builtins else 2000) // callers
        return sum(y.tolist() != expected for (y,) in [model.run(x) for _ in range(count)])

    with ThreadPoolExecutor(callers) as threads:
        assert sum(threads.map(wrong_results, range(callers))) == 0

"""`run(out=...)`, and calls whose sizes keep changing."""

import numpy as np
import pytest
from onnx_models import floats, parse

import strop
from strop.devices.native import builtin
from strop.runtime import dispatch
from strop.runtime.dispatch import Dispatcher

FLIP = """(float[n] x) => (float[n] y, float[n] z) <int64[1] last = {-1}, int64[1] far = {-9999}, int64[1] axis = {0}> {
    y = Slice(x, last, far, axis, last)
    z = Add(x, y)
}"""
WRITE = "(float[n, 4] x, int64[1, 1] i, float[1, 4] row) => (float[n, 4] y) { y = ScatterND(x, i, row) }"


@pytest.fixture(params=["builtin", "ctypes"], autouse=True)
def way_in(request, monkeypatch):
    if request.param == "ctypes":
        monkeypatch.setattr(builtin, "layouts_hold", lambda: False)


@pytest.fixture
def copies(monkeypatch):
    """For each run that did not go straight to the code, whether it had to copy an output."""
    seen, deliver = [], dispatch.deliver

    def noted(specs, results, out):
        seen.append(any(array is not None and array is not result for array, result in zip(out, results)))
        return deliver(specs, results, out)

    monkeypatch.setattr(dispatch, "deliver", noted)
    return seen


def load(text):
    return strop.load(parse(text).SerializeToString())


def test_outputs_are_written_where_they_lie(copies):
    model = load(FLIP)
    for size in (50, 50, 7, 300):
        x, y = floats(size), np.empty(size, np.float32)
        results = model.run(x, out=[y, None])
        assert results[0] is y
        np.testing.assert_equal(results, [x[::-1], x + x[::-1]])
    assert copies == [False]


def test_any_overlap_gives_what_separate_arrays_would():
    model, rng = load(FLIP), np.random.default_rng(0)
    for _ in range(200):
        size, memory = int(rng.integers(1, 100)), floats(400)
        x, y, z = (memory[start : start + size] for start in rng.choice([0, 1, size - 1, size, 2 * size, 300], 3))
        expected, before = memory.copy(), x.copy()
        for array, values in ((y, before[::-1]), (z, before + before[::-1])):
            expected[(array.ctypes.data - memory.ctypes.data) // 4 :][:size] = values
        model.run(x, out=[y, z])
        np.testing.assert_equal(memory, expected)


def test_an_update_shares_its_input(copies):
    model, table, expected = load(WRITE), floats(9, 4), floats(9, 4)
    for i in (3, 0, 8):
        expected[i] = floats(4, seed=i + 1)
        model.run(table, np.array([[i]]), expected[i : i + 1].copy(), out=[table])
    np.testing.assert_equal(table, expected)
    assert copies == [False]


def test_an_output_with_gaps_is_filled():
    x, memory = floats(5), np.zeros(10, np.float32)
    load(FLIP).run(x, out=[memory[::2], None])
    np.testing.assert_equal(memory.reshape(5, 2), np.stack([x[::-1], 0 * x], 1))


@pytest.mark.parametrize(
    "out", [[None], [np.zeros(4, np.float32), None], [np.zeros(5), None], [np.broadcast_to(floats(5), 5), None], [3, 4]]
)
def test_an_output_that_does_not_fit_is_refused(out):
    with pytest.raises(strop.InputError, match="'y'"):
        load(FLIP).run(floats(5), out=out)


def test_new_sizes_are_searched_for_only_where_the_last_plan_fails(monkeypatch):
    model = load("(float[a, n] x, float[b, n] y) => (float[c, n] z) { z = Add(x, y) }")
    searched, search = [], Dispatcher._search
    monkeypatch.setattr(Dispatcher, "_search", lambda *given: searched.append(given[1][1].shape) or search(*given))
    for rows, size in [(3, 2), (3, 5), (3, 9), (1, 9), (1, 4), (1, 0), (3, 4), (3, 6)]:
        x, y = floats(3, size), floats(rows, size, seed=1)
        np.testing.assert_equal(model.run(x, y), [x + y])
    assert searched == [(3, 2), (1, 9), (1, 0), (3, 4)]
    with pytest.raises(strop.InputError):
        model.run(floats(3, 4), floats(2, 4))


def test_one_array_in_place_of_a_list_is_refused():
    with pytest.raises(strop.InputError, match="out must list"):
        load(FLIP).run(floats(5), out=np.empty((2, 5), np.float32))


def test_sizes_from_data_need_no_search_until_they_break_a_guard(monkeypatch):
    model = load("""(float[n] x, float[m] w) => (float[k] y) <float zero = {0}> {
        positive = Greater(x, zero)
        kept = Compress<axis = 0>(x, positive)
        y = Mul(kept, w)
    }""")
    searches, search = [], Dispatcher._search
    monkeypatch.setattr(Dispatcher, "_search", lambda *arguments: searches.append(1) or search(*arguments))
    for size, kept, factors, count in [(9, 4, 4, 1), (9, 4, 4, 1), (20, 7, 7, 1), (20, 1, 7, 2), (20, 7, 7, 3)]:
        x, w = np.where(np.arange(size) < kept, 1 + abs(floats(size)), -1), floats(factors)
        np.testing.assert_equal(model.run(x, w), [x[:kept] * w])
        assert len(searches) == count

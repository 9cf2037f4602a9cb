"""Sequences and optionals as inputs and outputs, against ONNX Runtime."""

import pickle

import commands
import numpy as np
import pytest
from onnx_models import floats, parse
from ort_oracle import session

import strop
from strop.compat.onnxruntime import InferenceSession


def check(text, *feeds):
    data = parse(text).SerializeToString()
    ours, theirs = InferenceSession(data), session(data)
    for side in ("get_inputs", "get_outputs"):
        assert [(x.name, x.type) for x in getattr(ours, side)()] == [(x.name, x.type) for x in getattr(theirs, side)()]
    for feed in feeds:
        for got, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert type(got) is type(wanted)
            for a, b in zip(got, wanted, strict=True) if isinstance(wanted, list) else [(got, wanted)]:
                np.testing.assert_array_equal(a, b, strict=True)
    return ours


def test_sequences_of_any_length_rank_and_size():
    text = """(seq(float[]) s, float[n] x) => (seq(float[]) longer, int64 count, float[] last) <int64 end = {-1}> {
        y = Neg(x)  longer = SequenceInsert(s, y)  count = SequenceLength(s)  z = SequenceAt(s, end)  last = Abs(z)
    }"""
    lists = [[floats(2)], [floats(2), floats(2)], [floats(3, 1), floats(0), floats(1, 2, 2)], [floats(7)]]
    lists.append([np.array(5, np.float32)])
    ours = check(text, *[{"s": items, "x": floats(len(items))} for items in lists])
    plans = len(ours.model.plans)
    ours.run(None, {"s": [floats(11)], "x": floats(4)})
    assert len(ours.model.plans) == plans
    for wrong, problem in [(floats(2), "a list of arrays"), ([np.arange(2)], "arrays of float32"), (None, "NoneType")]:
        with pytest.raises(strop.InputError, match=f"'s': expected .*{problem}"):
            ours.run(None, {"s": wrong, "x": floats(2)})


def test_sequences_whose_length_only_a_run_tells():
    text = """(float[n, 2] x, int64 m, bool c) => (seq(float[]) rows, seq(float[]) grown, seq(float[]) none) {
        rows = SplitToSequence<keepdims = 0>(x)  none = SequenceEmpty()
        grown, last = Loop(m, c, none, x) <body = b (int64 i, bool go, seq(float[]) s, float[] v) =>
            (bool on, seq(float[]) t, float[] w) {
            on = Identity(go)  w = Concat<axis = 0>(v, x)  t = SequenceInsert(s, w)
        }>
    }"""
    check(text, *[{"x": floats(n, 2), "m": np.array(m), "c": np.array(True)} for n, m in [(3, 2), (1, 4), (2, 0)]])


def test_the_command_shows_and_stores_each_item(tmp_path):
    text = "(float[3] x) => (seq(float[]) y) <int64[2] s = {1, 2}> { y = SplitToSequence(x, s) }"
    (path := tmp_path / "a.onnx").write_bytes(parse(text).SerializeToString())
    np.save(tmp_path / "x.npy", np.float32([1, 2, 3]))
    assert commands.strop("run", path, tmp_path / "x.npy").status == 0
    outcome = commands.strop("run", path, tmp_path / "x.npy", "-o", tmp_path / "y.npz", "--json")
    assert outcome.status == 0 and "[[1.0],[2.0,3.0]]" in "".join(outcome.out.split())
    assert {key: y.tolist() for key, y in np.load(tmp_path / "y.npz").items()} == {"y[0]": [1], "y[1]": [2, 3]}


def test_a_cached_or_pickled_model_still_takes_lists(tmp_path):
    text = "(seq(float[]) s) => (float[] y) { y = ConcatFromSequence<axis = 0>(s) }"
    (path := tmp_path / "a.onnx").write_bytes(parse(text).SerializeToString())
    items = [floats(2), floats(2, seed=1)]
    (first := strop.load(path)).run(items)
    pickled = [pickle.loads(pickle.dumps(model)) for model in (first, strop.load(first.graph))]
    for model in (strop.load(path, compile=False), *pickled):
        np.testing.assert_array_equal(model.run(items)[0], np.concatenate(items))


def test_items_are_converted_only_if_they_keep_their_values():
    text = "(seq(int32[]) s) => (int32[] y) { y = ConcatFromSequence<axis = 0>(s) }"
    model = strop.load(parse(text).SerializeToString())
    assert model.run([[1, 2], [], np.int8([3])])[0].tolist() == [1, 2, 3]
    for wrong, problem in [([2**40 + 1], "outside its range"), ([[1], [2, 3]], "cannot read a list")]:
        with pytest.raises(strop.InputError, match=problem):
            model.run([wrong])


def test_optionals():
    text = """(optional(float[2]) o, float[2] x) => (optional(float[2]) same, float[2] y) {
        same = Identity(o)  has = OptionalHasElement(o)
        y = If(has) <then_branch = a () => (float[2] p) { e = OptionalGetElement(o)  p = Add(e, x) },
            else_branch = b () => (float[2] q) { q = Neg(x) }>
    }"""
    check(text, {"o": floats(2, seed=1), "x": floats(2)}, {"o": None, "x": floats(2)}, {"x": floats(2)})

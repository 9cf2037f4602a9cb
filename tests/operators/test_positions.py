"""Positions among more elements than int32 can count."""

import numpy as np
import pytest
from onnx_models import assert_agrees, floats, parse, single

import strop
from strop.operators.primitives import movement

X, PLACES = floats(9, 8), np.array([[8, 7], [0, -1], [-9, 3]])
WIDENED = {
    "ArgMax": ([X.ravel()], {}),
    "ArgMin": ([X.ravel()], {"select_last_index": 1}),
    "Gather": ([X.ravel(), np.array([71, -1, 5], np.int32)], {}),
    "GatherND": ([X, PLACES], {}),
    "GatherElements": ([X, PLACES], {}),
    "ScatterND": ([X, PLACES, floats(3)], {}),
    "ScatterElements": ([X, PLACES, floats(3, 2)], {}),
    "NonZero": ([X > 0], {}),
    "Compress": ([X.ravel(), X.ravel() > 1], {"axis": 0}),
}


@pytest.fixture
def narrow_integers(monkeypatch):
    """Make the operators act as if int32 ended at 50."""
    monkeypatch.setattr(movement, "MOST_INT32", 50)


@pytest.mark.parametrize("op", WIDENED)
def test_positions_widen(op, narrow_integers):
    inputs, attrs = WIDENED[op]
    assert_agrees(single(op, inputs, symbolic=[0], **attrs), inputs)


def test_an_operator_whose_positions_cannot_widen_refuses(narrow_integers):
    model = strop.load(single("TopK", [X.ravel()], [[2]], outputs=2, symbolic=[0]).SerializeToString())
    assert model.run(np.arange(50, dtype=np.float32))[1].tolist() == [49, 48]
    with pytest.raises(strop.InputError, match="51 elements are too many"):
        model.run(floats(51))


def test_a_table_of_over_two_billion_bytes():
    table = np.zeros((8_400_000, 256), np.int8)  # untouched pages take no memory
    table[-5], table[3] = 7, 2
    text = """(int8[n, 256] x, int64[2, 2] places, int64[2] flat) => (int8[2] y, int8[2] z) <int64[1] all = {-1}> {
        y = GatherND(x, places)
        row = Reshape(x, all)
        z = Gather(row, flat) }"""
    model = strop.load(parse(text).SerializeToString())
    for rows in (10, len(table)):
        results = model.run(table[-rows:], [[rows - 5, 3], [1, 0]], [256 * (rows - 5), -1])
        assert np.array(results).tolist() == [[7, 0], [7, 0]]

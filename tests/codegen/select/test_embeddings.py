"""An embedding is read from the packed weights of a product that it is tied to, or else stored in fewer bytes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import strop
from strop.codegen.select import embeddings
from strop.operators import primitives as p

ROWS, DEPTH = 1003, 70


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch):
    monkeypatch.setattr(embeddings, "LARGE", 1 << 16)
    monkeypatch.setattr(embeddings, "COMPARED", 1 << 13)


def table_of(stored, seed=0):
    table = np.random.default_rng(seed).standard_normal((ROWS, DEPTH)).astype(stored).astype(np.float32)
    table[5, :2] = -0.0, 0.0
    return table


def weight_bytes(table, head, **options):
    """Of a model that looks rows up in `table` and multiplies the first by `head`, whose results are checked."""

    def forward(tokens):
        rows = p.take(table, tokens)
        return rows, rows[:1] @ head.T

    model = strop.load(strop.trace(forward, (("n",), np.int32)), **options)
    tokens = np.int32([ROWS - 1, -3, ROWS + 9, *range(ROWS)])
    rows, scores = model.run(tokens)
    assert rows.tobytes() == table[tokens.clip(0, ROWS - 1)].tobytes()
    assert_allclose(scores, table[-1:] @ head.T, atol=1e-4)
    if "device" not in options:
        return sum(pack.blob.data.size for pack in model.plans[-1].stages[0].program.weights.packs)


@pytest.mark.parametrize("target", ["host", "scalar"])
@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tied_weights_are_stored_once(stored, target):
    table = table_of(stored)
    assert weight_bytes(table, table.copy(), target=target) < 1.1 * table.nbytes
    weight_bytes(table, table, target=target, device="prepared")


def test_a_head_that_differs_in_one_number_is_not_tied():
    head = (table := table_of(np.float32)).copy()
    head[-2, -1] += 1
    assert weight_bytes(table, head) >= 2 * table.nbytes


def test_a_table_of_its_own_takes_16_bits_if_they_hold_it():
    table = table_of(ml_dtypes.bfloat16)
    assert weight_bytes(table, table_of(np.float32, seed=1)) < 1.6 * table.nbytes

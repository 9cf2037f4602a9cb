"""Attention over a paged cache, against plain attention in float64 over each sequence's own keys and values."""

import numpy as np
import pytest
from guarded import KERNEL_TARGETS, Guarded

import strop
from strop.operators.layers import paged_attention as paged
from strop.operators.layers.paged_attention import PAGE


class Batch:
    """Sequences of these lengths, with queries for the last `news` of each. Their pages lie in any order, and what no
    sequence has written is NaN."""

    def __init__(self, lengths, news, heads, shared, depth, half=False, window=None):
        rng, counts = np.random.default_rng(0), [-(-length // PAGE) for length in lengths]
        pages = np.split(rng.permutation(sum(counts)), np.cumsum(counts)[:-1])
        self.table = np.array([np.pad(each, (0, max(counts) - len(each))) for each in pages], np.int32)
        self.keys, self.values = ([rng.standard_normal((n, shared, depth), np.float32) for n in lengths] for _ in "kv")
        self.slots = np.concatenate(
            [(own[:, None] * PAGE + np.arange(PAGE)).ravel()[:n] for own, n in zip(pages, lengths)]
        )
        ends = [(i, end) for i, n in enumerate(lengths) for end in range(n - news[i] + 1, n + 1)]
        self.spans = np.array([(i, max(end - (window or end), 0), end) for i, end in ends], np.int32)
        self.queries = 3 * rng.standard_normal((len(ends), heads, depth), np.float32)
        self.bias = rng.standard_normal((len(ends), heads, max(counts) * PAGE), np.float32)
        self.dtype = np.float16 if half else np.float32
        self.pool = np.full(paged.pool_shape(sum(counts), shared, depth), np.nan, self.dtype)

    def inputs(self):
        new = [np.concatenate(each) for each in (self.keys, self.values)]
        return [self.queries, self.pool, self.slots, *new, self.table, self.spans, self.bias]

    def specs(self):
        names = ["n", "pages", "new", "new", "new", "sequences", "n", "n"]
        return [((name, *x.shape[1:]), x.dtype) for name, x in zip(names, self.inputs())]

    def expected(self, cap, biased):
        results = []
        for query, bias, (i, first, end) in zip(self.queries.astype(float), self.bias, self.spans):
            own = [x[i][first:end].astype(self.dtype) for x in (self.keys, self.values)]
            keys, values = (x.repeat(len(query) // x.shape[1], 1) for x in own)
            scores = np.einsum("hd,khd->hk", query, keys) * 0.2
            scores = cap * np.tanh(scores / cap) if cap else scores
            weights = np.exp(scores + bias[:, first:end] if biased else scores)
            results.append(np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values))
        return np.array(results)


def layer(cap=0.0, biased=False):
    def attend(queries, pool, slots, keys, values, table, spans, bias):
        pool = paged.stored(pool, slots, keys, values)
        return paged.attend(queries, pool, table, spans, 0.2, cap, bias if biased else None)

    return attend


CASES = {
    "grouped": (Batch([1, 70, 530, 33], [1, 70, 3, 1], 9, 3, 64, half=True), 0.0, False),
    "windowed": (Batch([1100, 45], [9, 45], 4, 4, 72, window=37), 5.0, False),
    "biased": (Batch([16, 17], [16, 5], 7, 1, 6, half=True), 0.0, True),
}


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_sequences_of_any_lengths(target):
    for batch, cap, biased in list(CASES.values())[list(KERNEL_TARGETS).index(target) % 2 :]:
        guarded = Guarded(layer(cap, biased), batch.specs(), target)
        assert "paged_attention" in str(guarded.generated.module)
        (got,) = guarded.run(batch.inputs(), at_end=True)
        np.testing.assert_allclose(got, batch.expected(cap, biased), atol=1e-5)


@pytest.mark.parametrize("options", [{"threads": 3}, {"device": "reference"}, {"skip": "paged-attention"}])
@pytest.mark.parametrize("case", CASES)
def test_on_threads_and_without_the_kernel(case, options):
    batch, cap, biased = CASES[case]
    (got,) = strop.load(strop.trace(layer(cap, biased), *batch.specs()), **options).run(*batch.inputs())
    np.testing.assert_allclose(got, batch.expected(cap, biased), atol=1e-5)


@pytest.mark.parametrize("case", ["grouped", "windowed"])
def test_a_query_gets_the_same_bits_alone(case):
    batch, cap, _ = CASES[case]
    model = strop.load(strop.trace(layer(cap), *batch.specs()))
    queries, *cache, spans, bias = batch.inputs()
    alone = [model.run(queries[i : i + 1], *cache, spans[i : i + 1], bias[:1])[0][0] for i in range(len(spans))]
    np.testing.assert_array_equal(alone, model.run(*batch.inputs())[0])


def test_no_table_or_span_leads_outside_the_pool():
    batch = Batch([20, 40], [2, 3], 2, 1, 16)
    batch.table[:], batch.spans[:] = [[-5], [1 << 30]], [9, -3, 1 << 30]
    batch.pool[:] = 0
    (got,) = Guarded(layer(), batch.specs(), next(iter(KERNEL_TARGETS))).run(batch.inputs(), at_end=True)
    assert np.isfinite(got).all()

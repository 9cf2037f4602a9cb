"""Small graphs for the kernels that are not plain products. `tests/codegen/select/test_families.py` forces each
candidate that any of them is offered, and fails if a listed method meets none of them."""

import block_weights
import numpy as np

from strop.operators import primitives as p
from strop.operators.classical.trees import Ensemble, Scores
from strop.operators.classical.trees import Tests as Questions
from strop.operators.layers import paged_attention
from strop.operators.layers.linear_attention import linear_attention
from strop.operators.tensors import shapes


def forest(rng, count, size, width):
    """Lopsided trees: each node takes the place of any leaf so far."""
    branches, leaves = np.zeros((count * size, 2), int), 0
    for first in range(0, count * size, size):
        free = [(first, 0), (first, 1)]
        for node in range(first + 1, first + size):
            branches[free.pop(rng.integers(len(free)))] = node
            free += [(node, 0), (node, 1)]
        branches[tuple(zip(*free))] = ~np.arange(leaves, leaves := leaves + len(free))
    features, modes, splits, missing = rng.integers([[5], [6], [4], [2]], size=(4, count * size))
    tests = Questions(np.arange(count) * size, features, modes, splits - 1.0, missing, branches)
    scores = Scores(*np.indices((leaves, width)).reshape(2, -1), rng.standard_normal(leaves * width), width)
    return lambda x: Ensemble(x, tests).total(scores)


def attention(queries, keys, values):
    scores = queries @ p.transpose(keys, (0, 1, 3, 2)) * 0.25
    powers = p.exp(scores - p.reduce(scores, "max", [-1]))
    return powers / p.reduce(powers, "sum", [-1]) @ values


def block_product(x):
    record, _ = block_weights.weights(np.random.default_rng(0), channels=37, depth=96, bits=4, block=32)
    return x @ p.transpose(record(), (1, 0))


def paged(queries, keys, values):
    """One sequence, whose keys and values go into an empty pool."""
    positions = p.iota(queries.shape[0])
    pool = p.full(paged_attention.pool_shape(positions.size // paged_attention.PAGE + 1, 2, 16), 0, np.float32)
    spans = shapes.stack([positions * 0, positions * 0, positions + 1], 1)
    pool = paged_attention.stored(pool, positions, keys, values)
    return paged_attention.attend(queries, pool, p.iota(pool.shape[0])[None], spans, 0.25)


def delta_rule(queries, keys, values, state, gates):
    unit_keys = keys / p.sqrt(p.reduce(keys * keys, "sum", [-1]))
    return p.concat(linear_attention(queries, unit_keys, values, state, -abs(gates), p.sigmoid(gates)), 2)


def top_scores(x):
    return p.cast(p.top_indices(x, 9), np.float32)


# A function of float32 tensors, and their shapes. The sizes with names are left open.
CASES = {
    "attention": (attention, [(1, 2, "n", 16)] * 3),
    "block-product": (block_product, [(2, "n", 96)]),
    "paged-attention": (paged, [("n", 4, 16), ("n", 2, 16), ("n", 2, 16)]),
    "linear-attention": (delta_rule, [(1, 2, "n", 8), (1, 2, "n", 8), (1, 2, "n", 83), (1, 2, 8, 83), (1, 2, "n", 1)]),
    "sort": (top_scores, [("n", 203)]),
    "forest": (forest(np.random.default_rng(0), count=30, size=9, width=2), [("n", 5)]),
}

"""The attention kernel, from each way to spell attention, against the plain operators in NumPy."""

import numpy as np
import pytest
from guarded import HOST, KERNEL_TARGETS, Guarded

from strop.kernels.attention import Attention
from strop.kernels.attention.int16 import int16_product
from strop.kernels.step import Step
from strop.operators import primitives as p
from strop.operators.layers import attention as a
from strop.operators.layers.normalization import softmax
from strop.settings import Settings

F = np.float32
LOWEST = np.finfo(F).min
VECTOR_TARGETS = [name for name, target in KERNEL_TARGETS.items() if target.vector_bytes]
SPECS = [(("b", 6, "q", 24), F), (("b", 2, "k", 24), F), (("b", 2, "k", 20), F), (("b", 1, "q", "k"), bool)]


def operands(queries, keys, batch=2):
    """The mask is causal, with padding before and after, and holes."""
    rng = np.random.default_rng([queries, keys])
    sizes = {"b": batch, "q": queries, "k": keys}
    arrays = [rng.standard_normal([sizes.get(dim, dim) for dim in shape], F) * 2 for shape, _ in SPECS]
    places, last = np.arange(keys), np.arange(queries)[:, None] + max(keys - queries, 0) * 3 // 4
    return [*arrays[:3], (places <= last) & (places >= keys // 5) & (arrays[3] > -3) | (places == keys // 5)]


def is_fused(guarded):
    return any(isinstance(item, Step) and isinstance(item.kernel, Attention) for item in guarded.generated.items)


def plain(change):
    return lambda q, k, v, mask: a.weigh(softmax(change(a.scores(q, k), mask)), v)


def repeated(x):
    batch, heads, *matrix = x.shape
    return p.reshape(p.broadcast_to(x[:, :, None], (batch, heads, 3, *matrix)), (batch, heads * 3, *matrix))


def swapped(x):
    return p.transpose(x, (*range(x.rank - 2), -1, -2))


def as_pytorch_exports_it(q, k, v, mask):
    weights = softmax((q * 0.4) @ (swapped(repeated(k)) * 0.4) + p.where(mask, F(0), F(-np.inf)))
    return p.where(p.not_equal(weights, weights), F(0), weights) @ repeated(v)


def with_heads_in_the_batch(q, k, v, mask):
    flat = [p.reshape(x, (q.shape[0] * 6, *x.shape[2:])) for x in (q, repeated(k), repeated(v))]
    scores = flat[0] @ swapped(flat[1])
    masked = p.reshape(scores, (*q.shape[:3], k.shape[2])) + p.where(mask, F(0), LOWEST)
    return softmax(p.reshape(masked, scores.shape)) @ flat[2]


def windowed(scores, _):
    rows, places = p.iota(scores.shape[2])[:, None], p.iota(scores.shape[3])
    return scores + p.where((places <= rows) & (places > p.minimum(rows, scores.shape[3] - 1) - 7), F(0), F(-np.inf))


SPELLINGS = {
    "no mask": plain(lambda s, mask: s),
    "a bias of -inf": plain(lambda s, mask: s + p.where(mask, F(0), F(-np.inf))),
    "a finite bias first": plain(lambda s, mask: p.where(mask, F(0.5), F(-9)) + s),
    "padding": plain(lambda s, mask: s + (1 - p.cast(mask[:, :, -1:], F)) * LOWEST),
    "a bias for each head": plain(lambda s, mask: s + p.cast(mask, F) * np.arange(6, dtype=F)[:, None, None]),
    "a finite fill": plain(lambda s, mask: p.where(~mask, F(-4), s)),
    "a fill and a bias": plain(lambda s, mask: p.where(mask, s, LOWEST) + p.cast(mask[:, :, :1], F)),
    "a bias and a fill": plain(lambda s, mask: p.where(mask, s + p.cast(mask[:, :, :1], F), F(-np.inf))),
    "a soft cap": plain(lambda s, mask: a.capped(s, 3.0) + p.where(mask, F(0), LOWEST)),
    "a window": plain(windowed),
    "pytorch": as_pytorch_exports_it,
    "heads in the batch": with_heads_in_the_batch,
    "one key head": lambda q, k, v, mask: softmax(q @ swapped(k[:, :1]) / 5) @ v[:, :1],
    "no heads": lambda q, k, v, mask: softmax(q[:, 0] @ swapped(k[:, 0]) + p.cast(mask[:, 0], F)) @ v[:, 0],
    "no batch": lambda q, k, v, mask: softmax(q[0, 0] @ swapped(k[0, 0])) @ v[0, 0],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    guarded = Guarded(SPELLINGS[name], SPECS, HOST)
    assert is_fused(guarded)
    for sizes in [(1, 1), (1, 200), (45, 45), (70, 230)]:
        guarded.check(*operands(*sizes), share=1e-5)
    arrays = operands(9, 30)
    np.testing.assert_allclose(guarded.run_prepared(arrays), guarded.reference.run(*arrays), atol=5e-5)


@pytest.mark.parametrize("target", VECTOR_TARGETS)
def test_tile_edges(target):
    guarded = Guarded(as_pytorch_exports_it, SPECS, target)
    for queries, keys in [
        (2, 3),
        (3, 64),
        (7, 65),
        (8, 96),
        (9, 97),
        (16, 7),
        (31, 17),
        (32, 193),
        (41, 129),
        (57, 57),
    ]:
        guarded.check(*operands(queries, keys, batch=1), share=1e-5)


@pytest.mark.parametrize(("heads", "queries", "keys", "depth"), [(1, 50, 50, 3), (5, 1, 9, 64), (9, 33, 100, 16)])
def test_fixed_sizes_on_threads(heads, queries, keys, depth):
    rng = np.random.default_rng(depth)
    arrays = [rng.standard_normal((1, n, count, depth), F) for n, count in ((heads, queries), (1, keys), (1, keys))]
    causal = np.where(np.tri(queries, keys, keys - queries, dtype=bool), 0, LOWEST).astype(F)
    guarded = Guarded(lambda q, k, v: softmax(q @ swapped(k) + causal) @ v, arrays, HOST, threads=3)
    assert is_fused(guarded)
    guarded.check(*arrays, share=1e-5)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("name", ["a bias of -inf", "padding", "pytorch"])
def test_a_query_that_sees_nothing_gets_what_the_plain_operators_give(name, queries):
    *arrays, mask = operands(queries, 100)
    mask[1, :, -1] = False
    Guarded(SPELLINGS[name], SPECS, HOST).check(*arrays, mask, share=1e-5)


@pytest.mark.parametrize("filler", [-4, LOWEST, -np.inf])
def test_a_fill_replaces_scores_outside_a_window_too(filler):
    *arrays, mask = operands(12, 30)
    mask[1, :, -1] = False
    spelled = plain(lambda s, mask: p.where(mask, windowed(s, mask), F(filler)))
    Guarded(spelled, SPECS, HOST).check(*arrays, mask, share=1e-5)


@pytest.mark.parametrize("queries", [1, 40])
def test_extreme_operands(queries):
    guarded = Guarded(SPELLINGS["a bias of -inf"], SPECS, HOST)
    q, k, v, mask = operands(queries, 300)
    (clean,) = guarded.run([q, k, v, mask], True)
    k[:, :, :60], v[:, :, :60] = np.nan, np.inf  # hidden from every query
    v[0, 0, :, 3], q[1, 2, 0, 5] = -3e38, np.nan
    clean[0, :3, :, 3], clean[1, 2, 0] = -3e38, np.nan
    np.testing.assert_allclose(guarded.run([q, k, v, mask], True)[0], clean, rtol=2e-6)
    one_hot = np.broadcast_to(np.arange(300) == 123, mask.shape).copy()
    np.testing.assert_array_equal(guarded.run([q, k, v, one_hot], True)[0][0, 5, -1], v[0, 1, 123])


@pytest.mark.parametrize("target", [name for name in VECTOR_TARGETS if int16_product(KERNEL_TARGETS[name])])
def test_sixteen_bits(target):
    def attention(q, k, v, mask):
        return as_pytorch_exports_it(*[p.concat([x] * 4, 3) for x in (q / 4, k, v)], mask)

    specs = [([{"k": "q"}.get(dim, dim) for dim in shape], dtype) for shape, dtype in SPECS]
    guarded = Guarded(attention, specs, target, settings=Settings(precision=16))
    assert guarded.chosen == ["attention/int16"]
    for count in (1, 7, 35, 195):
        guarded.check(*operands(count, count, batch=1), share=5e-4)
    q, k, v, mask = operands(96, 96)
    np.testing.assert_allclose(guarded.run_prepared([q, k, v, mask]), guarded.run([q, k, v, mask], True), atol=3e-3)
    q[0], v[0], mask[0], v[1, 1, 30, 2] = 0, -7, True, np.inf  # the largest sums that a block can have
    (result,) = guarded.run([q, k, v, mask], True)
    np.testing.assert_allclose(result[0], -7, rtol=1e-6)
    assert not np.isfinite(result[1, 3:, 30:, 2]).any()


@pytest.mark.parametrize("trouble", ["hidden values", "biased channels", "one feature", "hidden NaN"])
def test_sixteen_bits_leave_uneven_heads_to_floats(trouble):
    q, k, v, mask = operands(70, 70)
    mask[..., 50:] = False
    if trouble == "hidden values":
        v[:, 0, 50:] *= 1000
    elif trouble == "biased channels":
        k[:, 0, :, 0] += 1000
        q[..., 1] += 100
    elif trouble == "one feature":
        v[:, 1, :, 2] *= 1e6
    else:
        k[:, 0, 60] = np.nan
    settings = Settings(precision=16, force=("attention/int16",))
    rounded, plain = (Guarded(as_pytorch_exports_it, SPECS, "narrow-int16", settings=s) for s in (settings, Settings()))
    assert rounded.chosen == ["attention/int16"]
    np.testing.assert_allclose(rounded.run([q, k, v, mask], True), plain.run([q, k, v, mask], True), 1e-5, 4e-3)


def test_values_with_more_axes_than_the_scores():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(4, 5, 8), (4, 8, 7), (4, 1, 7, 8)]]
    Guarded(lambda q, k, v: softmax(q @ k) @ v, arrays, HOST).check(*arrays, share=1e-5)


@pytest.mark.parametrize("name", ["a finite fill", "a fill and a bias", "a bias and a fill"])
def test_a_fill_replaces_a_score_that_is_nan(name):
    q, k, v, mask = operands(34, 100)
    k[:, :, 40], mask[..., 40] = np.nan, False
    guarded = Guarded(SPELLINGS[name], SPECS, HOST)
    assert np.isfinite(guarded.reference.run(q, k, v, mask)).all()
    guarded.check(q, k, v, mask, share=1e-5)


@pytest.mark.parametrize("queries", [1, 40])
def test_no_keys_give_zeros(queries):
    (result,) = Guarded(SPELLINGS["a bias of -inf"], SPECS, HOST).run(operands(queries, 0), True)
    np.testing.assert_array_equal(result, np.zeros((2, 6, queries, 20), F), strict=True)


def test_scores_that_are_also_an_output_are_computed_plainly():
    def both(q, k, v, mask):
        return a.weigh(weights := softmax(a.scores(q, k)), v), weights

    assert not is_fused(Guarded(both, SPECS, HOST))

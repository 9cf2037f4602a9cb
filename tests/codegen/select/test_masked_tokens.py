"""Encoders that skip their padding give what the same graphs mean, for any mask."""

import numpy as np
import onnx
import pytest
from guarded import Guarded

import strop
import strop.compat.onnxruntime as ort
from strop.operators import primitives as p
from strop.operators.layers import attention
from strop.operators.layers.normalization import layer_norm, softmax

WIDTH, HEADS, LOWEST = 32, 2, float(np.finfo(np.float32).min)


def additive(scores, mask):
    return scores + ((1 - p.cast(mask, np.float32)) * -10000)[:, None, None]


def square(scores, mask):
    """As transformers spells it for `scaled_dot_product_attention`."""
    hidden = 1 - p.cast(p.broadcast_to(mask[:, None, None], (mask.shape[0], 1, *scores.shape[2:])), np.float32)
    return scores + p.where(p.cast(hidden, bool), np.float32(LOWEST), hidden)


def filled(scores, mask):
    return p.where(p.equal(mask, 0)[:, None, None], np.float32(-1e9), scores)


def by_distance(scores, mask):
    distances = p.cast(abs(p.iota(mask.shape[1]) - p.iota(mask.shape[1])[:, None]), np.float32)
    return additive(scores + distances * np.float32([[[-0.5]], [[-0.1]]]), mask)


def causal(scores, mask):
    return additive(scores + attention.as_bias(attention.band_mask(*scores.shape[2:], back=9), scores), mask)


def first_token(x, mask):
    return p.tanh(x[:, 0])


def mean(x, mask):
    weights = p.cast(p.broadcast_to(mask[..., None], x.shape), np.float32)
    return p.reduce(x * weights, "sum", [1]) / p.maximum(p.reduce(weights, "sum", [1]), 1)


def largest(x, mask):
    return p.reduce(p.where(mask[..., None] > 0, x, np.float32(-9)), "max", [1])


def every_token(x, mask):
    return x


def mean_of_all(x, mask):
    return p.reduce(x, "sum", [1])


def encoder(masked, head, flat=False, turns=False):
    def network(x, mask):
        rng = np.random.default_rng(0)

        def linear(y):
            weights = rng.standard_normal((WIDTH, WIDTH), np.float32) / 4
            return p.reshape(p.reshape(y, (y.size // WIDTH, WIDTH)) @ weights, y.shape) if flat else y @ weights

        angles = p.cast(p.iota(x.shape[1]), np.float32)[:, None] * np.float32([1, 0.5, 0.1, 0.01])
        for _ in range(2):
            queries, keys, values = (attention.split_heads(linear(x), HEADS) for _ in range(3))
            if turns:
                queries, keys = (attention.rotary(y, p.cos(angles), p.sin(angles)) for y in (queries, keys))
            mixed = attention.weigh(softmax(masked(attention.scores(queries, keys), mask)), values)
            x = layer_norm(x + linear(attention.merge_heads(mixed)), None, None)
            x = x + linear(p.maximum(linear(x), 0))
        return head(x, mask)

    return network


def specs(count="batch", length="tokens"):
    return [((count, length, WIDTH), np.float32), ((count, length), np.int64)]


def inputs(count, length, seed=0):
    """Padding on the right, on the left and in holes, and then no tokens at all, no padding, and other numbers."""
    rng, positions = np.random.default_rng(seed), np.arange(length)
    kinds = [positions <= length // 3, positions >= length // 2, rng.random(length) < 0.5, 0, 1, positions % 3 - 1]
    mask = [np.broadcast_to(kinds[(i + seed) % 6], length) for i in range(count)]
    return [rng.standard_normal((count, length, WIDTH), np.float32), np.array(mask, np.int64)]


def check(guarded, arrays):
    """A row that sees nothing has scores near -10,000, where float32's steps are a thousandth."""
    (got,), (expected,) = guarded.run(arrays, at_end=True), guarded.reference.run(*arrays)
    sees = (arrays[1] == 1).any(1)
    np.testing.assert_allclose(got[sees], expected[sees], atol=2e-4)
    np.testing.assert_allclose(got[~sees], expected[~sees], atol=5e-2)


@pytest.mark.parametrize(
    ("masked", "head", "traits"),
    [
        (additive, first_token, {}),
        (square, first_token, {"flat": True}),
        (filled, mean, {"turns": True}),
        (by_distance, largest, {}),
        (square, mean, {"flat": True}),
    ],
)
def test_any_mask_gives_the_same_answers(masked, head, traits):
    guarded = Guarded(encoder(masked, head, **traits), specs(), "host", threads=2)
    assert "attention/packed" in guarded.chosen
    for seed, (count, length) in enumerate([(6, 70), (1, 1), (7, 5), (1, 33), (2, 16)]):
        check(guarded, inputs(count, length, seed))


def test_ranges_of_keys_are_counted_among_the_kept_ones():
    guarded = Guarded(encoder(causal, mean), specs(), "host")
    assert "attention/packed" in guarded.chosen
    x, mask = inputs(3, 70)
    mask[1:] = np.arange(70) % 3 != 1  # every query still sees a real token
    check(guarded, [x, mask])
    np.testing.assert_allclose(guarded.run_prepared([x, mask])[0], guarded.reference.run(x, mask)[0], atol=2e-4)


@pytest.mark.parametrize("count", [1, 6])
def test_fixed_sizes_that_equal_the_width(count):
    guarded = Guarded(encoder(additive, first_token, flat=True), specs(count, WIDTH), "host")
    assert "attention/packed" in guarded.chosen
    check(guarded, inputs(count, WIDTH))


def test_padding_is_not_read_and_one_sequence_cannot_spoil_another():
    model = strop.load(strop.trace(encoder(additive, largest), *specs()))
    x, mask = inputs(3, 40)
    (clean,) = model.run(x, mask)
    x[mask == 0], x[1] = np.nan, np.nan
    np.testing.assert_array_equal(model.run(x, mask)[0][::2], clean[::2])


@pytest.mark.parametrize("head", [every_token, mean_of_all])
def test_padding_that_reaches_an_output_is_computed(head):
    guarded = Guarded(encoder(additive, head), specs(), "host")
    assert "attention/packed" not in guarded.chosen
    check(guarded, inputs(3, 9))


@pytest.mark.parametrize("device", ["native", "reference"])
@pytest.mark.parametrize("masked", [additive, square, causal])
def test_skip_padding_writes_zeros_at_masked_tokens_only(masked, device):
    def head(x, mask):
        return [x, x[..., 0], mean(x, mask)[:, 0]]  # the last has as many features as there are tokens

    graph, arrays = strop.trace(encoder(masked, head), *specs("batch", WIDTH)), inputs(5, WIDTH)
    tokens, scores, pooled = strop.load(graph, device="reference").run(*arrays)
    model = strop.load(graph, device=device, skip_padding=True)
    for got, expected in zip(
        model.run(*arrays), [tokens * arrays[1][..., None], scores * arrays[1], pooled], strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=2e-4)
        assert not got[expected == 0].any()
    if device == "native":
        assert any("packed" in layer.kernel for layer in model.profile(*arrays).layers)


def test_the_session_entry():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]> g (float[b, 1, t, 4] x, float[b, 1, 1, t] bias) => (float[b, t, 4] y) {
            keys = Transpose<perm = [0, 1, 3, 2]>(x)
            products = MatMul(x, keys)
            scores = Add(products, bias)
            weights = Softmax(scores)
            mixed = MatMul(weights, x)
            axis = Constant<value_ints = [1]>()
            y = Squeeze(mixed, axis)
        }""").SerializeToString()
    feed = {"x": np.ones((1, 1, 3, 4), np.float32), "bias": np.float32([[[[0, 0, LOWEST]]]])}
    options = ort.SessionOptions()
    options.add_session_config_entry("strop.skip_padding", "1")
    np.testing.assert_allclose(ort.InferenceSession(model, options).run(None, feed)[0][0, :, 0], [1, 1, 0], atol=1e-6)

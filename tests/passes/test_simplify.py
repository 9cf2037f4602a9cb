"""Each pass does what it says, and leaves the values as they were."""

from collections import Counter

import numpy as np
import pytest
import scipy.special
from guarded import noise

import strop
from strop.ir import check_graph
from strop.operators import primitives as p
from strop.operators.layers.activations import gelu
from strop.operators.layers.normalization import softmax
from strop.operators.numbers.quantized import dequantize, round_into
from strop.passes import PASSES


def after(name, function, *arrays, rtol=0):
    """The operators that are left after the pass."""
    return Counter(node.op for node in nodes_after([name], function, *arrays, rtol=rtol))


def nodes_after(names, function, *arrays, rtol=0):
    graph = rewritten = strop.trace(function, *arrays)
    for name in names:
        rewritten = PASSES[name](rewritten)
    check_graph(rewritten)
    for got, want in zip(*[strop.load(each, device="reference").run(*arrays) for each in (rewritten, graph)]):
        np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * np.abs(want).max(), strict=True)
    return rewritten.nodes


def channels_first_convolution(rng, x, channels):
    weights = p.constant(noise(rng, (channels, 1, 1, x.shape[1]), "f"))
    return p.transpose(p.convolve(p.transpose(x, (0, 2, 3, 1)), weights), (0, 3, 1, 2))


def test_a_channels_first_network_keeps_only_its_outer_transposes():
    rng = np.random.default_rng(0)

    def network(x):
        x = p.maximum(channels_first_convolution(rng, x, 6) + noise(rng, (6, 1, 1), "f"), 0.0)
        x = x * p.sigmoid(channels_first_convolution(rng, p.reduce(x, "sum", (2, 3)), 6))
        x = p.pad(p.concat([x, x[:, :2] + x[:, 4:]], 1), ((0, 0), (0, 0), (1, 0), (0, 2)))
        n, c, h, w = x.shape
        doubled = p.reshape(p.broadcast_to(x[:, :, :, None, :, None], (n, c, h, 2, w, 2)), (n, c, 2 * h, 2 * w))
        return channels_first_convolution(rng, p.take(doubled, np.array([2, 0, 1]), 3), 5)

    assert after("sink-layout", network, noise(rng, (2, 3, 4, 5), "f"))["transpose"] == 2


@pytest.mark.parametrize("move", [lambda x: p.transpose(x, (1, 0)), lambda x: p.reshape(x, (3, 4))])
def test_sinking_ends_when_only_one_operand_has_moved(move):
    rng = np.random.default_rng(1)
    assert (
        after("sink-layout", lambda a, b: move(-a) + -b, noise(rng, (4, 3), "f"), noise(rng, (3, 4), "f"))["add"] == 1
    )


def test_batch_norm_folds_into_the_weights():
    rng = np.random.default_rng(2)
    weights, (mean, scale, offset) = p.constant(noise(rng, (4, 5), "f")), noise(rng, (3, 5), "f")
    network = lambda x: ((x @ weights) - mean) * scale / 6 + offset  # noqa: E731
    assert after("fold-scales", network, noise(rng, (3, 4), "f"), rtol=1e-6) == {"contract": 1, "add": 1}


def test_a_shared_product_is_not_repeated():
    rng = np.random.default_rng(3)
    weights = p.constant(noise(rng, (4, 5), "f"))
    assert after("fold-scales", lambda x: [x @ weights * 2, x @ weights * 3], noise(rng, (3, 4), "f"))["contract"] == 1


def test_float_steps_of_integer_operators_stay_as_written():
    x = np.arange(-128, 128).astype(np.int8)
    counts = after("fold-scales", lambda x: round_into(dequantize(x, 0.1, 3) / 0.3 + 0.2, 0, np.int8), x)
    assert (counts["div"], counts["mul_add"]) == (1, 0)


def test_a_long_chain_of_bytes_becomes_one_table():
    def chain(x):
        for function in (p.sigmoid, p.tanh, p.erf):
            real = dequantize(x, 0.03, -5)
            x = round_into(real * function(real) / 0.02, 7, np.int8)
        return x

    assert after("tabulate-bytes", chain, np.arange(-128, 128).astype(np.int8).reshape(8, 32)) == {
        "bitcast": 1,
        "gather": 1,
    }


def pointwise(rng, x, channels):
    return p.convolve(x, p.constant(noise(rng, (channels, 1, 1, x.shape[3]), "f")))


def largest(nodes, op):
    return max(node.output.size for node in nodes if node.op == op)


def test_attention_divides_its_result_and_not_its_scores():
    rng = np.random.default_rng(5)
    arrays = noise(rng, (2, 9, 11), "f"), noise(rng, (2, 11, 3), "f")
    nodes = nodes_after(["lighten-operands"], lambda x, v: softmax(x) @ v, *arrays, rtol=1e-6)
    assert (nodes[-1].op, [x.op for x in nodes[-1].inputs]) == ("mul", ["contract", "div"])


def test_repeated_pixels_are_convolved_once():
    rng = np.random.default_rng(6)

    def network(x):
        pooled = p.broadcast_to(p.reduce(x, "sum", (1, 2)), x.shape)
        doubled = p.reshape(p.broadcast_to(x[:, ::2, None, ::2, None], (2, 2, 2, 3, 2, 5)), x.shape)
        return pointwise(rng, p.concat([pooled, x, doubled, -x], 3), 7)

    nodes = nodes_after(["lighten-operands"], network, noise(rng, (2, 4, 6, 5), "f"), rtol=1e-6)
    operands = sorted(node.inputs[0].shape for node in nodes if node.op == "convolve")
    assert operands == [(2, 1, 1, 5), (2, 2, 3, 5), (2, 4, 6, 10)]


@pytest.mark.parametrize("groups", [2, 4])
def test_channel_shuffles_vanish_into_weights(groups):
    rng = np.random.default_rng(7)

    def network(x):
        x = channels_first_convolution(rng, x, 256)
        for _ in range(2):
            x = p.concat([x[:, :128], channels_first_convolution(rng, x[:, 128:], 128)], 1)
            x = p.reshape(p.transpose(p.reshape(x, (2, groups, -1, 3, 5)), (0, 2, 1, 3, 4)), x.shape)
        x = p.convolve(p.transpose(x, (0, 2, 3, 1)), p.constant(noise(rng, (256, 2, 2, 1), "f")), groups=256)
        return pointwise(rng, p.window(x * noise(rng, 256, "f"), "max", (1, 2)), 3)

    nodes = nodes_after(["sink-layout", "absorb-shuffles"], network, noise(rng, (2, 4, 3, 5), "f"), rtol=1e-6)
    assert [node.op for node in nodes].count("transpose") == 1


def test_the_quick_gelu_is_accurate_and_saturates_exactly():
    x = np.concatenate([np.linspace(-7, 7, 20001), [-1e30, 1e30, np.inf, np.nan]]).astype("f")[:, None]
    network = lambda x: gelu(x @ np.ones((1, 1), "f"))  # noqa: E731
    assert "erf" not in after("quicken-gelu", network, x[:-4], rtol=3e-7)
    assert "erf" in after("quicken-gelu", gelu, x[:-4])
    exact = x.astype(float) * scipy.special.ndtr(x.astype(float))
    for target in ("host", "scalar"):
        (y,) = strop.load(strop.trace(network, x), target=target).run(x)
        assert np.all(np.abs(y[:-4] - exact[:-4]) <= 3e-7 * np.abs(x[:-4]))
        np.testing.assert_array_equal(y[-4:], exact[-4:].astype("f"))


def test_a_bias_passes_the_reshape_that_cuts_wide_pixels():
    rng = np.random.default_rng(8)
    network = lambda x: p.reshape(-x, (2, 12, 5)) + noise(rng, 5, "f")  # noqa: E731
    assert nodes_after(["sink-layout"], network, noise(rng, (2, 4, 15), "f"))[-1].op == "reshape"

"""Each pass does what it says, and leaves the values as they were."""

from collections import Counter

import numpy as np
import pytest
from guarded import noise

import strop
from strop.ir import check_graph
from strop.operators import primitives as p
from strop.operators.quantized import dequantize, round_into
from strop.passes import PASSES


def after(name, function, *arrays, rtol=0):
    """The operators that are left after the pass."""
    graph = strop.trace(function, *arrays)
    rewritten = PASSES[name](graph)
    check_graph(rewritten)
    for got, want in zip(*[strop.load(each, device="reference").run(*arrays) for each in (rewritten, graph)]):
        np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * np.abs(want).max(), strict=True)
    return Counter(node.op for node in rewritten.nodes)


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
